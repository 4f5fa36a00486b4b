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

  // Returns 32 uniform bits for a query and a key. The compiler computes the inner mix once for a whole row.
  DEVICE u32 draw(u32 q_pos, u32 kv_pos) const {
    return multiply_twice(mix(start_ + q_pos * STRIDE, salt_) + kv_pos * STRIDE, salt_);
  }

 private:
  static constexpr u32 FIRST = 0x7FEB352D, SECOND = 0x846CA68B, STRIDE = 0x9E3779B9;

  static DEVICE u32 multiply_twice(u32 x, u32 salt) {
    x = (x ^ x >> 16) * FIRST;
    return (x ^ x >> 15 ^ salt) * SECOND;
  }
  static DEVICE u32 mix(u32 x, u32 salt) {
    x = multiply_twice(x, salt);
    return x ^ x >> 16;
  }

  u32 start_, salt_;
};
