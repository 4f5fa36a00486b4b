// What the flash kernels share: their operands, one head's view of them, and masking.
//
// Constants: HEAD_DIM, VALUE_DIM, and those of attention/scores.h and arch/gemm.h.
#pragma once

#include "arch/gemm.h"
#include "attention/block_kind.h"
#include "attention/scores.h"

static_assert(STREAMED_ROWS == KIND_BLOCK && KIND_BLOCK % RESIDENT_ROWS == 0,
              "a threadgroup's tile of scores must have a single block kind");

struct FlashParams {
  ScoreParams scores;
  BlockKindParams kinds;
  const device Element* query;  // [batch, q_len, heads, HEAD_DIM]
  const device Element* key;    // [batch, kv_len, kv_heads, HEAD_DIM]
  const device Element* value;  // [batch, kv_len, kv_heads, VALUE_DIM]
  int kv_heads, heads_per_kv;
};

// These give a row's flat index in an array [batch, q_len, heads, dim], and in an array [batch, kv_len, kv_heads, dim].
DEVICE i64 query_row(const thread FlashParams& p, int batch, int query, int head) {
  return (i64(batch) * p.scores.mask.q_len + query) * p.scores.heads + head;
}
DEVICE i64 key_row(const thread FlashParams& p, int batch, int key, int kv_head) {
  return (i64(batch) * p.scores.mask.kv_len + key) * p.kv_heads + kv_head;
}

// Q, K and V for one query head of one sequence.
struct Operands {
  Matrix<HEAD_DIM> queries, keys;
  Matrix<VALUE_DIM> values;
};

DEVICE Operands operands_of(const thread FlashParams& p, const thread Scores& scores, int batch, int head) {
  const i64 query = query_row(p, batch, 0, head), key = key_row(p, batch, 0, head / p.heads_per_kv);
  return Operands{{p.query + query * HEAD_DIM, i64(p.scores.heads) * HEAD_DIM, scores.q_len, nullptr},
                  {p.key + key * HEAD_DIM, i64(p.kv_heads) * HEAD_DIM, scores.kv_len, nullptr},
                  {p.value + key * VALUE_DIM, i64(p.kv_heads) * VALUE_DIM, scores.kv_len, nullptr}};
}

// The queries or keys that a threadgroup keeps resident: RESIDENT_ROWS rows of one head, from row `first` on.
struct Tile {
  int batch, head, first;
};

DEVICE Tile tile_of(ThreadContext context, int heads, int length) {
  u32 index = context.threadgroup_index;
  const int first = pop_coordinate(index, ceil_div(length, RESIDENT_ROWS)) * RESIDENT_ROWS;
  const int head = pop_coordinate(index, heads);
  return Tile{int(index), head, first};
}

// Whether a score survives all masking. `in_range` says whether causality, the sliding window and the lengths allow it.
DEVICE bool is_visible(const thread Scores& scores, bool in_range, u8 kind, int query, int key) {
  return in_range && (!HAS_ELEMENT_MASK || kind != PARTIAL || scores.keeps_pair(query, key)) &&
         scores.bias_keeps(query, key);
}

// Adds tile x block to `acc`, where `tile` is P or dS and the block is the rows of `streamed` from `first` on. Bit i of
// `hidden` is set if the lane's i-th score is hidden. The block is summed on its own first, so that a long sum is
// rounded only once for each block.
template <int WIDTH>
DEVICE void accumulate_visible(thread Accumulator<WIDTH>& acc, RowTile tile, u32 hidden, Matrix<WIDTH> streamed,
                               int first, FragmentOrigin origin) {
#if USES_MATRICES
  const bool any_hidden = (HAS_ELEMENT_MASK || HAS_BIAS) && metal::simd_max(float(hidden)) > 0.0f;
#endif
  UNROLL for (int group = 0; group < Accumulator<WIDTH>::COLUMN_GROUPS; ++group) {
#if USES_MATRICES
    // The tile is zero at a hidden score, but zero times NaN or infinity is NaN. If the MMA's result is not finite, it
    // is computed again without the hidden scores.
    float4 sum = gemm_nn(tile, streamed, first, origin, group);
    if (any_hidden && metal::isnan(metal::simd_sum(metal::dot(sum, float4(0.0f))))) {
      sum = masked_gemm_nn(tile, hidden, streamed, first, origin, group);
    }
    acc.at[group] += sum;
#else
    acc.at[group] += masked_gemm_nn(tile, hidden, streamed, first, origin, group);
#endif
  }
}
