// The first half of the pre-pass for a pattern: finds each block of queries by keys empty, full or partial.
//
// A warp takes one block, and stops as soon as it knows. So it reads all of a mask's
// empty and full blocks, but only the first rows of an ordinary bias.
//
// Constants: BLOCK_Q, BLOCK_KV, and those of scores.cuh.
#include "common/scores.cuh"

struct Params {
  ScoreParams scores;
  Cell* cells;  // [items, lists, q_blocks, kv_blocks]
  u32 cell_count, lists, q_blocks, kv_blocks;
  int heads_per_list;  // The heads that share a list, if the pattern differs between them; otherwise 1.
};

// An array is read with all lanes along its rows. A mask_mod does less work with more keys in a lane, which share what
// depends on the query alone.
constexpr int KEY_LANES = HAS_MASK || HAS_BIAS ? 32 : 8, QUERY_LANES = 32 / KEY_LANES;
constexpr int KEYS_PER_LANE = ceil_div(BLOCK_KV, KEY_LANES);
constexpr int QUERIES_PER_LANE = KEY_LANES == 32 ? 8 : 4;  // At a time. Their loads are in flight together.

struct Findings {
  bool any_seen, any_hidden;

  DEVICE bool is_settled() const { return any_seen && (any_hidden || !TESTS_ELEMENTS); }
};

struct SegmentRange {
  Segment lowest, highest;

  template <typename Id>
  static DEVICE SegmentRange of(Span rows, Id id) {
    SegmentRange range = {id(rows.begin), id(rows.begin)};
    auto include = [&](Segment low, Segment high) {
      range = {low < range.lowest ? low : range.lowest, high > range.highest ? high : range.highest};
    };
    for (int row = rows.begin + lane_index(); row < rows.end; row += 32) include(id(row), id(row));
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) include(shuffle_xor(range.lowest, mask), shuffle_xor(range.highest, mask));
    return range;
  }
};

// Pairs outside the Mask's range are examined too. At worst they cause a needless visit or test.
DEVICE void examine_pairs(const Scores& scores, Span queries, Span keys, Findings& found) {
#pragma unroll 1
  for (int first = queries.begin; first < queries.end && !found.is_settled(); first += QUERIES_PER_LANE * QUERY_LANES) {
    bool seen = false, hidden = false;
#pragma unroll
    for (int i = 0; i < QUERIES_PER_LANE * KEYS_PER_LANE; ++i) {
      const int query = min(first + i / KEYS_PER_LANE * QUERY_LANES + lane_index() / KEY_LANES, queries.end - 1);
      const int key = min(keys.begin + i % KEYS_PER_LANE * KEY_LANES + lane_index() % KEY_LANES, keys.end - 1);
      const bool kept = scores.pattern_keeps(query, key);
      hidden |= !kept;
      seen |= kept & (!HAS_BIAS || found.any_seen || to_float(scores.bias().at(query, key)) != minus_infinity());
    }
    found = {any_in_warp(seen || found.any_seen), any_in_warp(hidden || found.any_hidden)};
  }
}

DEVICE void examine(const Scores& scores, Span queries, Span keys, Findings& found) {
  if constexpr (HAS_SEGMENTS) {  // Packed documents are told apart without a look at any pair.
    const auto ours = SegmentRange::of(queries, [&](int query) { return scores.q_segment(query); });
    const auto theirs = SegmentRange::of(keys, [&](int key) { return scores.kv_segment(key); });
    if (ours.highest < theirs.lowest || theirs.highest < ours.lowest) {
      found.any_hidden = true;
    } else if (!HAS_MASK && !HAS_MASK_MOD && !HAS_BIAS) {
      found = {true, ours.lowest != theirs.highest || ours.highest != theirs.lowest};
    } else {
      examine_pairs(scores, queries, keys, found);
    }
  } else {
    examine_pairs(scores, queries, keys, found);
  }
}

KERNEL(THREADS, 4) jaxattn_classify_blocks(PARAMS(Params) p) {
  const u32 index = block_index() * (THREADS / 32) + warp_uniform(thread_index() / 32);
  if (index >= p.cell_count) return;
  const int first_key = index % p.kv_blocks * BLOCK_KV, first_query = index / p.kv_blocks % p.q_blocks * BLOCK_Q;
  const u32 list = index / p.kv_blocks / p.q_blocks;
  const int batch = list / p.lists, first_head = list % p.lists * p.heads_per_list;

  const Mask mask = Mask::of(p.scores.mask, batch);
  const Span queries = {first_query, min(first_query + BLOCK_Q, mask.q_len())}, range = mask.keys_seen_by(queries);
  const Span keys = {max(first_key, range.begin), min(first_key + BLOCK_KV, range.end)};
  Findings found = {};
  for (int head = first_head; head < first_head + p.heads_per_list && !keys.empty() && !found.is_settled(); ++head) {
    examine(Scores(p.scores, mask.extent, batch, head), queries, keys, found);
  }
  if (lane_index() == 0) p.cells[index] = {found.any_seen ? Cell::VISITED | found.any_hidden * Cell::PARTIAL : 0};
}
