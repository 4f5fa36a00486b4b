// dQ, and each query's share of the scale's gradient. A threadgroup holds a tile of queries and of their cotangents,
// and streams the keys and values that they see. arch/tile.h says who does what; the only barriers are those in `dots`.
#include "attention/backward.h"

struct Params {
  FlashParams flash;
  SavedParams saved;
  device Element* d_query;
  device float* d_scales;  // [batch, heads, q_len], or null.
};

DEVICE void run(const thread Params& p, Place place) {
  const Seat seat = seat_of(place);
  const int q_len = p.flash.scores.mask.q_len;
  const Tile tile = tile_of(place, p.flash.scores.heads, q_len);
  const Scores scores(p.flash.scores, tile.batch, tile.head);
  const Operands operands = operands_of(p.flash, scores, tile.batch, tile.head);
  const int query = tile.first + seat.tile_row;
  const Span keys = scores.keys_seen_by(tile.first, TILE_ROWS), own_keys = scores.keys_seen_by(query, 1);
  const Rows<VALUE_DIM> cotangents = cotangents_of(p.flash, p.saved, scores, tile.batch, tile.head);
  const Held<HEAD_DIM> held_query = hold(row_of(operands.queries, query), seat);
  const Held<VALUE_DIM> held_d_out = hold(row_of(cotangents, query), seat);

  float d_scale = 0.0f;
  Sums<HEAD_DIM> d_query;
  clear(d_query);
  for (int first = keys.begin / STEP * STEP; first < keys.end; first += STEP) {
    const u8 kind = class_of(p.flash.kinds, tile.batch, tile.head, tile.first, first);
    if (kind == EMPTY) continue;
    const Strip products = dots(held_query, operands.keys, first, place);
    Strip d = dots(held_d_out, operands.values, first, place);
    u32 hidden = 0;
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      const int key = first + strip_column(seat, i);
      const bool visible = is_visible(scores, holds(own_keys, key), kind, query, key);
      hidden |= u32(!visible) << i;
      d.at[i] = terms_of(p.flash, p.saved, scores, visible, products.at[i], d.at[i], query, key).d_scaled;
      if (d.at[i] != 0.0f) d_scale += d.at[i] * products.at[i];
    }
    mix(d_query, d, hidden, operands.keys, first, seat);
  }

  d_scale = row_sum(d_scale);
  multiply(d_query, scores.scale);
  if (query >= q_len) return;
  store_row(p.d_query + query_row(p.flash, tile.batch, query, tile.head) * HEAD_DIM, d_query, seat);
  if (p.d_scales != nullptr && speaks_for_row(seat)) p.d_scales[scores.flat_head() * q_len + query] = d_scale;
}
