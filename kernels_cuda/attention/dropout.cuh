// The hash that decides which probabilities dropout keeps. It must agree bit for bit with
// jaxattn/_backends/xla/dropout.py, which explains it.
#pragma once

#include "ptx/base.cuh"

class DropoutHash {
 public:
  DropoutHash() = default;
  DEVICE DropoutHash(u32 first_seed, u32 second_seed) : start_(first_seed), salt_(second_seed) {}

  // Mixes a counter into the state. Call it with the batch index, and then with the head.
  DEVICE void absorb(u32 counter) {
    start_ = mix(start_ + counter * STRIDE, salt_);
    salt_ = mix(salt_ + STRIDE, start_);
  }

  // Returns a uniform word for a query and a key. The compiler computes each factor once for its row or column.
  DEVICE u32 draw(u32 q_pos, u32 kv_pos) const { return factor(start_, q_pos) * factor(salt_, kv_pos); }

 private:
  static constexpr u32 FIRST = 0x7FEB352D, SECOND = 0x846CA68B, STRIDE = 0x9E3779B9;

  static DEVICE u32 mix(u32 x, u32 salt) {
    x = (x ^ x >> 16) * FIRST;
    x = (x ^ x >> 15 ^ salt) * SECOND;
    return x ^ x >> 16;
  }
  static DEVICE u32 factor(u32 seed, u32 position) {
    const u32 x = seed + position * STRIDE;
    const u64 square = u64(x) * x;
    return (u32(square >> 32) ^ u32(square)) | 1;
  }

  u32 start_, salt_;
};
