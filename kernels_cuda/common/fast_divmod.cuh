// Division by a number that the host knows, in two instructions. The GPU's own takes twenty, which a short call feels.
#pragma once

#include "ptx/base.cuh"

struct FastDivmod {
  int value;
  u32 multiplier;  // 2^shift / value, rounded up.
  int shift;
};

// For an `a` that is not negative.
DEVICE int floor_div(int a, const FastDivmod& b) { return u64(u32(a)) * b.multiplier >> b.shift; }
DEVICE int ceil_div(int a, const FastDivmod& b) { return floor_div(a + b.value - 1, b); }
DEVICE int remainder_of(int a, const FastDivmod& b) { return a - floor_div(a, b) * b.value; }
