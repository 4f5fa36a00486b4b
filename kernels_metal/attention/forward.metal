// The forward pass. A threadgroup holds a tile of queries and streams the keys that they see, with a running softmax.
// arch/tile.h says who does what. The only barriers are those in `dots`, and only with several slices.
#include "attention/flash.h"

struct Params {
  FlashParams flash;
  device Element* out;   // [batch, q_len, heads, VALUE_DIM]
  device float* lse;     // [batch, heads, q_len]
  device float* lse_lo;  // Likewise, or null.
};

DEVICE void run(const thread Params& p, Place place) {
  const Seat seat = seat_of(place);
  const int q_len = p.flash.scores.mask.q_len;
  const Tile tile = tile_of(place, p.flash.scores.heads, q_len);
  const Scores scores(p.flash.scores, tile.batch, tile.head);
  const Operands operands = operands_of(p.flash, scores, tile.batch, tile.head);
  const int query = tile.first + seat.tile_row;
  const Span keys = scores.keys_seen_by(tile.first, TILE_ROWS), own_keys = scores.keys_seen_by(query, 1);
  const Held<HEAD_DIM> held = hold(row_of(operands.queries, query), seat);

  Running row = {minus_infinity(), 0.0f};  // The total is of this lane's scores only.
  Sums<VALUE_DIM> out;
  clear(out);
  for (int first = keys.begin / STEP * STEP; first < keys.end; first += STEP) {
    const u8 kind = class_of(p.flash.kinds, tile.batch, tile.head, tile.first, first);
    if (kind == EMPTY) continue;
    Strip s = dots(held, operands.keys, first, place);
    float peak = row.peak;
    u32 hidden = 0;
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      const int key = first + strip_column(seat, i);
      const bool visible = is_visible(scores, holds(own_keys, key), kind, query, key);
      hidden |= u32(!visible) << i;
      s.at[i] = visible ? scores.evaluate(s.at[i], query, key).score : minus_infinity();
      peak = metal::fmax(peak, s.at[i]);
    }
    peak = row_max(peak);
    const float decay = relative_weight(row.peak, peak);
    row = Running{peak, row.total * decay};
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      const float weight = relative_weight(s.at[i], peak);
      row.total += weight;
      s.at[i] = scores.dropped(weight, query, first + strip_column(seat, i));
    }
    multiply(out, decay);
    mix(out, s, hidden, operands.values, first, seat);
  }

  row.total = row_sum(row.total);
  const RowResult result = scores.finish(row);
  multiply(out, result.factor);
  if (row.total == 0.0f) clear(out);  // Even if another row's values hold NaN.
  if (query >= q_len) return;
  store_row(p.out + query_row(p.flash, tile.batch, query, tile.head) * VALUE_DIM, out, seat);
  if (speaks_for_row(seat)) {
    const i64 at = scores.flat_head() * q_len + query;
    p.lse[at] = result.lse;
    if (p.lse_lo != nullptr) p.lse_lo[at] = result.lse_lo;
  }
}
