// The mask among a sequence's new tokens, for a tree of speculative drafts.
#pragma once

#include "decode/ragged/queues.cuh"

struct TreeMask {
  const u8* keeps;  // [tokens of the whole batch, width]
  int width;
};

// Returns which of the KEYS keys from `first_key` on the mask hides from a token of the tile. The bits follow a row of
// a tensor-core accumulator: bit 2 j + e stands for key first_key + 8 j + 2 (lane % 4) + e.
template <int KEYS>
DEVICE u32 hidden_by_tree(const TreeMask& tree, const RaggedTile& tile, int token, int first_key) {
  const int first = first_key - tile.tree_start, last = tree.width - 1;
  const u8* row = tree.keeps + i64(tile.first_row + min(token, tile.tokens - 1)) * tree.width;
  u32 hidden = 0;
#pragma unroll 1
  for (int j = floor_div(max(-first, 0), 8); j < KEYS / 8 && first + 8 * j <= last; ++j) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int column = first + 8 * j + lane_index() % 4 * 2 + e;
      hidden |= u32((column >= 0) & !load_constant(row + min(max(column, 0), last))) << (2 * j + e);
    }
  }
  return hidden;
}
