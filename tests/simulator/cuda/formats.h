// Conversions of the tensor cores' formats. They have no branches, so that loops over them vectorise.
#pragma once

#include <cstring>

#include "cuda/instructions.h"

namespace simulator::cuda {

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float FromBf16(u32 bits) { return BitCast<float>(bits << 16); }

// Never computes with a subnormal float, which XLA's threads would flush to zero.
inline float FromF16(u32 bits) {
  const u32 shifted = (bits & 0x7fff) << 13, exponent = bits & 0x7c00;
  const u32 normal = shifted + (112 << 23) + (-u32(exponent == 0x7c00) & 112 << 23);
  const u32 subnormal = BitCast<u32>(BitCast<float>(shifted + (113 << 23)) - 0x1p-14f);
  const u32 is_subnormal = -u32(exponent == 0);
  return BitCast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) | (bits & 0x8000) << 16);
}

inline float FromTf32(u32 bits) { return BitCast<float>(bits & 0xffffe000); }

}  // namespace simulator::cuda
