// A query's RowStats in a form that the tensor cores can add to a product. It serves where the weights are plain.
#pragma once

#include "attention/row_stats.cuh"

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

  static DEVICE Statistics of(float lse, float delta, float scale) {
    constexpr float LIMIT = 1e30f;
    if (lse == minus_infinity()) return {Pieces::of(-LIMIT), Pieces::of(0.f)};
    // A sink's logit can be of any size.
    return {Pieces::of(-min(fmaxf(without_overflow(lse) / scale, -LIMIT), LARGEST_FLOAT)), Pieces::of(-delta)};
  }
  DEVICE RowStats row_terms(float scale_log2) const {
    return {-score_term.joined() * scale_log2, 0.f, -value_term.joined()};
  }
};
static_assert(sizeof(Statistics) == sizeof(RowStats), "one buffer holds either");
