// Computes dK and dV.
//
// A threadgroup keeps a tile of K and V resident. For each query head of their GQA group in turn, it streams the blocks
// of Q and dO that see them. arch/tile.h gives the SIMD groups' roles. The only barriers are those in `gemm_nt`.
//
// Constants: those of attention/flash.h.
#include "attention/backward.h"

struct Params {
  FlashParams flash;
  SavedParams saved;
  device Element* d_key;    // [batch, kv_len, kv_heads, HEAD_DIM]
  device Element* d_value;  // [batch, kv_len, kv_heads, VALUE_DIM]
};

DEVICE void run(const thread Params& p, ThreadContext context) {
  const FragmentOrigin origin = origin_of(context);
  const int kv_len = p.flash.scores.mask.kv_len;
  const Tile tile = tile_of(context, p.flash.kv_heads, kv_len);
  const int first_head = tile.head * p.flash.heads_per_kv, key = tile.first + origin.resident_row;
  const Scores seq(p.flash.scores, tile.batch, first_head);  // All heads share its lengths and scale.
  const Operands kv = operands_of(p.flash, seq, tile.batch, first_head);
  const Range queries = seq.queries_seeing(tile.first, RESIDENT_ROWS), row_queries = seq.queries_seeing(key, 1);
  const Resident<HEAD_DIM> resident_key = load_resident(row_of(kv.keys, key), origin);
  const Resident<VALUE_DIM> resident_value = load_resident(row_of(kv.values, key), origin);

  Accumulator<HEAD_DIM> d_key;
  Accumulator<VALUE_DIM> d_value;
  clear(d_key);
  clear(d_value);
  for (int head = first_head; head < first_head + p.flash.heads_per_kv; ++head) {
    const Scores scores(p.flash.scores, tile.batch, head);
    const Operands operands = operands_of(p.flash, scores, tile.batch, head);
    const Matrix<VALUE_DIM> d_out = d_out_of(p.flash, p.saved, scores, tile.batch, head);
    for (int first = queries.begin / STREAMED_ROWS * STREAMED_ROWS; first < queries.end; first += STREAMED_ROWS) {
      const u8 kind = block_kind(p.flash.kinds, tile.batch, head, first, tile.first);
      if (kind == EMPTY) continue;
      RowTile s = gemm_nt(resident_key, operands.queries, first, context);  // Raw scores, and then P.
      RowTile ds = gemm_nt(resident_value, d_out, first, context);          // dP, and then dS.
      u32 hidden = 0;
      UNROLL for (int i = 0; i < PER_LANE; ++i) {
        const int query = first + tile_column(origin, i);
        const bool visible = is_visible(scores, contains(row_queries, query), kind, query, key);
        hidden |= u32(!visible) << i;
        const ScoreGradient gradient = gradient_of(p.flash, p.saved, scores, visible, s.at[i], ds.at[i], query, key);
        s.at[i] = gradient.prob;
        ds.at[i] = gradient.d_scaled;
      }
      accumulate_visible(d_value, s, hidden, d_out, first, origin);
      accumulate_visible(d_key, ds, hidden, operands.queries, first, origin);
    }
  }

  multiply(d_key, seq.scale);
  if (key >= kv_len) return;
  const i64 row = key_row(p.flash, tile.batch, key, tile.head);
  store_row(p.d_key + row * HEAD_DIM, d_key, origin);
  store_row(p.d_value + row * VALUE_DIM, d_value, origin);
}
