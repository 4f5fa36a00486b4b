// dK and dV. A threadgroup holds a tile of keys and values. For each head of their group in turn, it streams the
// queries that see them, and those queries' cotangents. arch/tile.h says who does what; the only barriers are those in
// `dots`.
#include "attention/backward.h"

struct Params {
  FlashParams flash;
  SavedParams saved;
  device Element* d_key;
  device Element* d_value;
};

DEVICE void run(const thread Params& p, Place place) {
  const Seat seat = seat_of(place);
  const int kv_len = p.flash.scores.mask.kv_len;
  const Tile tile = tile_of(place, p.flash.kv_heads, kv_len);
  const int first_head = tile.head * p.flash.heads_per_kv, key = tile.first + seat.tile_row;
  const Scores item(p.flash.scores, tile.batch, first_head);  // For what all heads have in common.
  const Operands own = operands_of(p.flash, item, tile.batch, first_head);
  const Span queries = item.queries_seeing(tile.first, TILE_ROWS), own_queries = item.queries_seeing(key, 1);
  const Held<HEAD_DIM> held_key = hold(row_of(own.keys, key), seat);
  const Held<VALUE_DIM> resident_value = hold(row_of(own.values, key), seat);

  Sums<HEAD_DIM> d_key;
  Sums<VALUE_DIM> d_value;
  clear(d_key);
  clear(d_value);
  for (int head = first_head; head < first_head + p.flash.heads_per_kv; ++head) {
    const Scores scores(p.flash.scores, tile.batch, head);
    const Operands operands = operands_of(p.flash, scores, tile.batch, head);
    const Rows<VALUE_DIM> cotangents = cotangents_of(p.flash, p.saved, scores, tile.batch, head);
    for (int first = queries.begin / STEP * STEP; first < queries.end; first += STEP) {
      const u8 kind = class_of(p.flash.kinds, tile.batch, head, first, tile.first);
      if (kind == EMPTY) continue;
      Strip s = dots(held_key, operands.queries, first, place);
      Strip d = dots(resident_value, cotangents, first, place);
      u32 hidden = 0;
      UNROLL for (int i = 0; i < PER_LANE; ++i) {
        const int query = first + strip_column(seat, i);
        const bool visible = is_visible(scores, holds(own_queries, query), kind, query, key);
        hidden |= u32(!visible) << i;
        const Terms terms = terms_of(p.flash, p.saved, scores, visible, s.at[i], d.at[i], query, key);
        s.at[i] = terms.weight;
        d.at[i] = terms.d_scaled;
      }
      mix(d_value, s, hidden, cotangents, first, seat);
      mix(d_key, d, hidden, operands.queries, first, seat);
    }
  }

  multiply(d_key, item.scale);
  if (key >= kv_len) return;
  const i64 row = key_row(p.flash, tile.batch, key, tile.head);
  store_row(p.d_key + row * HEAD_DIM, d_key, seat);
  store_row(p.d_value + row * VALUE_DIM, d_value, seat);
}
