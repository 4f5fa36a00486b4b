// Block kinds and the entries of block lists, as the pre-pass writes them; see block_list.cuh.
#pragma once

#include "common/math.cuh"

// Whether a block of queries by keys is empty (no bit is set), full (VISITED) or partial (VISITED and PARTIAL).
struct BlockKind {
  static constexpr u32 VISITED = 1, PARTIAL = 2, LAST = 4, HAS_QUADRANTS = 8, QUADRANT_SHIFT = 4, TURN_SHIFT = 8;
  u32 bits;

  // Whether a mask may hide some of the block's scores, so that each one must be tested.
  DEVICE bool is_partial() const { return bits & PARTIAL; }
  // A block that lies within one square of 128 by 128 scores may carry the block table's entries for that square's four
  // quadrants. That spares the kernel a load in each step.
  static DEVICE u32 quadrant_bit(int query, int key) {
    return 1 << (QUADRANT_SHIFT + (query >> 5 & 2) + (key >> 6 & 1));
  }
  DEVICE bool has_quadrants() const { return bits & HAS_QUADRANTS; }
  DEVICE bool hides_quadrant(int query, int key) const { return has_quadrants() && !(bits & quadrant_bit(query, key)); }
  // The block's place among the non-empty blocks of its queries: how many come before it, and whether it is the last.
  // Hopper's fused backward kernel adds to dQ in this order. They are set only if the planner asks for `turns`.
  DEVICE int turn() const { return bits >> TURN_SHIFT; }
  DEVICE bool is_last() const { return bits & LAST; }
};

// One entry of a block list: a block's index along the streamed axis, and its kind.
struct alignas(8) BlockEntry {
  int block;
  BlockKind kind;

  // A list's header holds its last entry in place of a kind, with the block in place of the turn.
  DEVICE BlockKind packed() const {
    return {u32(block) << BlockKind::TURN_SHIFT | (kind.bits & ((1 << BlockKind::TURN_SHIFT) - 1))};
  }
  static DEVICE BlockEntry unpacked(BlockKind packed) { return {packed.turn(), packed}; }

  DEVICE BlockEntry uniform() const { return {warp_uniform(block), {u32(warp_uniform(kind.bits))}}; }
};

// Whether an earlier kernel has found that a pre-pass is not needed after all. The flag may be null.
DEVICE bool is_cancelled(const u32* flag) { return flag && *flag; }
