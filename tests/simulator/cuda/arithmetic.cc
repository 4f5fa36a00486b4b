// Rounding, and the approximate functions. Those are correct here to the last bit or so; a GPU's are off by a few.
#include <cmath>

#include "cuda/formats.h"

namespace simulator::cuda {
namespace {

constexpr u32 kNan16 = 0x7fff;

float FlushSubnormal(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

// To nearest, ties to even.
u32 DropBits(u32 bits, int count) { return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count; }

u32 ToBf16(float x) { return std::isnan(x) ? kNan16 : DropBits(BitCast<u32>(x), 16); }

u32 ToF16(float x) {
  if (std::isnan(x)) return kNan16;
  const u32 sign = BitCast<u32>(x) >> 16 & 0x8000;
  x = std::fabs(x);
  if (x >= 65520.f) return sign | 0x7c00;
  if (x < 0x1p-14f) return sign | u32(std::nearbyint(x * 0x1p24f));
  return sign | DropBits(BitCast<u32>(x) - (112 << 23), 13);
}

}  // namespace

float Exp2(float x) noexcept { return x < -126.f ? 0.f : std::exp2(x); }
float Log2(float x) noexcept { return std::log2(FlushSubnormal(x)); }
float Reciprocal(float x) noexcept { return FlushSubnormal(1 / FlushSubnormal(x)); }

u32 Pack(Format format, float low, float high) noexcept {
  return format == Format::kBf16 ? ToBf16(low) | ToBf16(high) << 16 : ToF16(low) | ToF16(high) << 16;
}

float Unpack(Format format, u32 bits) noexcept { return format == Format::kBf16 ? FromBf16(bits) : FromF16(bits); }

}  // namespace simulator::cuda
