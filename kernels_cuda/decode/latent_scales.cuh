// Dequantises MLA's float8 latent. A value is multiplied by its scale in float32, and then rounded to an Element.
//
// Constants: Element, and SCALES_PER_TOKEN, which is 0 if the call has no scales.
#pragma once

#include "constants.cuh"
#include "ptx/narrow.cuh"

// Returns 16 bytes of Elements: the eight values of `low` and `high`, or in float32 the four of `low`.
DEVICE Vector<u32, 4> dequantize_chunk(u32 low, u32 high, float scale) {
  Vector<u32, 4> chunk;
#pragma unroll
  for (int i = 0; i < 8 / sizeof(Element); ++i) {
    const u32 word = i < 2 ? low : high, pair = i % 2 ? widen_pair<e4m3, 2, 3>(word) : widen_pair<e4m3, 0, 1>(word);
    const float first = unpack<f16>(pair, 0) * scale, second = unpack<f16>(pair, 1) * scale;
    if constexpr (is_same<Element, float>) {
      chunk.at[2 * i] = bits_of(first);
      chunk.at[2 * i + 1] = bits_of(second);
    } else {
      chunk.at[i] = pack<Element>(first, second);
    }
  }
  return chunk;
}
