// The running softmax of the two rows that a thread shares with its quad.
//
// Any real score of a row serves as its reference, as long as no weight overflows. So after a row's first block the
// search for a maximum is left out, and a block is redone only if a weight comes out too large. That has a price when
// one weight dominates its row: against the true maximum that weight is exactly 1, otherwise it is rounded. A block
// that had to be redone is a sign of such rows, so the warp then searches every block for the rest of its tile.
#pragma once

#include "sm90/tile.cuh"

struct Softmax {
  static constexpr float NO_SCORE = -1e30f;    // Finite, so that a row of hidden scores gives zeros and no NaN.
  static constexpr float SUM_LIMIT = 0x1p14f;  // Of a thread's weights in one block. It keeps each within float16.

  float reference[2] = {NO_SCORE, NO_SCORE};  // In powers of two.
  float sum[2] = {};                          // Over this thread's columns only.
  bool sharp = false;                         // A block had to be redone.
  bool searching = true;                      // Sharp, or some row has seen no key yet.

  // Raises the references to cover `s`. Gives the factors for what has been accumulated so far.
  template <int N>
  DEVICE void search(const float (&s)[N], float scale_log2, float (&factor)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = s[2 * r], odd = s[2 * r + 1];
#pragma unroll
      for (int i = 4 + 2 * r; i < N; i += 4) {
        even = fmaxf(even, s[i]);
        odd = fmaxf(odd, s[i + 1]);
      }
      const float raised = fmaxf(reference[r], quad_max(fmaxf(even, odd)) * scale_log2);
      factor[r] = fast_exp2(reference[r] - raised);
      reference[r] = raised;
      sum[r] *= factor[r];
    }
    searching = any_in_warp(sharp || reference[0] == NO_SCORE || reference[1] == NO_SCORE);
  }

  template <int N>
  DEVICE float weight(const float (&s)[N], int i, float scale_log2) const {
    return fast_exp2(fmaf(s[i], scale_log2, -reference[i / 2 % 2]));
  }

  // The factor that normalises row r, and its natural log-sum-exp: 0 and minus infinity if it saw no key.
  DEVICE void finish(int r, float& inverse, float& lse) const {
    const float total = quad_sum(sum[r]);
    inverse = total > 0.f ? fast_reciprocal(total) : 0.f;
    lse = (reference[r] + fast_log2(total)) * LN_2;
  }
};

// Rounds weight(0) to weight(2 N - 1) into an A operand, and sums them by row.
template <int N, typename Weight>
DEVICE void round_and_sum(u32 (&packed)[N], float (&sum)[2], Weight weight) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float a = weight(2 * i), b = weight(2 * i + 1);
    packed[i] = pack<Element>(a, b);
    sum[i % 2] = i < 2 ? a + b : sum[i % 2] + (a + b);
  }
  pin(packed);
}
