// What the flash kernels share: their operands, and one head's view of them.
//
// Constants: USES_MATRICES, HEAD_DIM, VALUE_DIM, and those of attention/scores.h and arch/tile.h.
#pragma once

#include "arch/tile.h"
#include "attention/block_kind.h"
#include "attention/scores.h"

#if USES_MATRICES
#include "arch/mma_simdgroup.h"
#else
#include "arch/mma_scalar.h"
#endif

static_assert(STEP == CELL && CELL % TILE_ROWS == 0, "a threadgroup's step must lie in one kind");

struct FlashParams {
  ScoreParams scores;
  BlockKindParams kinds;
  const device Element* query;  // [batch, q_len, heads, HEAD_DIM]
  const device Element* key;    // [batch, kv_len, kv_heads, HEAD_DIM]
  const device Element* value;  // [batch, kv_len, kv_heads, VALUE_DIM]
  int kv_heads, heads_per_kv;
};

// A row's number in an array [batch, q_len, heads, width], and in one [batch, kv_len, kv_heads, width].
DEVICE i64 query_row(const thread FlashParams& p, int batch, int query, int head) {
  return (i64(batch) * p.scores.mask.q_len + query) * p.scores.heads + head;
}
DEVICE i64 key_row(const thread FlashParams& p, int batch, int key, int kv_head) {
  return (i64(batch) * p.scores.mask.kv_len + key) * p.kv_heads + kv_head;
}

struct Operands {
  Rows<HEAD_DIM> queries, keys;
  Rows<VALUE_DIM> values;
};

DEVICE Operands operands_of(const thread FlashParams& p, const thread Scores& scores, int batch, int head) {
  const i64 query = query_row(p, batch, 0, head), key = key_row(p, batch, 0, head / p.heads_per_kv);
  return Operands{{p.query + query * HEAD_DIM, i64(p.scores.heads) * HEAD_DIM, scores.q_len, nullptr},
                  {p.key + key * HEAD_DIM, i64(p.kv_heads) * HEAD_DIM, scores.kv_len, nullptr},
                  {p.value + key * VALUE_DIM, i64(p.kv_heads) * VALUE_DIM, scores.kv_len, nullptr}};
}

// The rows that a threadgroup holds.
struct Tile {
  int batch, head, first;
};

DEVICE Tile tile_of(Place place, int heads, int length) {
  u32 index = place.group;
  const int first = take(index, ceil_div(length, TILE_ROWS)) * TILE_ROWS;
  const int head = take(index, heads);
  return Tile{int(index), head, first};
}

// The whole threadgroup must call it together.
template <int WIDTH>
DEVICE Strip dots(const thread Held<WIDTH>& held, Rows<WIDTH> streamed, int first, Place place) {
  return sum_over_slices(partial_dots(held, streamed, first, seat_of(place)), place);
}

DEVICE bool is_visible(const thread Scores& scores, bool in_range, u8 kind, int query, int key) {
  return in_range && (!HAS_ELEMENT_MASK || kind != PARTIAL || scores.keeps_pair(query, key)) &&
         scores.bias_keeps(query, key);
}

// Adds the step's rows, each times its weight. Bit i of `hidden` is set if the lane's i-th pair is hidden. They are
// summed apart first, so a long sum is rounded once for each step.
template <int WIDTH>
DEVICE void mix(thread Sums<WIDTH>& sums, Strip weights, u32 hidden, Rows<WIDTH> streamed, int first, Seat seat) {
#if USES_MATRICES
  const bool any_hidden = (HAS_ELEMENT_MASK || HAS_BIAS) && metal::simd_max(float(hidden)) > 0.0f;
#endif
  UNROLL for (int piece = 0; piece < Sums<WIDTH>::PIECES; ++piece) {
#if USES_MATRICES
    // A hidden pair's weight is zero, which lets NaN and infinity through a matrix product.
    float4 sum = mix_all(weights, streamed, first, seat, piece);
    if (any_hidden && metal::isnan(metal::simd_sum(metal::dot(sum, float4(0.0f))))) {
      sum = mix_visible(weights, hidden, streamed, first, seat, piece);
    }
    sums.at[piece] += sum;
#else
    sums.at[piece] += mix_visible(weights, hidden, streamed, first, seat, piece);
#endif
  }
}

// One lane for each held row.
DEVICE bool speaks_for_row(Seat seat) { return seat.slice == 0 && seat.column == 0; }
