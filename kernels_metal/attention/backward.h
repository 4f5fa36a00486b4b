// What the backward kernels share. Each recomputes P from the saved log-sum-exp and owns the rows that it writes, so
// there are no atomics, and gradients repeat bit for bit.
//
// Constants: those of attention/flash.h.
#pragma once

#include "attention/flash.h"

struct SavedParams {
  const device Element* d_out;  // [batch, q_len, heads, VALUE_DIM]
  const device float* lse;      // [batch, heads, q_len]
  const device float* lse_lo;   // [batch, heads, q_len], or null: the rounding error of lse.
  const device float* deltas;   // [batch, heads, q_len], from attention/backward_preprocess.metal.
};

// One head of dO. Like padding, a row that sees no key may hold NaN, so lse serves as the row mask that zeroes it.
DEVICE Matrix<VALUE_DIM> d_out_of(const thread FlashParams& p, SavedParams saved, const thread Scores& scores,
                                  int batch, int head) {
  return Matrix<VALUE_DIM>{saved.d_out + query_row(p, batch, 0, head) * VALUE_DIM, i64(p.scores.heads) * VALUE_DIM,
                           scores.q_len, saved.lse + scores.flat_head() * p.scores.mask.q_len};
}

// P and dS at one query and key. All fields are zero where the score is hidden.
struct ScoreGradient {
  float prob;      // P, after dropout.
  float d_score;   // dS: the cotangent of the final score, and so of the bias.
  float d_scaled;  // The cotangent of scale * q.k, which is dS carried back through the soft cap and score_mod.
};

// `qk` is the raw score, query.key. `d_prob` is dP, d_out.value.
DEVICE ScoreGradient gradient_of(const thread FlashParams& p, SavedParams saved, const thread Scores& scores,
                                 bool visible, float qk, float d_prob, int query, int key) {
  const ScoreGradient none = {0.0f, 0.0f, 0.0f};
  if (!visible) return none;
  const i64 row = scores.flat_head() * p.scores.mask.q_len + query;
  const ScoreAndSlope x = scores.evaluate(qk, query, key);
  if (x.score == minus_infinity()) return none;
  const float lse_lo = saved.lse_lo != nullptr ? saved.lse_lo[row] : 0.0f;
  // A very large score may come out an ulp higher than it did in the forward pass, so P is clamped to 1.
  const float exponent = (x.score - saved.lse[row]) - lse_lo;
  const float prob = exponent > 0.0f ? 1.0f : metal::exp2(exponent * LOG2_E);
  if (prob == 0.0f) return none;  // The slope may be infinite, which would make d_scaled NaN.
  const float d_score = prob * (scores.apply_dropout(d_prob, query, key) - saved.deltas[row]);
  return ScoreGradient{scores.apply_dropout(prob, query, key), d_score, d_score * x.slope};
}
