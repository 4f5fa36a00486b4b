// The first half of the pre-pass: classifies each block of queries by keys as empty, full or partial.
//
// A warp takes one block, and stops as soon as it knows the kind. So it reads all of a mask's empty and full blocks,
// but only the first rows of an ordinary bias. A block that is in doubt counts as partial. With a block table a warp
// takes 32 blocks: each lane looks one up, and the whole warp then applies any other masks to those that are left.
// Where there are many blocks, it does likewise with a mask_mod's bounds, for which a few lanes share each block.
//
// With LISTS_BLOCKS a CTA takes one small matrix of blocks, and does the second half too, which saves its launches.
//
// Constants: BLOCK_Q, BLOCK_KV, LISTS_BLOCKS, ROWS_ARE_KEYS, SKIPS_NEGLIGIBLE_KEYS, and those of attention/scores.cuh
// and attention/packed_mask.cuh.
#include "attention/packed_mask.cuh"
#include "attention/prepass/list_blocks.cuh"
#include "attention/prepass/negligible_keys.cuh"
#include "attention/scores.cuh"
#include "modifiers/bounds.cuh"

// The generated constants.cuh defines this if the call has a mask_mod. It bounds the mask_mod's result over a block.
template <int LANES, typename Captured>
Bounds mask_mod_bounds(const Captured& captured, Bounds batch, Bounds head, Bounds q_pos, Bounds kv_pos);

struct Params {
  ScoreParams scores;
  BroadcastTensor packed_mask;
  BlockKind* kinds;     // [batch or 1, lists, q_blocks, kv_blocks]
  const u64* verdicts;  // Those of check_negligible_keys.cu, or null if negligible keys need not be finite.
  u32 block_count, lists, q_blocks, kv_blocks;
  u32 blocks_per_warp;
  int heads_per_list;    // The heads that share a list, if the masks differ between them; otherwise 1.
  ListParams passes[2];  // These are for LISTS_BLOCKS. One that is not needed has no tiles.
  const u32* cancelled;
};

// A dense mask or a bias is read with all lanes along a row. A mask_mod does less work with more keys in each lane,
// since they share whatever depends on the query alone.
constexpr int KEY_LANES = HAS_MASK || HAS_BIAS ? 32 : 8, QUERY_LANES = 32 / KEY_LANES;
constexpr int KEYS_PER_LANE = ceil_div(BLOCK_KV, KEY_LANES);
constexpr bool VARIES_BY_QUERY = HAS_PAIR_MASK || HAS_SEGMENTS || HAS_BLOCK_MASK || (HAS_BIAS && !BIAS_IS_PER_KEY);
// Without these, one row shows all that is hidden, and nearly always a finite bias too.
constexpr bool ROWS_MAY_HIDE = HAS_PAIR_MASK || HAS_SEGMENTS;
// A lane takes this many queries in one iteration, so that their loads are in flight together.
constexpr int QUERIES_PER_LANE = KEY_LANES == 32 && ROWS_MAY_HIDE ? 8 : 4;
// Whether a mask other than the block table may make a block partial.
constexpr bool MAY_HIDE = HAS_MASK || HAS_SEGMENTS || HAS_MASK_MOD;

// What is known of a block so far: whether it has a visible pair, and whether it has a hidden one.
struct Findings {
  bool any_seen, any_hidden;

  DEVICE bool is_settled(bool may_hide) const { return any_seen && (any_hidden || !may_hide); }
};

// The segment ids of up to MAX_ROWS rows, spread over the lanes of a warp. The last row fills any places left.
template <int MAX_ROWS>
struct SegmentIds {
  static constexpr int PER_LANE = ceil_div(MAX_ROWS, 32);

  Segment own[PER_LANE];
  Segment lowest, highest;

  template <typename Id>
  DEVICE SegmentIds(Span rows, Id id) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) own[i] = id(min(rows.begin + 32 * i + lane_index(), rows.end - 1));
    lowest = highest = own[0];
#pragma unroll
    for (Segment x : own) lowest = min(lowest, x), highest = max(highest, x);
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) {
      lowest = min(lowest, shuffle_xor(lowest, mask)), highest = max(highest, shuffle_xor(highest, mask));
    }
  }

  // The lowest id that is at least `bound`, which must not exceed `highest`.
  DEVICE Segment at_least(Segment bound) const {
    Segment found = highest;
#pragma unroll
    for (Segment x : own) found = x >= bound ? min(found, x) : found;
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) found = min(found, shuffle_xor(found, mask));
    return found;
  }
};

// Tests the pairs of PER_LANE queries for each lane, from `first` on.
template <int PER_LANE>
DEVICE void examine_rows(const Scores& scores, int first, Span queries, Span keys, Findings& found) {
  bool seen = false, hidden = false;
#pragma unroll
  for (int i = 0; i < PER_LANE * KEYS_PER_LANE; ++i) {
    const int query = min(first + i / KEYS_PER_LANE * QUERY_LANES + lane_index() / KEY_LANES, queries.end - 1);
    const int key = min(keys.begin + i % KEYS_PER_LANE * KEY_LANES + lane_index() % KEY_LANES, keys.end - 1);
    const bool kept = scores.keeps_pair(query, key);
    const bool skips_bias = !HAS_BIAS || (ROWS_MAY_HIDE && found.any_seen);
    const bool bias_keeps = skips_bias || to_float(scores.bias().at(query, key)) != minus_infinity();
    hidden |= !kept;
    seen |= kept & bias_keeps;
  }
  found = {any_in_warp(seen || found.any_seen), any_in_warp(hidden || found.any_hidden)};
}

// Tests a block's pairs one by one. Pairs outside the Mask's range are tested too, which at worst makes an empty block
// visited or a full one partial.
DEVICE void examine_pairs(const Scores& scores, Span queries, Span keys, Findings& found) {
  if constexpr (!ROWS_MAY_HIDE) examine_rows<1>(scores, queries.begin, queries, keys, found);
#pragma unroll 1
  for (int first = queries.begin; VARIES_BY_QUERY && first < queries.end; first += QUERIES_PER_LANE * QUERY_LANES) {
    if (found.is_settled(ROWS_MAY_HIDE)) return;
    examine_rows<QUERIES_PER_LANE>(scores, first, queries, keys, found);
  }
}

// Looks for an id that a query and a key share. Each side in turn jumps to its first id that is not below the other's,
// so sorted ids take one turn or none, and ids in any order at most one for each distinct id.
DEVICE Findings examine_segments(const Scores& scores, Span queries, Span keys) {
  const SegmentIds<BLOCK_Q> q_ids(queries, [&](int query) { return scores.q_segment(query); });
  const SegmentIds<BLOCK_KV> kv_ids(keys, [&](int key) { return scores.kv_segment(key); });
  const bool any_hidden = q_ids.lowest != kv_ids.highest || q_ids.highest != kv_ids.lowest;
  Segment q_id = q_ids.lowest, kv_id = kv_ids.lowest;
#pragma unroll 1
  while (q_id != kv_id && q_id <= kv_ids.highest && kv_id <= q_ids.highest) {
    if (q_id < kv_id) {
      q_id = q_ids.at_least(kv_id);
    } else {
      kv_id = kv_ids.at_least(q_id);
    }
  }
  return {q_id == kv_id, any_hidden};
}

// Whether all of a block's probabilities are zero because of a bias per key; see negligible_keys.cuh.
DEVICE bool has_no_weight(const Params& p, const Scores& scores, int batch, Span queries, Span keys) {
  const auto bias_of = [&](int key) { return to_float(scores.bias().at(0, key)); };
  // These are the keys that all the queries see. A sample of them finds one at the end that is not padded.
  const Span shared = {scores.mask.keys_seen_by({queries.end - 1, queries.end}).begin,
                       scores.mask.keys_seen_by({queries.begin, queries.begin + 1}).end};
  if (shared.empty()) return false;
  const bool has_anchor = is_ordinary(bias_of(shared.begin + i64(shared.end - 1 - shared.begin) * lane_index() / 31));
  const u64* verdicts = p.verdicts ? p.verdicts + i64(batch) * ceil_div(p.scores.mask.kv_len, CHECKED_KEYS) : nullptr;
  bool matters = false;
#pragma unroll
  for (int first = 0; first < BLOCK_KV; first += 32) {
    const int key = min(keys.begin + first + lane_index(), keys.end - 1);
    matters |= !is_negligible(bias_of(key));
    if (verdicts) matters |= verdicts[floor_div(key, CHECKED_KEYS)] != 0x0101010101010101;
  }
  return any_in_warp(has_anchor) && !any_in_warp(matters);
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

template <int LANES>
DEVICE Bounds bound_mask_mod(const Scores& scores, Span queries, Span keys) {
  return mask_mod_bounds<LANES>(scores, {scores.batch_index(), scores.batch_index()},
                                {scores.head_index(), scores.head_index()},
                                {scores.q_pos(queries.begin), scores.q_pos(queries.end - 1)},
                                {scores.kv_pos(keys.begin), scores.kv_pos(keys.end - 1)});
}

// Runs the cheap tests first, since each may find the block empty. Pairs are tested only if those leave it undecided.
DEVICE void examine(const Params& p, const Scores& scores, int batch, int head, Span queries, Span keys,
                    Findings& found) {
  Findings quick = {true, false};
  const auto include = [&](Findings more) {
    quick = {quick.any_seen && more.any_seen, quick.any_hidden || more.any_hidden};
  };
  bool is_undecided = HAS_MASK || HAS_BIAS;
  if (SKIPS_NEGLIGIBLE_KEYS && has_no_weight(p, scores, batch, queries, keys)) return;
  if constexpr (HAS_SEGMENTS) include(examine_segments(scores, queries, keys));
  if constexpr (PACKS_MASK) {
    const HeadMatrix<MaskGroup> matrix = head_matrix_of<MaskGroup>(p.packed_mask, batch, head);
    if (quick.any_seen) include(examine_bits(matrix, ROWS_ARE_KEYS ? keys : queries, ROWS_ARE_KEYS ? queries : keys));
  }
  if constexpr (HAS_MASK_MOD) {
    const Bounds kept = bound_mask_mod<32>(scores, queries, keys);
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

// The part of a block that lies within the Mask's range, and the heads that share its kind.
struct Block {
  int batch;
  Span heads;
  SeqInfo seq;
  Span queries, keys;

  static DEVICE Block at(const Params& p, u32 index) {
    const int first_key = index % p.kv_blocks * BLOCK_KV, first_query = index / p.kv_blocks % p.q_blocks * BLOCK_Q;
    const u32 list = index / p.kv_blocks / p.q_blocks;
    const int batch = list / p.lists, first_head = list % p.lists * p.heads_per_list;
    const Mask mask = Mask::of(p.scores.mask, batch);
    const Span queries = {first_query, min(first_query + BLOCK_Q, mask.q_len())}, range = mask.keys_seen_by(queries);
    const Span keys = {max(first_key, range.begin), min(first_key + BLOCK_KV, range.end)};
    return {batch, {first_head, keys.empty() ? first_head : first_head + p.heads_per_list}, mask.seq, queries, keys};
  }

  DEVICE BlockTable table(const Params& p, int head) const {
    return {head_matrix_of<u8>(p.scores.block_table, batch, head)};
  }
};

// Applies all masks but the block table. All lanes of a warp take part.
DEVICE Findings examine_block(const Params& p, const Block& block) {
  Findings found = {};
  for (int head = block.heads.begin; head < block.heads.end && !found.is_settled(MAY_HIDE || PACKS_MASK); ++head) {
    examine(p, Scores(p.scores, block.seq, block.batch, head), block.batch, head, block.queries, block.keys, found);
  }
  return found;
}

// Applies the block table, in one lane.
DEVICE Findings look_up(const Params& p, const Block& block) {
  Findings found = {};
  for (int head = block.heads.begin; head < block.heads.end && !found.is_settled(true); ++head) {
    block.table(p, head).for_each_entry(block.queries, block.keys, [&](bool keeps) {
      found = {found.any_seen || keeps, found.any_hidden || !keeps};
      return !found.is_settled(true);
    });
  }
  return found;
}

constexpr int WARPS = THREADS / 32;
// The lanes that share a block in the first test, which a warp applies to several blocks at once.
constexpr int BLOCK_LANES = HAS_BLOCK_MASK ? 1 : HAS_MASK_MOD ? 4 : 32;
constexpr bool HAS_OTHER_THAN_MASK_MOD = HAS_MASK || HAS_SEGMENTS || PACKS_MASK || HAS_BIAS;
// A warp that has only a bias to examine needs few registers, and does little but wait for its loads.
constexpr int RESIDENT_WARPS = HAS_BIAS && !BIAS_IS_PER_KEY && !MAY_HIDE && !HAS_BLOCK_MASK && !LISTS_BLOCKS ? 32 : 16;

// Classifies the warp's blocks from `first` on, but none from `end` on.
DEVICE void classify(const Params& p, u32 first, u32 end) {
  if (first == 0 && lane_index() == 0) *p.scores.repair_flag = 0;
  const u32 own = first + lane_index() / BLOCK_LANES;
  const bool has_block = own < min(first + p.blocks_per_warp, end);
  const Block block = Block::at(p, has_block ? own : first);

  Findings found = {};
  u32 quadrants = 0;
  bool is_decided = false;
  if constexpr (HAS_BLOCK_MASK) {
    if (has_block) found = look_up(p, block);
    if (TABLE_HAS_QUADRANTS && 128 % BLOCK_Q == 0 && 128 % BLOCK_KV == 0 && p.heads_per_list == 1 && found.any_seen) {
      quadrants = block.table(p, block.heads.begin).quadrants(block.queries.begin, block.keys.begin);
    }
    is_decided = !found.any_seen || !(HAS_MASK_MOD || HAS_OTHER_THAN_MASK_MOD);
  } else if constexpr (HAS_MASK_MOD) {
    if (p.blocks_per_warp > 1) {  // Then each list belongs to one head.
      const Scores scores(p.scores, block.seq, block.batch, block.heads.begin);
      const Bounds kept = bound_mask_mod<BLOCK_LANES>(scores, block.queries, block.keys);
      found.any_seen = kept.high != 0 && !block.heads.empty();
      is_decided = !found.any_seen || (kept.is_single() && !HAS_OTHER_THAN_MASK_MOD);
    }
  }
  if constexpr (BLOCK_LANES == 32) {
    found = examine_block(p, block);
  } else {
    u32 left = warp_votes(has_block && !is_decided);
#pragma unroll 1
    for (u32 index = first; left; ++index, left >>= BLOCK_LANES % 32) {
      if (!(left & 1)) continue;
      const Findings more = examine_block(p, Block::at(p, index));
      if (index == own) found = {more.any_seen, found.any_hidden || more.any_hidden};
    }
  }
  if (has_block && lane_index() % BLOCK_LANES == 0)
    p.kinds[own] = {found.any_seen ? BlockKind::VISITED | found.any_hidden * BlockKind::PARTIAL | quadrants : 0};
}

KERNEL(THREADS, RESIDENT_WARPS / WARPS) jaxattn_attention_prepass_classify_blocks(PARAMS(Params) p) {
  if (is_cancelled(p.cancelled)) return;
  const int warp = warp_uniform(thread_index() / 32);
  if constexpr (!LISTS_BLOCKS) {
    const u32 first = (block_index() * WARPS + warp) * p.blocks_per_warp;
    if (first < p.block_count) classify(p, first, p.block_count);
  } else {
    const u32 begin = block_index() * p.q_blocks * p.kv_blocks, end = begin + p.q_blocks * p.kv_blocks;
#pragma unroll 1
    for (u32 first = begin + warp * p.blocks_per_warp; first < end; first += WARPS * p.blocks_per_warp)
      classify(p, first, end);
#pragma unroll
    for (const ListParams& pass : p.passes) {
      if (pass.tiles) sync_block();
#pragma unroll 1
      for (u32 tile = warp; tile < pass.tiles; tile += WARPS) list_blocks(pass, block_index() * pass.tiles + tile);
    }
  }
}
