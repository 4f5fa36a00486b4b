// Stands in for kernels_cuda/ptx/integer_atomics.cuh, which says what each function does.
#pragma once

#include "ptx/base.cuh"

// Fibers take turns, so any addition is atomic.
DEVICE void add_atomically(i64* first, i64 x, i64* second, i64 y, bool active) {
  if (!active) return;
  *first += x;
  *second += y;
}
