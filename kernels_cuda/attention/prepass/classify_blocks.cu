// The first half of the block-mask pre-pass: classifies each block of queries by keys as empty, full or partial.
//
// A warp takes one block, and stops as soon as it knows the kind. So it reads all of a mask's empty and full blocks,
// but only the first rows of an ordinary bias. A block that is in doubt counts as partial.
//
// Constants: BLOCK_Q, BLOCK_KV, ROWS_ARE_KEYS, and those of attention/scores.cuh and attention/packed_mask.cuh.
#include "attention/packed_mask.cuh"
#include "attention/scores.cuh"
#include "modifiers/bounds.cuh"

// The generated constants.cuh defines this if the call has a mask_mod. It bounds the mask_mod's result over a block.
template <typename Captured>
Bounds mask_mod_bounds(const Captured& captured, Bounds batch, Bounds head, Bounds q_pos, Bounds kv_pos);

struct Params {
  ScoreParams scores;
  BroadcastTensor packed_mask;
  BlockKind* kinds;  // [batch or 1, lists, q_blocks, kv_blocks]
  u32 block_count, lists, q_blocks, kv_blocks;
  int heads_per_list;  // The heads that share a list, if the block mask differs between them; otherwise 1.
};

// A dense mask or a bias is read with all lanes along a row. A mask_mod does less work with more keys in each lane,
// since they share whatever depends on the query alone.
constexpr int KEY_LANES = HAS_MASK || HAS_BIAS ? 32 : 8, QUERY_LANES = 32 / KEY_LANES;
constexpr int KEYS_PER_LANE = ceil_div(BLOCK_KV, KEY_LANES);
constexpr int QUERIES_PER_LANE = KEY_LANES == 32 ? 8 : 4;  // In one iteration; their loads are in flight together.

// What is known of a block so far: whether it has a visible pair, and whether it has a hidden one.
struct Findings {
  bool any_seen, any_hidden;

  DEVICE bool is_settled(bool may_hide) const { return any_seen && (any_hidden || !may_hide); }
};

// The lowest and highest segment id among some rows. All lanes of a warp compute it together.
struct SegmentRange {
  Segment lowest, highest;

  template <int MAX_ROWS, typename Id>
  static DEVICE SegmentRange of(Span rows, Id id) {
    const auto own = [&](int first) { return id(min(rows.begin + first + lane_index(), rows.end - 1)); };
    SegmentRange range = {own(0), own(0)};
    auto include = [&](Segment low, Segment high) {
      range = {low < range.lowest ? low : range.lowest, high > range.highest ? high : range.highest};
    };
#pragma unroll
    for (int first = 32; first < MAX_ROWS; first += 32) include(own(first), own(first));
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) include(shuffle_xor(range.lowest, mask), shuffle_xor(range.highest, mask));
    return range;
  }
};

// Tests a block's pairs one by one. Pairs outside the Mask's range are tested too, which at worst makes an empty block
// visited or a full one partial.
DEVICE void examine_pairs(const Scores& scores, Span queries, Span keys, Findings& found) {
#pragma unroll 1
  for (int first = queries.begin; first < queries.end; first += QUERIES_PER_LANE * QUERY_LANES) {
    if (found.is_settled(HAS_ELEMENT_MASK)) return;
    bool seen = false, hidden = false;
#pragma unroll
    for (int i = 0; i < QUERIES_PER_LANE * KEYS_PER_LANE; ++i) {
      const int query = min(first + i / KEYS_PER_LANE * QUERY_LANES + lane_index() / KEY_LANES, queries.end - 1);
      const int key = min(keys.begin + i % KEYS_PER_LANE * KEY_LANES + lane_index() % KEY_LANES, keys.end - 1);
      const bool kept = scores.keeps_pair(query, key);
      hidden |= !kept;
      seen |= kept & (!HAS_BIAS || found.any_seen || to_float(scores.bias().at(query, key)) != minus_infinity());
    }
    found = {any_in_warp(seen || found.any_seen), any_in_warp(hidden || found.any_hidden)};
  }
}

// Compares the ranges of the queries' and the keys' segment ids, which is enough to tell packed documents apart.
DEVICE Findings examine_segments(const Scores& scores, Span queries, Span keys) {
  const auto q_ids = SegmentRange::of<BLOCK_Q>(queries, [&](int query) { return scores.q_segment(query); });
  const auto kv_ids = SegmentRange::of<BLOCK_KV>(keys, [&](int key) { return scores.kv_segment(key); });
  return {q_ids.lowest <= kv_ids.highest && kv_ids.lowest <= q_ids.highest,
          q_ids.lowest != kv_ids.highest || q_ids.highest != kv_ids.lowest};
}

// Examines a block of a packed mask. The columns must lie in one MaskGroup, and up to seven more on either side are
// examined too.
DEVICE Findings examine_bits(const HeadMatrix<MaskGroup>& matrix, Span rows, Span columns) {
  const u32 wanted = ~0u << first_bit(columns.begin & ~7) & ~0u >> (30 - first_bit((columns.end - 1) & ~7));
  u32 any = 0, all = ~0u;
#pragma unroll 8
  for (int row = rows.begin; row < rows.end; row += 8) {
    const u32 bits = lane_bits(matrix, min(row + lane_index() / 4, rows.end - 1), columns.begin);
    any |= bits, all &= bits;
  }
  return {any_in_warp(any & wanted), any_in_warp(~all & wanted)};
}

// Runs the cheap tests first, since each may find the block empty. Pairs are tested only if those leave it undecided.
DEVICE void examine(const Params& p, const Scores& scores, int batch, int head, Span queries, Span keys,
                    Findings& found) {
  Findings quick = {true, false};
  const auto include = [&](Findings more) {
    quick = {quick.any_seen && more.any_seen, quick.any_hidden || more.any_hidden};
  };
  bool is_undecided = HAS_MASK || HAS_BIAS;
  if constexpr (HAS_SEGMENTS) include(examine_segments(scores, queries, keys));
  if constexpr (PACKS_MASK) {
    const HeadMatrix<MaskGroup> matrix = head_matrix_of<MaskGroup>(p.packed_mask, batch, head);
    if (quick.any_seen) include(examine_bits(matrix, ROWS_ARE_KEYS ? keys : queries, ROWS_ARE_KEYS ? queries : keys));
  }
  if constexpr (HAS_MASK_MOD) {
    const Bounds kept = mask_mod_bounds(
        scores, {scores.batch_index(), scores.batch_index()}, {scores.head_index(), scores.head_index()},
        {scores.mask.position(queries.begin), scores.mask.position(queries.end - 1)}, {keys.begin, keys.end - 1});
    include({kept.high != 0, kept.high == 0});
    is_undecided |= !kept.is_single();
  }
  found.any_hidden |= quick.any_hidden;
  if (quick.any_seen && is_undecided) {
    examine_pairs(scores, queries, keys, found);
  } else {
    found.any_seen |= quick.any_seen;
  }
}

KERNEL(THREADS, 4) jaxattn_attention_prepass_classify_blocks(PARAMS(Params) p) {
  const u32 index = block_index() * (THREADS / 32) + warp_uniform(thread_index() / 32);
  if (index >= p.block_count) return;
  if (index == 0 && lane_index() == 0) *p.scores.repair_flag = 0;
  const int first_key = index % p.kv_blocks * BLOCK_KV, first_query = index / p.kv_blocks % p.q_blocks * BLOCK_Q;
  const u32 list = index / p.kv_blocks / p.q_blocks;
  const int batch = list / p.lists, first_head = list % p.lists * p.heads_per_list;

  const Mask mask = Mask::of(p.scores.mask, batch);
  const Span queries = {first_query, min(first_query + BLOCK_Q, mask.q_len())}, range = mask.keys_seen_by(queries);
  const Span keys = {max(first_key, range.begin), min(first_key + BLOCK_KV, range.end)};
  Findings found = {};
  for (int head = first_head; head < first_head + p.heads_per_list && !keys.empty(); ++head) {
    if (found.is_settled(HAS_ELEMENT_MASK || PACKS_MASK)) break;
    examine(p, Scores(p.scores, mask.seq, batch, head), batch, head, queries, keys, found);
  }
  if (lane_index() == 0)
    p.kinds[index] = {found.any_seen ? BlockKind::VISITED | found.any_hidden * BlockKind::PARTIAL : 0};
}
