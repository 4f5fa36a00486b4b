// Metal's versions of the CUDA intrinsics that the shared headers call. Those headers are modifiers/scalar.cuh,
// modifiers/strict.cuh and attention/dropout.cuh in kernels_cuda/. The host includes this file in place of their ptx/
// and common/ headers.
#pragma once

#include "common/base.h"

template <typename A, typename B>
constant constexpr bool is_same = metal::is_same<A, B>::value;

// Rounds two floats to the 16-bit type T and packs them, with `low` in the low half.
template <typename T>
DEVICE u32 pack(float low, float high) {
  if (is_same<T, bf16>) return u32(bf16_bits(high)) << 16 | u32(bf16_bits(low));
  return u32(f16_bits(high)) << 16 | u32(f16_bits(low));
}
template <typename T>
DEVICE float unpack(u32 pair, int which) {
  return to_float(T{u16(pair >> (16 * which))});
}

// With fast math off, these are the precise functions.
DEVICE float fast_exp2(float x) { return metal::exp2(x); }
DEVICE float fast_log2(float x) { return metal::log2(x); }
DEVICE float fast_reciprocal(float x) { return 1.0f / x; }
DEVICE float full_range_reciprocal(float x) { return 1.0f / x; }
DEVICE float fast_sqrt(float x) { return metal::sqrt(x); }
DEVICE float fast_rsqrt(float x) { return metal::rsqrt(x); }
DEVICE float fast_sin(float x) { return metal::sin(x); }
DEVICE float fast_cos(float x) { return metal::cos(x); }

DEVICE float fmaf(float a, float b, float c) { return metal::fma(a, b, c); }
DEVICE float fused(float a, float b, float c) { return metal::fma(a, b, c); }
// With fast math off, the compiler fuses a product and a sum only within one statement.
DEVICE float unfused_add(float a, float b) { return a + b; }
DEVICE float unfused_multiply(float a, float b) { return a * b; }
DEVICE float exact_remainder(float a, float b) { return metal::fmod(a, b); }
DEVICE float max_or_nan(float a, float b) { return a > b || metal::isnan(a) ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a < b || metal::isnan(a) ? a : b; }
DEVICE float magnitude(float x) { return metal::fabs(x); }
DEVICE float whole_below(float x) { return metal::floor(x); }
DEVICE float whole_nearest(float x) { return metal::rint(x); }

// Rounds toward zero and saturates. NaN gives 0.
DEVICE int saturated_int(float x) {
  return metal::isnan(x) ? 0 : x >= 2147483648.0f ? 2147483647 : int(metal::fmax(x, -2147483648.0f));
}

DEVICE int count_ones(u32 x) { return int(metal::popcount(x)); }
DEVICE int count_leading_zeros(u32 x) { return int(metal::clz(x)); }
