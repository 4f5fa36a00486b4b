// What the backward pass needs to know of each query, in a form that the tensor cores can add to a product.
#pragma once

#include "ptx/base.cuh"

// A float32 as the sum of three bf16, and a zero. That is exact, whatever the type of the attention's own operands.
struct Pieces {
  u32 pairs[2];

  static DEVICE Pieces of(float x) {
    const u32 first = bits_of(x);
    const float rest = x - unpack<bf16>(first, 1);
    const u32 second = bits_of(rest), third = bits_of(rest - unpack<bf16>(second, 1));
    return {{first >> 16 | (second & 0xffff0000), third >> 16}};
  }
  DEVICE float joined() const {
    return unpack<bf16>(pairs[0], 0) + unpack<bf16>(pairs[0], 1) + unpack<bf16>(pairs[1], 0);
  }
};

// One row of eight bf16. Both terms must be finite: a product picks one by multiplying the other by zero.
struct alignas(16) Statistics {
  Pieces score_term;  // -lse / scale, to add to q.k
  Pieces value_term;  // -delta = d_lse - d_out.out, to add to d_out.v
};
