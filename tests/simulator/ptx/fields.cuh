// Stands in for kernels_cuda/ptx/fields.cuh, which says what each function does.
#pragma once

#include "ptx/base.cuh"

DEVICE u32 and_xor(u32 x, u32 mask, u32 bits) { return (x & mask) ^ bits; }

DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u32 byte = (u64(high) << 32 | low) >> selector % 8 * 8 & 255;
    result |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

// Rounds twice, which shows only where float32 cannot hold the result.
template <typename T>
DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  return pack<T>(fmaf(unpack<T>(a, 0), unpack<T>(b, 0), unpack<T>(c, 0)),
                 fmaf(unpack<T>(a, 1), unpack<T>(b, 1), unpack<T>(c, 1)));
}

DEVICE u32 repeat_half(u32 pair, int half) { return (half ? pair >> 16 : pair & 0xffff) * 0x10001; }

template <int WIDTH>
DEVICE u32 shuffle_within(u32 x, int index) {
  return sim::Shuffle(x, lane_index() / WIDTH * WIDTH + index);
}

DEVICE void add_product_if(bool active, float& sum, float a, float b) {
  if (active) sum = fmaf(a, b, sum);
}
