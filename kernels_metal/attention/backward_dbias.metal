// The gradient of a bias, never expanded. A threadgroup owns one tile by one step of the bias, and goes through every
// batch item, head, tile and step that shares it. arch/tile.h says who does what; the only barriers are those in
// `dots`.
//
// Where the bias has one row or one column, the result has a tile's rows or a step's columns, for the host to add up.
#include "attention/backward.h"

struct Params {
  FlashParams flash;
  SavedParams saved;
  device float* d_bias;  // [items, heads, rows, columns]
  int batch, rows, columns;
};

// The places that use place `own` of the bias along one axis.
DEVICE Span sharing(int own, int bias_size, int size) { return bias_size == 1 ? Span{0, size} : Span{own, own + 1}; }

DEVICE void add_head(thread Strip& sum, const thread Params& p, int batch, int head, Span tiles, Span steps,
                     Place place) {
  const Seat seat = seat_of(place);
  const Scores scores(p.flash.scores, batch, head);
  const Operands operands = operands_of(p.flash, scores, batch, head);
  const Rows<VALUE_DIM> cotangents = cotangents_of(p.flash, p.saved, scores, batch, head);
  for (int first_query = tiles.begin; first_query < tiles.end; first_query += TILE_ROWS) {
    const int query = first_query + seat.tile_row;
    const Span own_keys = scores.keys_seen_by(query, 1);
    const Held<HEAD_DIM> held_query = hold(row_of(operands.queries, query), seat);
    const Held<VALUE_DIM> held_d_out = hold(row_of(cotangents, query), seat);
    for (int first = steps.begin; first < steps.end; first += STEP) {
      const u8 kind = class_of(p.flash.kinds, batch, head, first_query, first);
      if (kind == EMPTY) continue;
      const Strip products = dots(held_query, operands.keys, first, place);
      const Strip d = dots(held_d_out, operands.values, first, place);
      UNROLL for (int i = 0; i < PER_LANE; ++i) {
        const int key = first + strip_column(seat, i);
        const bool visible = is_visible(scores, holds(own_keys, key), kind, query, key);
        sum.at[i] += terms_of(p.flash, p.saved, scores, visible, products.at[i], d.at[i], query, key).d_score;
      }
    }
  }
}

DEVICE void run(const thread Params& p, Place place) {
  const BroadcastTensor bias = p.flash.scores.bias;
  u32 index = place.group;
  const int first_column = take(index, ceil_div(p.columns, STEP)) * STEP;
  const int first_row = take(index, ceil_div(p.rows, TILE_ROWS)) * TILE_ROWS;
  const int own_head = take(index, bias.heads);
  const int item = int(index);
  const Span steps = sharing(first_column, bias.columns, p.flash.scores.mask.kv_len);
  const Span tiles = sharing(first_row, bias.rows, p.flash.scores.mask.q_len);
  const Span heads = sharing(own_head, bias.heads, p.flash.scores.heads);

  Strip sum;
  UNROLL for (int i = 0; i < PER_LANE; ++i) sum.at[i] = 0.0f;
  for (int batch = 0; batch < p.batch; ++batch) {
    if (item_number(bias.array, batch) != item) continue;
    for (int head = heads.begin; head < heads.end; ++head) add_head(sum, p, batch, head, tiles, steps, place);
  }

  const Seat seat = seat_of(place);
  const int row = first_row + seat.tile_row;
  if (row >= p.rows || seat.slice != 0) return;
  device float* to = p.d_bias + ((i64(item) * bias.heads + own_head) * p.rows + row) * p.columns;
  UNROLL for (int i = 0; i < PER_LANE; ++i) {
    const int column = first_column + strip_column(seat, i);
    if (column < p.columns) to[column] = sum.at[i];
  }
}
