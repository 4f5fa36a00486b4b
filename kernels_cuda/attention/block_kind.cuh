// The entries of the lists that the pre-pass for a pattern makes; see block_list.cuh.
#pragma once

#include "common/math.cuh"

// What the pre-pass knows of a block of queries by keys. Zero stands for an empty one.
struct BlockKind {
  static constexpr u32 VISITED = 1, PARTIAL = 2, LAST = 4, TURN_SHIFT = 3;
  u32 bits;

  // Whether the pattern hides any of its scores.
  DEVICE bool is_partial() const { return bits & PARTIAL; }
  // Of the blocks that these queries visit: how many come before this one, and whether none follows.
  DEVICE int turn() const { return bits >> TURN_SHIFT; }
  DEVICE bool is_last() const { return bits & LAST; }
};

struct alignas(8) BlockEntry {
  int block;
  BlockKind kind;

  DEVICE BlockEntry uniform() const { return {warp_uniform(block), {u32(warp_uniform(kind.bits))}}; }
};
