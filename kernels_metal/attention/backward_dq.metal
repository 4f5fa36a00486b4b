// Computes dQ, and each query's share of the gradient of the scale.
//
// A threadgroup keeps a tile of Q and dO resident, and streams the blocks of K and V that those queries see.
// arch/tile.h gives the SIMD groups' roles. The only barriers are those in `gemm_nt`.
//
// Constants: those of attention/flash.h.
#include "attention/backward.h"

struct Params {
  FlashParams flash;
  SavedParams saved;
  device Element* d_query;  // [batch, q_len, heads, HEAD_DIM]
  device float* d_scales;   // [batch, heads, q_len], or null.
};

DEVICE void run(const thread Params& p, ThreadContext context) {
  const FragmentOrigin origin = origin_of(context);
  const int q_len = p.flash.scores.mask.q_len;
  const Tile tile = tile_of(context, p.flash.scores.heads, q_len);
  const Scores scores(p.flash.scores, tile.batch, tile.head);
  const Operands operands = operands_of(p.flash, scores, tile.batch, tile.head);
  const int query = tile.first + origin.resident_row;
  const Range keys = scores.keys_seen_by(tile.first, RESIDENT_ROWS), row_keys = scores.keys_seen_by(query, 1);
  const Matrix<VALUE_DIM> d_out = d_out_of(p.flash, p.saved, scores, tile.batch, tile.head);
  const Resident<HEAD_DIM> resident_query = load_resident(row_of(operands.queries, query), origin);
  const Resident<VALUE_DIM> resident_d_out = load_resident(row_of(d_out, query), origin);

  float d_scale = 0.0f;
  Accumulator<HEAD_DIM> d_query;
  clear(d_query);
  for (int first = keys.begin / STREAMED_ROWS * STREAMED_ROWS; first < keys.end; first += STREAMED_ROWS) {
    const u8 kind = block_kind(p.flash.kinds, tile.batch, tile.head, tile.first, first);
    if (kind == EMPTY) continue;
    const RowTile qk = gemm_nt(resident_query, operands.keys, first, context);
    RowTile ds = gemm_nt(resident_d_out, operands.values, first, context);  // dP, and then dS.
    u32 hidden = 0;
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      const int key = first + tile_column(origin, i);
      const bool visible = is_visible(scores, contains(row_keys, key), kind, query, key);
      hidden |= u32(!visible) << i;
      ds.at[i] = gradient_of(p.flash, p.saved, scores, visible, qk.at[i], ds.at[i], query, key).d_scaled;
      if (ds.at[i] != 0.0f) d_scale += ds.at[i] * qk.at[i];
    }
    accumulate_visible(d_query, ds, hidden, operands.keys, first, origin);
  }

  d_scale = sum_over_row(d_scale);
  multiply(d_query, scores.scale);
  if (query >= q_len) return;
  store_row(p.d_query + query_row(p.flash, tile.batch, query, tile.head) * HEAD_DIM, d_query, origin);
  if (p.d_scales != nullptr && is_row_leader(origin)) p.d_scales[scores.flat_head() * q_len + query] = d_scale;
}
