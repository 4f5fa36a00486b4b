// Stands in for kernels_cuda/ptx/narrow.cuh, which says what each function does.
#pragma once

#include "ptx/base.cuh"

struct e4m3 {
  u8 bits;
};
struct i8 {
  u8 bits;
};

template <typename Narrow, int LOW, int HIGH>
DEVICE u32 widen_pair(u32 word) {
  const auto value = [](u8 bits) -> float {
    if (is_same<Narrow, i8>) return static_cast<signed char>(bits);
    const int exponent = bits >> 3 & 15, fraction = bits & 7;
    if (exponent == 15 && fraction == 7) return __builtin_nanf("");
    const float size = exponent ? (8 + fraction) * 0x1p-10f * (1 << exponent) : fraction * 0x1p-9f;
    return bits & 0x80 ? -size : size;
  };
  return pack<f16>(value(word >> 8 * LOW), value(word >> 8 * HIGH));
}
