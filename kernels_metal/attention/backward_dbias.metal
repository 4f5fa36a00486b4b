// Computes the gradient of a bias without expanding its broadcast axes.
//
// A threadgroup owns one RESIDENT_ROWS x STREAMED_ROWS block of the bias, and sums dS over every sequence, head and
// block of scores that uses it. arch/tile.h gives the SIMD groups' roles. The only barriers are those in `gemm_nt`.
//
// Where the bias has a single row or column, the result still has a whole block's rows or columns, and the host adds
// them up.
//
// Constants: those of attention/flash.h.
#include "attention/backward.h"

struct Params {
  FlashParams flash;
  SavedParams saved;
  device float* d_bias;  // [bias batch, bias heads, rows, columns]
  int batch, rows, columns;
};

// The indices along one axis of the scores that read the bias at `index`: all of them if that axis is broadcast.
DEVICE Range broadcast_range(int index, int bias_size, int size) {
  return bias_size == 1 ? Range{0, size} : Range{index, index + 1};
}

// Adds one head's dS to `sum`, over the blocks that start within `queries` and `keys`.
DEVICE void add_head(thread RowTile& sum, const thread Params& p, int batch, int head, Range queries, Range keys,
                     ThreadContext context) {
  const FragmentOrigin origin = origin_of(context);
  const Scores scores(p.flash.scores, batch, head);
  const Operands operands = operands_of(p.flash, scores, batch, head);
  const Matrix<VALUE_DIM> d_out = d_out_of(p.flash, p.saved, scores, batch, head);
  for (int first_query = queries.begin; first_query < queries.end; first_query += RESIDENT_ROWS) {
    const int query = first_query + origin.resident_row;
    const Range row_keys = scores.keys_seen_by(query, 1);
    const Resident<HEAD_DIM> resident_query = load_resident(row_of(operands.queries, query), origin);
    const Resident<VALUE_DIM> resident_d_out = load_resident(row_of(d_out, query), origin);
    for (int first = keys.begin; first < keys.end; first += STREAMED_ROWS) {
      const u8 kind = block_kind(p.flash.kinds, batch, head, first_query, first);
      if (kind == EMPTY) continue;
      const RowTile qk = gemm_nt(resident_query, operands.keys, first, context);
      const RowTile d_prob = gemm_nt(resident_d_out, operands.values, first, context);
      UNROLL for (int i = 0; i < PER_LANE; ++i) {
        const int key = first + tile_column(origin, i);
        const bool visible = is_visible(scores, contains(row_keys, key), kind, query, key);
        sum.at[i] += gradient_of(p.flash, p.saved, scores, visible, qk.at[i], d_prob.at[i], query, key).d_score;
      }
    }
  }
}

DEVICE void run(const thread Params& p, ThreadContext context) {
  const BroadcastTensor bias = p.flash.scores.bias;
  u32 index = context.threadgroup_index;
  const int first_column = pop_coordinate(index, ceil_div(p.columns, STREAMED_ROWS)) * STREAMED_ROWS;
  const int first_row = pop_coordinate(index, ceil_div(p.rows, RESIDENT_ROWS)) * RESIDENT_ROWS;
  const int bias_head = pop_coordinate(index, bias.heads);
  const int bias_batch = int(index);
  const Range keys = broadcast_range(first_column, bias.columns, p.flash.scores.mask.kv_len);
  const Range queries = broadcast_range(first_row, bias.rows, p.flash.scores.mask.q_len);
  const Range heads = broadcast_range(bias_head, bias.heads, p.flash.scores.heads);

  RowTile sum;
  UNROLL for (int i = 0; i < PER_LANE; ++i) sum.at[i] = 0.0f;
  for (int batch = 0; batch < p.batch; ++batch) {
    if (batch_slice_index(bias.array, batch) != bias_batch) continue;
    for (int head = heads.begin; head < heads.end; ++head) add_head(sum, p, batch, head, queries, keys, context);
  }

  const FragmentOrigin origin = origin_of(context);
  const int row = first_row + origin.resident_row;
  if (row >= p.rows || origin.slice != 0) return;
  device float* to = p.d_bias + ((i64(bias_batch) * bias.heads + bias_head) * p.rows + row) * p.columns;
  UNROLL for (int i = 0; i < PER_LANE; ++i) {
    const int column = first_column + tile_column(origin, i);
    if (column < p.columns) to[column] = sum.at[i];
  }
}
