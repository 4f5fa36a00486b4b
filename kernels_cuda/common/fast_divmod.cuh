// Integer division by a value that the host knows, as a multiply and a shift. The GPU's own division takes twenty
// instructions, which shows in the time of a short call. The host fills the struct in decode/fast_divmod.py.
#pragma once

#include "ptx/base.cuh"

struct FastDivmod {
  int value;
  u32 multiplier;  // 2^shift / value, rounded up.
  int shift;
};

// The dividend `a` must not be negative.
DEVICE int floor_div(int a, const FastDivmod& b) { return u64(u32(a)) * b.multiplier >> b.shift; }
DEVICE int ceil_div(int a, const FastDivmod& b) { return floor_div(a + b.value - 1, b); }
DEVICE int remainder_of(int a, const FastDivmod& b) { return a - floor_div(a, b) * b.value; }
