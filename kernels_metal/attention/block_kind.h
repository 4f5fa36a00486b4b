// What the pre-pass, attention/classify_blocks.metal, knows of each cell of 32 queries by 32 keys.
#pragma once

#include "common/base.h"

constant constexpr int CELL = 32;
// In a partial cell, the pattern must be asked about each score.
constant constexpr u8 EMPTY = 0, FULL = 1, PARTIAL = 2;

struct BlockKindParams {
  device u8* classes;  // [items, heads, q_cells, kv_cells]; null if the call has no pattern.
  int items, heads;    // 1 where all share a pattern.
  int q_cells, kv_cells;
};

DEVICE i64 cell_index(BlockKindParams kinds, int batch, int head, int query, int key) {
  const i64 plane = i64(metal::min(batch, kinds.items - 1)) * kinds.heads + metal::min(head, kinds.heads - 1);
  return (plane * kinds.q_cells + query / CELL) * kinds.kv_cells + key / CELL;
}

DEVICE u8 class_of(BlockKindParams kinds, int batch, int head, int query, int key) {
  if (kinds.classes == nullptr) return FULL;
  return kinds.classes[cell_index(kinds, batch, head, query, key)];
}
