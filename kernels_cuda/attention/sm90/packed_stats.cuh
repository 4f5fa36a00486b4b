// A query's RowStats in a form that the tensor cores can add to a GEMM's result. It serves under IS_PLAIN_SOFTMAX,
// where P is exp(scale q.k - lse) and nothing is dropped.
#pragma once

#include "attention/row_stats.cuh"

// A float32 as the sum of three bf16, followed by a zero. The sum is exact, whatever the dtype of Q, K and V.
struct Bf16x3 {
  u32 pairs[2];

  static DEVICE Bf16x3 of(float x) {
    const u32 first = bits_of(x);
    const float rest = x - unpack<bf16>(first, 1);
    const u32 second = bits_of(rest), third = bits_of(rest - unpack<bf16>(second, 1));
    return {{first >> 16 | (second & 0xffff0000), third >> 16}};
  }
  DEVICE float joined() const {
    return unpack<bf16>(pairs[0], 0) + unpack<bf16>(pairs[0], 1) + unpack<bf16>(pairs[1], 0);
  }
};

// One operand row of eight bf16. Both addends must be finite: the MMA selects one by multiplying the other by zero.
struct alignas(16) PackedStats {
  Bf16x3 score_addend;  // -lse / scale, which is added to q.k
  Bf16x3 dp_addend;     // -delta = d_lse - dO.O, which is added to dP

  static DEVICE PackedStats of(float lse, float delta, float scale) {
    constexpr float LIMIT = 1e30f;
    if (lse == minus_infinity()) return {Bf16x3::of(-LIMIT), Bf16x3::of(0.f)};
    // The addend is clamped, because a sink's logit can be of any size.
    return {Bf16x3::of(-min(fmaxf(without_overflow(lse) / scale, -LIMIT), LARGEST_FLOAT)), Bf16x3::of(-delta)};
  }
  DEVICE RowStats to_row_stats(float scale_log2) const {
    return {-score_addend.joined() * scale_log2, 0.f, -dp_addend.joined()};
  }
};
static_assert(sizeof(PackedStats) == sizeof(RowStats), "one buffer holds either");
