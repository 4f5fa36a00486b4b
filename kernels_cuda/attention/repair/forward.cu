// Redoes the rows of `out` that are not finite, and their lse, from the visible pairs alone. See rows.cuh.
#include "attention/repair/rows.cuh"

struct Params {
  ScoreParams scores;
  TokenArray query, key, value, out;
  float *lse, *lse_lo;  // [batch, heads, q_len]; the second is null unless WRITES_LSE_LO.
  int batch, heads_per_kv;
};

DEVICE void repair(const Params& p, Token own) {
  if (ValueRow::load(p.out, own).is_finite()) return;
  const Scores scores(p.scores, own.batch, own.head);
  const ScoreRow query = ScoreRow::load_factor(p.query, own);
  ValueRow out;
  RowMax reference;
  float total = 0.f;
  const auto sees = [&](int key) { return is_visible(scores, own.index, key); };
  for_wanted(scores.mask.keys_seen_by({own.index, own.index + 1}), sees, [&](int key) {
    const Token other = {own.batch, key, own.head / p.heads_per_kv};
    const float product = query.dot(ScoreRow::load_factor(p.key, other));
    const float x = scores.value(product, bias_at(scores, own.index, key), own.index, key);
    const float decay = reference.raise_to(x, p.scores), weight = fast_exp2(reference.exponent(x));
    total = fmaf(total, decay, weight);
    out.add(scores.dropout_keeps(own.index, key) ? weight : 0.f, ValueRow::load(p.value, other), decay);
    return total == total;  // Nothing that follows could undo a NaN.
  });

  const RowResult result = scores.finish(reference, total);
  out.store(p.out, own, result.factor);
  if (lane_index() == 0) p.lse[own.per_query(p.scores)] = result.lse;
  if (WRITES_LSE_LO && lane_index() == 0) p.lse_lo[own.per_query(p.scores)] = result.lse_lo;
}

KERNEL(THREADS, 1) jaxattn_attention_repair_forward(PARAMS(Params) p) {
  if (*p.scores.repair_flag) for_own_rows(p.out, p.batch, [&](Token own) { repair(p, own); });
}
