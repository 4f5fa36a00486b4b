// The combine step of flash-decoding: merges the partial results of decode/split_kv.metal.
//
// Each split gives its row_max and row_sum separately. In a single log-sum-exp, a very large bias would round away the
// sum, and with it the number of keys.
//
// A threadgroup is one SIMD group and takes one row, with its lanes along the columns. There are no barriers.
//
// Constants: Out, VALUE_DIM, and those of attention/scores.h.
#include "attention/scores.h"

struct Params {
  ScoreParams scores;
  const device float* partial_out;    // [batch, q_len, heads, splits, VALUE_DIM]
  const device float* partial_stats;  // [batch, q_len, heads, splits, 2]: row_max and row_sum.
  const device float* value_scale;    // [batch, kv_heads], or null.
  device Out* out;                    // [batch, q_len, heads, VALUE_DIM]
  device float* lse;                  // [batch, heads, q_len]
  device float* lse_lo;               // [batch, heads, q_len], or null: the rounding error of lse.
  int heads_per_kv, splits;
};

DEVICE void run(const thread Params& p, ThreadContext context) {
  u32 index = context.threadgroup_index;
  const int head = pop_coordinate(index, p.scores.heads);
  const int query = pop_coordinate(index, p.scores.mask.q_len);
  const Scores scores(p.scores, int(index), head);
  const i64 row = i64(context.threadgroup_index);
  const device float* partial_stats = p.partial_stats + row * p.splits * 2;
  const device float* partial_out = p.partial_out + row * p.splits * VALUE_DIM;

  SoftmaxState softmax = {minus_infinity(), 0.0f};
  for (int split = 0; split < p.splits; ++split) {
    softmax.row_max = metal::fmax(softmax.row_max, partial_stats[2 * split]);
  }
  for (int split = 0; split < p.splits; ++split) {
    softmax.row_sum += partial_stats[2 * split + 1] * shifted_exp(partial_stats[2 * split], softmax.row_max);
  }
  const RowEpilogue epilogue = scores.finish(softmax);
  const float value_scale = p.value_scale != nullptr ? p.value_scale[scores.flat_head() / p.heads_per_kv] : 1.0f;

  for (int column = 4 * context.lane; column < VALUE_DIM; column += 4 * LANES) {
    float4 sum = float4(0.0f);
    for (int split = 0; split < p.splits; ++split) {
      const float4 partial = load_columns<VALUE_DIM>(partial_out + i64(split) * VALUE_DIM, column);
      sum += shifted_exp(partial_stats[2 * split], softmax.row_max) * partial;
    }
    store_columns<VALUE_DIM>(p.out + row * VALUE_DIM, column, sum * (epilogue.factor * value_scale));
  }
  if (context.lane == 0) {
    const i64 at = scores.flat_head() * p.scores.mask.q_len + query;
    p.lse[at] = epilogue.lse;
    if (p.lse_lo != nullptr) p.lse_lo[at] = epilogue.lse_lo;
  }
}
