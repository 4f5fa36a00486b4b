// Recomputes the non-finite rows of dQ, dK and dV from the visible pairs alone. See rows.cuh.
#include "attention/repair/rows.cuh"

struct Params {
  ScoreParams scores;
  TokenArray query, key, value, out, d_out, d_query, d_key, d_value;
  const float *lse, *lse_lo, *d_lse;  // [batch, heads, q_len]; the last two may be null.
  Element* d_scores;                  // [batch, heads, q_len, ds_row_length]: dS, if it was stored.
  int ds_row_length;
  int batch, heads_per_kv;
};

struct Query {
  QkRow query;
  ValueRow d_out;
  RowStats stats;

  DEVICE Query(const Params& p, Token token)
      : query(QkRow::load_operand(p.query, token)), d_out(ValueRow::load_operand(p.d_out, token)) {
    const i64 at = token.stats_index(p.scores);
    const float delta = d_out.dot(ValueRow::load(p.out, token)) - (p.d_lse ? p.d_lse[at] : 0.f);
    stats = RowStats::of(p.lse[at], HAS_UNBOUNDED_SCORES ? p.lse_lo[at] : 0.f, delta, HAS_UNBOUNDED_SCORES);
  }
};

struct Key {
  QkRow key;
  ValueRow value;

  DEVICE Key(const Params& p, Token token)
      : key(QkRow::load_operand(p.key, token)), value(ValueRow::load_operand(p.value, token)) {}
};

// A row whose lse is minus infinity has no probabilities, and its cotangent is ignored.
DEVICE bool has_gradient(const Params& p, const Scores& scores, Token query, int key) {
  return is_visible(scores, query.index, key) && p.lse[query.stats_index(p.scores)] != minus_infinity();
}

struct Pair {
  float prob;     // P after dropout.
  float d_score;  // dS, the gradient by the scaled qk.

  DEVICE Pair(const Scores& scores, const Query& q, const Key& k, int query, int key) {
    float slope;
    const float x = scores.transform<true>(q.query.dot(k.key), bias_at(scores, query, key), query, key, slope);
    const float undropped = fast_exp2(min_or_nan(scores.exponent(x, q.stats), 0.f));
    prob = scores.dropped(undropped, query, key);
    d_score = (undropped == 0.f ? 0.f : undropped * slope) *
              (scores.dropped(q.d_out.dot(k.value), query, key) - q.stats.delta);
  }
};

DEVICE void repair_query(const Params& p, Token own) {
  if (QkRow::load(p.d_query, own).is_finite()) return;
  const int kv_len = p.scores.mask.kv_len;
  Element* const d_scores = p.d_scores ? p.d_scores + own.stats_index(p.scores) * p.ds_row_length : nullptr;
  for (int key = lane_index(); d_scores && key < kv_len; key += 32) store_rounded(d_scores + key, 0.f);

  const Scores scores(p.scores, own.batch, own.head);
  const Query query(p, own);
  QkRow d_query;
  const auto sees = [&](int key) { return has_gradient(p, scores, own, key); };
  for_each_where(scores.mask.keys_seen_by({own.index, own.index + 1}), sees, [&](int index) {
    const Key key(p, {own.batch, index, own.head / p.heads_per_kv});
    const Pair pair(scores, query, key, own.index, index);
    d_query.add(pair.d_score, key.key);
    if (d_scores && lane_index() == index % 32) store_rounded(d_scores + index, pair.d_score);
    return d_scores || pair.d_score == pair.d_score;  // Nothing that follows could undo a NaN.
  });
  d_query.store(p.d_query, own, HeadTerms::scale_of(p.scores, own.batch));
}

DEVICE void repair_key(const Params& p, Token own) {
  if (QkRow::load(p.d_key, own).is_finite() && ValueRow::load(p.d_value, own).is_finite()) return;
  const Key key(p, own);
  QkRow d_key;
  ValueRow d_value;
#pragma unroll 1
  for (int head = own.head * p.heads_per_kv; head < (own.head + 1) * p.heads_per_kv; ++head) {
    const Scores scores(p.scores, own.batch, head);
    const auto sees = [&](int query) { return has_gradient(p, scores, {own.batch, query, head}, own.index); };
    for_each_where(scores.mask.queries_seeing({own.index, own.index + 1}), sees, [&](int index) {
      const Query query(p, {own.batch, index, head});
      const Pair pair(scores, query, key, index, own.index);
      d_key.add(pair.d_score, query.query);
      d_value.add(pair.prob, query.d_out);
      return pair.prob == pair.prob;
    });
  }
  d_key.store(p.d_key, own, HeadTerms::scale_of(p.scores, own.batch));
  d_value.store(p.d_value, own, 1.f);
}

KERNEL(THREADS, 1) jaxattn_attention_repair_backward(PARAMS(Params) p) {
  if (!*p.scores.repair_flag) return;
  for_each_own_row(p.d_query, p.batch, [&](Token own) { repair_query(p, own); });
  for_each_own_row(p.d_key, p.batch, [&](Token own) { repair_key(p, own); });
}
