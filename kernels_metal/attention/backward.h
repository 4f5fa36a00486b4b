// What the backward kernels share. Each recomputes the weights from the saved lse and owns the rows that it writes, so
// there are no atomics, and gradients repeat bit for bit.
#pragma once

#include "attention/flash.h"

struct SavedParams {
  const device Element* d_out;  // [batch, q_len, heads, VALUE_DIM]
  const device float* lse;      // [batch, heads, q_len]
  const device float* lse_lo;   // Likewise, or null.
  const device float* deltas;   // Likewise; from attention/backward_preprocess.metal.
};

// The cotangent of a row that sees no key may be NaN, like that of padding.
DEVICE Rows<VALUE_DIM> cotangents_of(const thread FlashParams& p, SavedParams saved, const thread Scores& scores,
                                     int batch, int head) {
  return Rows<VALUE_DIM>{saved.d_out + query_row(p, batch, 0, head) * VALUE_DIM, i64(p.scores.heads) * VALUE_DIM,
                         scores.q_len, saved.lse + scores.flat_head() * p.scores.mask.q_len};
}

// Of one score. All are zero for a hidden one.
struct Terms {
  float weight;    // After dropout.
  float d_score;   // The cotangent of the finished score, and so of the bias.
  float d_scaled;  // The cotangent of the scaled product.
};

// `product` is query.key, and `d_weight` is d_out.value.
DEVICE Terms terms_of(const thread FlashParams& p, SavedParams saved, const thread Scores& scores, bool visible,
                      float product, float d_weight, int query, int key) {
  const Terms none = {0.0f, 0.0f, 0.0f};
  if (!visible) return none;
  const i64 row = scores.flat_head() * p.scores.mask.q_len + query;
  const Sloped x = scores.evaluate(product, query, key);
  if (x.score == minus_infinity()) return none;
  const float rest = saved.lse_lo != nullptr ? saved.lse_lo[row] : 0.0f;
  // A huge score may come out an ulp higher than it did in the forward pass.
  const float exponent = (x.score - saved.lse[row]) - rest;
  const float weight = exponent > 0.0f ? 1.0f : metal::exp2(exponent * LOG2_E);
  if (weight == 0.0f) return none;  // Its slope may be infinite.
  const float d_score = weight * (scores.dropped(d_weight, query, key) - saved.deltas[row]);
  return Terms{scores.dropped(weight, query, key), d_score, d_score * x.slope};
}
