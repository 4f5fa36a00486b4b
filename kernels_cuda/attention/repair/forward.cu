// Recomputes the non-finite rows of `out`, and their lse, from the visible pairs alone. See rows.cuh.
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
  const QkRow query = QkRow::load_operand(p.query, own);
  ValueRow out;
  RowMax row_max;
  float row_sum = 0.f;
  const auto sees = [&](int key) { return is_visible(scores, own.index, key); };
  for_each_where(scores.mask.keys_seen_by({own.index, own.index + 1}), sees, [&](int key) {
    const Token other = {own.batch, key, own.head / p.heads_per_kv};
    const float qk = query.dot(QkRow::load_operand(p.key, other));
    const float x = scores.transform(qk, bias_at(scores, own.index, key), own.index, key);
    const float decay = row_max.raise_to(x, p.scores), prob = fast_exp2(row_max.exponent(x));
    row_sum = fmaf(row_sum, decay, prob);
    out.add(scores.dropout_keeps(own.index, key) ? prob : 0.f, ValueRow::load(p.value, other), decay);
    return row_sum == row_sum;  // Nothing that follows could undo a NaN.
  });

  const RowResult result = scores.finish(row_max, row_sum);
  out.store(p.out, own, result.factor);
  if (lane_index() == 0) p.lse[own.stats_index(p.scores)] = result.lse;
  if (WRITES_LSE_LO && lane_index() == 0) p.lse_lo[own.stats_index(p.scores)] = result.lse_lo;
  if (WRITES_MAX_LOGIT && lane_index() == 0) p.scores.max_logits[own.stats_index(p.scores)] = result.max_logit;
}

KERNEL(THREADS, 1) jaxattn_attention_repair_forward(PARAMS(Params) p) {
  if (*p.scores.repair_flag) for_each_own_row(p.out, p.batch, [&](Token own) { repair(p, own); });
}
