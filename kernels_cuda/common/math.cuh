// Small arithmetic that every kernel needs.
#pragma once

#include "ptx/base.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
constexpr float LARGEST_FLOAT = 3.4028234663852886e38f;

// These take only non-negative values, because unsigned division by a power of two is a single shift.
constexpr int floor_div(int a, int b) { return u32(a) / u32(b); }
constexpr int ceil_div(int a, int b) { return (u32(a) + u32(b) - 1) / u32(b); }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// These reduce over a quad: the four lanes that share a row of a tensor-core accumulator.
DEVICE float quad_max(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}
DEVICE float quad_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

// Gives every lane the sum over the warp.
template <typename T>
DEVICE T warp_sum(T x) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) x += shuffle_xor(x, mask);
  return x;
}
