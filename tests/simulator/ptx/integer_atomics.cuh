// Stands in for kernels_cuda/ptx/integer_atomics.cuh, which says what each function does.
#pragma once

#include "ptx/base.cuh"

// Fibers take turns, so any addition is atomic.
DEVICE void add_atomically(i64* to, i64 x) { *to += x; }
