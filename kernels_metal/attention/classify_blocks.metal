// The pre-pass for a dense mask, a block_mask, a bias, segment ids or a mask_mod. It classifies each block of scores
// as empty, full or partial.
//
// A threadgroup takes one row of blocks. Each of its SIMD groups takes one block at a time, with one key in each lane,
// and stops as soon as the kind is certain, so it reads only the first row of each block of an ordinary bias. There are
// no barriers.
//
// Constants: those of attention/scores.h.
#include "attention/block_kind.h"
#include "attention/scores.h"

struct Params {
  ScoreParams scores;
  BlockKindParams kinds;
};

DEVICE u8 classify(const thread Scores& scores, int first_query, int first_key, int lane) {
  const Range queries = scores.queries_seeing(first_key, KIND_BLOCK);
  const int end = metal::min(queries.end, first_query + KIND_BLOCK), key = first_key + lane;
  bool any_seen = false, any_hidden = false;
  for (int query = metal::max(queries.begin, first_query); query < end; ++query) {
    const bool in_range = contains(scores.keys_seen_by(query, 1), key);
    const bool kept = in_range && scores.keeps_pair(query, key);
    any_seen = metal::simd_any(any_seen || (kept && scores.bias(query, key) != minus_infinity()));
    any_hidden = metal::simd_any(any_hidden || (in_range && !kept));
    if (any_seen && (any_hidden || !HAS_ELEMENT_MASK)) break;
  }
  if (!any_seen) return EMPTY;
  if (any_hidden) return PARTIAL;
  return FULL;
}

DEVICE void run(const thread Params& p, ThreadContext context) {
  u32 index = context.threadgroup_index;
  const int query = pop_coordinate(index, p.kinds.q_blocks) * KIND_BLOCK;
  const int head = pop_coordinate(index, p.kinds.heads);
  const int batch = int(index);
  const Scores scores(p.scores, batch, head);
  for (int kv_block = context.simd_group; kv_block < p.kinds.kv_blocks; kv_block += THREADS / LANES) {
    const u8 kind = classify(scores, query, kv_block * KIND_BLOCK, context.lane);
    if (context.lane == 0) p.kinds.data[kind_index(p.kinds, batch, head, query, kv_block * KIND_BLOCK)] = kind;
  }
}
