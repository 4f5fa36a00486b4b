// Joins the splits of decode/split_kv.metal. Their peaks and totals are apart, so a huge bias loses no count of keys.
//
// A threadgroup is one SIMD group and takes a row, with its lanes along the columns. No barriers.
//
// Constants: Out, VALUE_DIM, and those of attention/scores.h.
#include "attention/scores.h"

struct Params {
  ScoreParams scores;
  const device float* parts;        // [batch, q_len, heads, splits, VALUE_DIM]
  const device float* statistics;   // [batch, q_len, heads, splits, 2]
  const device float* value_scale;  // [batch, kv_heads], or null.
  device Out* out;                  // [batch, q_len, heads, VALUE_DIM]
  device float* lse;                // [batch, heads, q_len]
  device float* lse_lo;             // Likewise, or null.
  int heads_per_kv, splits;
};

DEVICE void run(const thread Params& p, Place place) {
  u32 index = place.group;
  const int head = take(index, p.scores.heads);
  const int query = take(index, p.scores.mask.q_len);
  const Scores scores(p.scores, int(index), head);
  const device float* statistics = p.statistics + i64(place.group) * p.splits * 2;
  const device float* parts = p.parts + i64(place.group) * p.splits * VALUE_DIM;

  Running row = {minus_infinity(), 0.0f};
  for (int split = 0; split < p.splits; ++split) row.peak = metal::fmax(row.peak, statistics[2 * split]);
  for (int split = 0; split < p.splits; ++split) {
    row.total += statistics[2 * split + 1] * relative_weight(statistics[2 * split], row.peak);
  }
  const RowResult result = scores.finish(row);
  const float gain = p.value_scale != nullptr ? p.value_scale[scores.flat_head() / p.heads_per_kv] : 1.0f;

  for (int column = 4 * place.lane; column < VALUE_DIM; column += 4 * LANES) {
    float4 sum = float4(0.0f);
    for (int split = 0; split < p.splits; ++split) {
      const float4 part = load_columns<VALUE_DIM>(parts + i64(split) * VALUE_DIM, column);
      sum += relative_weight(statistics[2 * split], row.peak) * part;
    }
    store_columns<VALUE_DIM>(p.out + i64(place.group) * VALUE_DIM, column, sum * (result.factor * gain));
  }
  if (place.lane == 0) {
    const i64 at = scores.flat_head() * p.scores.mask.q_len + query;
    p.lse[at] = result.lse;
    if (p.lse_lo != nullptr) p.lse_lo[at] = result.lse_lo;
  }
}
