// A query's RowStats as a row of eight bf16, so that the tensor cores can add them to a GEMM's result or spread them
// over an accumulator. The sums of these parts are exact, whatever the dtype of Q, K and V, but for lse_lo's 17 bits.
//
//   0 1 2   lse       If P is just exp(scale q.k - lse), these hold -lse / scale, which is added to q.k
//   4 5 6   -delta    which is added to dP
//   3 7     lse_lo
//
// All must be finite, because an MMA selects some by multiplying the others by zero. With dropout delta is no addend of
// dP, and the same buffer holds plain RowStats.
#pragma once

#include "attention/row_stats.cuh"

struct alignas(16) PackedStats {
  static constexpr u32 LSE = 0x07, MINUS_DELTA = 0x70, LSE_LO = 0x88;  // A bit for each part of a number.

  u32 pairs[4];

  // For a plain softmax. A row that is padding or saw no key must come with an lse of minus infinity.
  static DEVICE PackedStats of(float lse, float delta, float scale) {
    constexpr float LIMIT = 1e30f;
    if (lse == minus_infinity()) return of({-LIMIT, 0.f, 0.f});
    // The addend is clamped, because a sink's logit can be of any size.
    return of({-min(fmaxf(without_overflow(lse) / scale, -LIMIT), LARGEST_FLOAT), 0.f, delta});
  }
  static DEVICE PackedStats of(const RowStats& row) {
    PackedStats packed;
    const u32 high = pack<bf16>(row.lse_lo, 0.f), low = pack<bf16>(row.lse_lo - unpack<bf16>(high, 0), 0.f);
    packed.set(0, min_or_nan(row.lse, LARGEST_FLOAT), high);
    packed.set(2, -row.delta, low);
    return packed;
  }

  template <bool IS_PLAIN, bool HAS_DROPOUT>
  DEVICE RowStats to_row_stats(float scale_log2) const {
    if constexpr (HAS_DROPOUT) return *reinterpret_cast<const RowStats*>(this);
    return {IS_PLAIN ? -sum(0) * scale_log2 : sum(0), part(3) + part(7), -sum(4)};
  }

  // A lane's register of an A operand whose row sums these `parts` of each query's statistics.
  static DEVICE u32 selector(u32 parts) {
    constexpr u32 ONE = 0x3f80;
    const u32 own = parts >> lane_index() % 4 * 2;
    return (own & 1 ? ONE : 0) | (own & 2 ? ONE << 16 : 0);
  }

 private:
  // Fills two pairs with three parts that sum to `x`, and then the bits of `fourth`.
  DEVICE void set(int pair, float x, u32 fourth) {
    const u32 first = bits_of(x);
    const float rest = x - unpack<bf16>(first, 1);
    const u32 second = bits_of(rest), third = bits_of(rest - unpack<bf16>(second, 1));
    pairs[pair] = first >> 16 | (second & 0xffff0000);
    pairs[pair + 1] = third >> 16 | fourth << 16;
  }
  DEVICE float part(int i) const { return unpack<bf16>(pairs[i / 2], i % 2); }
  DEVICE float sum(int first) const { return part(first) + part(first + 1) + part(first + 2); }
};
static_assert(sizeof(PackedStats) == sizeof(RowStats), "one buffer holds either");
