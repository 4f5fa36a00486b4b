// Atomic addition of integers, whose sum does not depend on the order of the addends.
#pragma once

#include "ptx/base.cuh"

// Adds to global memory.
DEVICE void add_atomically(i64* to, i64 x) { asm volatile("red.global.add.u64 [%0], %1;" ::"l"(to), "l"(x)); }
