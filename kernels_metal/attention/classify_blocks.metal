// The pre-pass for a mask, a bias, segments or a mask_mod: finds each cell empty, full or partial.
//
// A threadgroup takes a row of cells, and each of its SIMD groups one cell at a time, with a key for each lane. It
// stops as soon as it knows, so it reads only the first row of a cell of an ordinary bias. No barriers.
#include "attention/block_kind.h"
#include "attention/scores.h"

struct Params {
  ScoreParams scores;
  BlockKindParams kinds;
};

DEVICE u8 classify(const thread Scores& scores, int first_query, int first_key, int lane) {
  const Span queries = scores.queries_seeing(first_key, CELL);
  const int end = metal::min(queries.end, first_query + CELL), key = first_key + lane;
  bool any_seen = false, any_hidden = false;
  for (int query = metal::max(queries.begin, first_query); query < end; ++query) {
    const bool in_range = holds(scores.keys_seen_by(query, 1), key);
    const bool kept = in_range && scores.keeps_pair(query, key);
    any_seen = metal::simd_any(any_seen || (kept && scores.bias(query, key) != minus_infinity()));
    any_hidden = metal::simd_any(any_hidden || (in_range && !kept));
    if (any_seen && (any_hidden || !HAS_ELEMENT_MASK)) break;
  }
  if (!any_seen) return EMPTY;
  if (any_hidden) return PARTIAL;
  return FULL;
}

DEVICE void run(const thread Params& p, Place place) {
  u32 index = place.group;
  const int query = take(index, p.kinds.q_cells) * CELL;
  const int head = take(index, p.kinds.heads);
  const int batch = int(index);
  const Scores scores(p.scores, batch, head);
  for (int kind = place.simd_group; kind < p.kinds.kv_cells; kind += THREADS / LANES) {
    const u8 found = classify(scores, query, kind * CELL, place.lane);
    if (place.lane == 0) p.kinds.classes[cell_index(p.kinds, batch, head, query, kind * CELL)] = found;
  }
}
