// Recomputes the non-finite rows of d_out from the visible pairs alone. See rows.cuh. d_lse needs no repair, because W
// is zero at every hidden pair.
#include "attention/repair/rows.cuh"
#include "attention/tangent.cuh"

struct Params {
  ScoreParams scores;
  TokenArray query, key, value, out, d_query, d_key, d_value, d_out;  // Only those tangents that the call has are read.
  TangentParams tangents;
  int batch, heads_per_kv;
};

DEVICE void repair(const Params& p, Token own) {
  if (ValueRow::load(p.d_out, own).is_finite()) return;
  const Tangents tangents(p.tangents, Scores(p.scores, own.batch, own.head), own.batch, own.head);
  const Scores& scores = tangents.scores;
  const RowStats stats = tangents.stats(own.index);
  const QkRow query = QkRow::load_operand(p.query, own);
  const QkRow d_query = HAS_D_QUERY ? QkRow::load_operand(p.d_query, own) : QkRow{};
  ValueRow d_out;
  const auto sees = [&](int key) { return is_visible(scores, own.index, key); };
  for_each_where(scores.mask.keys_seen_by({own.index, own.index + 1}), sees, [&](int index) {
    const Token other = {own.batch, index, own.head / p.heads_per_kv};
    const QkRow key = QkRow::load_operand(p.key, other);
    float d_qk = HAS_D_QUERY ? d_query.dot(key) : 0.f;
    if (HAS_D_KEY) d_qk += query.dot(QkRow::load_operand(p.d_key, other));
    const float d_bias = HAS_D_BIAS ? to_float(tangents.d_bias().at(own.index, index)) : 0.f;
    const TangentPair pair =
        tangents.pair(query.dot(key), d_qk, bias_at(scores, own.index, index), d_bias, own.index, index, stats);
    d_out.add(scores.dropped(pair.weighted, own.index, index), ValueRow::load_operand(p.value, other));
    if (HAS_D_VALUE) d_out.add(scores.dropped(pair.prob, own.index, index), ValueRow::load_operand(p.d_value, other));
    return pair.weighted == pair.weighted;  // Nothing that follows could undo a NaN.
  });
  d_out.add(-p.tangents.d_lse[own.stats_index(p.scores)], ValueRow::load(p.out, own));
  d_out.store(p.d_out, own, 1.f);
}

KERNEL(THREADS, 1) jaxattn_attention_repair_tangent(PARAMS(Params) p) {
  if (*p.scores.repair_flag) for_each_own_row(p.d_out, p.batch, [&](Token own) { repair(p, own); });
}
