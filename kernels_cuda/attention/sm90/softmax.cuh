// The online softmax of the two rows that a thread shares with its quad.
//
// `row_max` may lag the true maximum, because any real score of the row will serve as long as no probability overflows.
// So after a row's first block the max reduction is skipped, and a block is redone only if a probability comes out too
// large. That has a price when one key dominates its row: against the true maximum its probability is exactly 1, and
// otherwise it is rounded. A block that had to be redone is a sign of such rows, so the warp then tracks the maximum in
// every block for the rest of its tile.
#pragma once

#include "arch/sm90/mma.cuh"
#include "attention/scores.cuh"

template <bool IS_UNBOUNDED>
struct QuickestRowMax : RowMax {};
template <>
struct QuickestRowMax<true> : FusedRowMax {};

struct Softmax {
  // The most that a thread's probabilities in one row of a block may sum to. It keeps each within float16.
  static constexpr float SUM_LIMIT = 0x1p14f;

  QuickestRowMax<HAS_UNBOUNDED_SCORES> row_max[2];
  float sum[2] = {};                   // Each row's sum of probabilities, over this thread's columns only.
  bool tracks_max = WRITES_MAX_LOGIT;  // Whether a block had to be redone, or the caller wants the true maximum.
  bool needs_max = true;  // Whether the next block needs the max: `tracks_max`, or a row has seen no key yet.

  // Raises `row_max` to cover `s`, and sets `factor` to what rescales the output accumulated so far.
  template <int N>
  DEVICE void update_max(const float (&s)[N], const Scores& scores, float (&factor)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = s[2 * r], odd = s[2 * r + 1];
#pragma unroll
      for (int i = 4 + 2 * r; i < N; i += 4) {
        even = fmaxf(even, s[i]);
        odd = fmaxf(odd, s[i + 1]);
      }
      factor[r] = row_max[r].raise_to(quad_max(fmaxf(even, odd)), scores.p);
      sum[r] *= factor[r];
    }
    needs_max = any_in_warp(tracks_max || !row_max[0].has_seen_key() || !row_max[1].has_seen_key());
  }

  // Returns element i of P, which is not yet normalised.
  template <int N>
  DEVICE float probability(const float (&s)[N], int i) const {
    return fast_exp2(row_max[i / 2 % 2].exponent(s[i]));
  }

  DEVICE RowResult finish(int r, const Scores& scores) const { return scores.finish(row_max[r], quad_sum(sum[r])); }
};

// Sums elements 0 to 2 N - 1 of P by row, and rounds them into the A operand of the PV GEMM.
template <int N, typename Probability>
DEVICE void round_and_sum(u32 (&packed)[N], float (&sum)[2], Probability probability) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float a = probability(2 * i), b = probability(2 * i + 1);
    packed[i] = pack<Element>(a, b);
    sum[i % 2] = i < 2 ? a + b : sum[i % 2] + (a + b);
  }
  pin(packed);
}

// Zeroes the probabilities that dropout does not keep.
template <int N>
DEVICE void drop(u32 (&packed)[N], const Scores& scores, FragmentOrigin<false> origin) {
  if constexpr (HAS_DROPOUT) {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      if (!scores.dropout_keeps(origin.query(i), origin.key(i))) packed[i / 2] &= i % 2 ? 0xffff : 0xffff0000;
    }
    pin(packed);
  }
}

// Writes the log-sum-exp and any max_logit of a warp's rows, from `first_row` on. Row 0 of the head is at `head_start`.
DEVICE void write_lse(float* lse, float* lse_lo, float* max_logits, u64 head_start, int first_row, int q_len,
                      const RowResult (&rows)[2]) {
  const int lane = lane_index(), query = first_row + lane / 4 + lane % 2 * 8;
  if (lane % 4 < 2 && query < q_len) {
    lse[head_start + query] = lane % 2 ? rows[1].lse : rows[0].lse;
    if (WRITES_LSE_LO) lse_lo[head_start + query] = lane % 2 ? rows[1].lse_lo : rows[0].lse_lo;
    if (WRITES_MAX_LOGIT) max_logits[head_start + query] = lane % 2 ? rows[1].max_logit : rows[0].max_logit;
  }
  sync_warp();
}
