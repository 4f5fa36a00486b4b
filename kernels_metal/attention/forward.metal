// The flash-attention forward pass.
//
// A threadgroup keeps a tile of Q resident, and streams the blocks of K and V that those queries see through an online
// softmax. arch/tile.h gives the SIMD groups' roles. The only barriers are those in `gemm_nt`.
//
// Constants: those of attention/flash.h.
#include "attention/flash.h"

struct Params {
  FlashParams flash;
  device Element* out;   // [batch, q_len, heads, VALUE_DIM]
  device float* lse;     // [batch, heads, q_len]
  device float* lse_lo;  // [batch, heads, q_len], or null: the rounding error of lse.
};

DEVICE void run(const thread Params& p, ThreadContext context) {
  const FragmentOrigin origin = origin_of(context);
  const int q_len = p.flash.scores.mask.q_len;
  const Tile tile = tile_of(context, p.flash.scores.heads, q_len);
  const Scores scores(p.flash.scores, tile.batch, tile.head);
  const Operands operands = operands_of(p.flash, scores, tile.batch, tile.head);
  const int query = tile.first + origin.resident_row;
  const Range keys = scores.keys_seen_by(tile.first, RESIDENT_ROWS), row_keys = scores.keys_seen_by(query, 1);
  const Resident<HEAD_DIM> resident_query = load_resident(row_of(operands.queries, query), origin);

  SoftmaxState softmax = {minus_infinity(), 0.0f};  // Until the epilogue, row_sum covers only this lane's scores.
  Accumulator<VALUE_DIM> out;
  clear(out);
  for (int first = keys.begin / STREAMED_ROWS * STREAMED_ROWS; first < keys.end; first += STREAMED_ROWS) {
    const u8 kind = block_kind(p.flash.kinds, tile.batch, tile.head, tile.first, first);
    if (kind == EMPTY) continue;
    RowTile s = gemm_nt(resident_query, operands.keys, first, context);  // Raw scores, then scores, and then P.
    float row_max = softmax.row_max;
    u32 hidden = 0;
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      const int key = first + tile_column(origin, i);
      const bool visible = is_visible(scores, contains(row_keys, key), kind, query, key);
      hidden |= u32(!visible) << i;
      s.at[i] = visible ? scores.evaluate(s.at[i], query, key).score : minus_infinity();
      row_max = metal::fmax(row_max, s.at[i]);
    }
    row_max = max_over_row(row_max);
    const float rescale = shifted_exp(softmax.row_max, row_max);
    softmax = SoftmaxState{row_max, softmax.row_sum * rescale};
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      const float prob = shifted_exp(s.at[i], row_max);
      softmax.row_sum += prob;
      s.at[i] = scores.apply_dropout(prob, query, first + tile_column(origin, i));
    }
    multiply(out, rescale);
    accumulate_visible(out, s, hidden, operands.values, first, origin);
  }

  softmax.row_sum = sum_over_row(softmax.row_sum);
  const RowEpilogue epilogue = scores.finish(softmax);
  multiply(out, epilogue.factor);
  if (softmax.row_sum == 0.0f) clear(out);  // A row that sees no key is zero, even if other rows' values hold NaN.
  if (query >= q_len) return;
  store_row(p.out + query_row(p.flash, tile.batch, query, tile.head) * VALUE_DIM, out, origin);
  if (is_row_leader(origin)) {
    const i64 at = scores.flat_head() * q_len + query;
    p.lse[at] = epilogue.lse;
    if (p.lse_lo != nullptr) p.lse_lo[at] = epilogue.lse_lo;
  }
}
