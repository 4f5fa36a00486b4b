// Computes the gradient of a bias without expanding its broadcast axes.
//
// Each RESIDENT_ROWS x STREAMED_ROWS block of the bias needs the sum of dS over every sequence, head and tile of
// queries that uses it. Those addends are dealt in turn to `splits` threadgroups, each of which writes a partial sum of
// its own. arch/tile.h gives the SIMD groups' roles. The only barriers are those in `gemm_nt`.
//
// Where the bias has a single row or column, the result still has a whole block's rows or columns. The host adds up
// those, and the splits.
//
// Constants: those of attention/flash.h.
#include "attention/backward.h"

struct Params {
  FlashParams flash;
  SavedParams saved;
  device float* d_bias;  // [splits, bias_batch, bias heads, rows, columns]
  int splits, bias_batch, rows, columns;
  int summed_batch, summed_heads, summed_tiles;  // The addends along each axis: 1 unless the bias is broadcast there.
};

// Adds to `sum` the dS of one tile of queries in one head, over the blocks that start within `keys`.
DEVICE void add_tile(thread RowTile& sum, const thread Params& p, Tile tile, Range keys, ThreadContext context) {
  const FragmentOrigin origin = origin_of(context);
  const Scores scores(p.flash.scores, tile.batch, tile.head);
  const Operands operands = operands_of(p.flash, scores, tile.batch, tile.head);
  const Matrix<VALUE_DIM> d_out = d_out_of(p.flash, p.saved, scores, tile.batch, tile.head);
  const int query = tile.first + origin.resident_row;
  const Range tile_keys = scores.keys_seen_by(tile.first, RESIDENT_ROWS), row_keys = scores.keys_seen_by(query, 1);
  const int begin = metal::max(keys.begin, tile_keys.begin / STREAMED_ROWS * STREAMED_ROWS);
  const int end = metal::min(keys.end, tile_keys.end);
  if (begin >= end) return;
  const Resident<HEAD_DIM> resident_query = load_resident(row_of(operands.queries, query), origin);
  const Resident<VALUE_DIM> resident_d_out = load_resident(row_of(d_out, query), origin);
  for (int first = begin; first < end; first += STREAMED_ROWS) {
    const u8 kind = block_kind(p.flash.kinds, tile.batch, tile.head, tile.first, first);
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

DEVICE void run(const thread Params& p, ThreadContext context) {
  const BroadcastTensor bias = p.flash.scores.bias;
  u32 index = context.threadgroup_index;
  const int first_column = pop_coordinate(index, ceil_div(p.columns, STREAMED_ROWS)) * STREAMED_ROWS;
  const int first_row = pop_coordinate(index, ceil_div(p.rows, RESIDENT_ROWS)) * RESIDENT_ROWS;
  const i64 matrix = i64(index);
  const int bias_head = pop_coordinate(index, bias.heads);
  const int bias_batch = pop_coordinate(index, p.bias_batch);
  const int split = int(index);
  const Range keys = bias.columns == 1 ? Range{0, p.flash.scores.mask.kv_len} : Range{first_column, first_column + 1};

  RowTile sum;
  UNROLL for (int i = 0; i < PER_LANE; ++i) sum.at[i] = 0.0f;
  for (int addend = split; addend < p.summed_batch * p.summed_heads * p.summed_tiles; addend += p.splits) {
    // For queries and heads, either the block's coordinate or the addend's is 0.
    u32 rest = u32(addend);
    const int first_query = first_row + pop_coordinate(rest, p.summed_tiles) * RESIDENT_ROWS;
    const int head = bias_head + pop_coordinate(rest, p.summed_heads);
    const int batch = p.summed_batch == 1 ? bias_batch : int(rest);
    if (batch_slice_index(bias.array, batch) == bias_batch)
      add_tile(sum, p, Tile{batch, head, first_query}, keys, context);
  }

  const FragmentOrigin origin = origin_of(context);
  const int row = first_row + origin.resident_row;
  if (row >= p.rows || origin.slice != 0) return;
  device float* to = p.d_bias + (matrix * p.rows + row) * p.columns;
  UNROLL for (int i = 0; i < PER_LANE; ++i) {
    const int column = first_column + tile_column(origin, i);
    if (column < p.columns) to[column] = sum.at[i];
  }
}
