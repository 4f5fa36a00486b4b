// What the pre-pass, classify_cells.metal, knows of each cell of 32 queries by 32 keys.
#pragma once

#include "base.h"

constant constexpr int CELL = 32;
// In a partial cell, the pattern must be asked about each score.
constant constexpr u8 EMPTY = 0, FULL = 1, PARTIAL = 2;

struct CellParams {
  device u8* classes;  // [items, heads, q_cells, kv_cells]; null if the call has no pattern.
  int items, heads;    // 1 where all share a pattern.
  int q_cells, kv_cells;
};

DEVICE i64 cell_index(CellParams cells, int batch, int head, int query, int key) {
  const i64 plane = i64(metal::min(batch, cells.items - 1)) * cells.heads + metal::min(head, cells.heads - 1);
  return (plane * cells.q_cells + query / CELL) * cells.kv_cells + key / CELL;
}

DEVICE u8 class_of(CellParams cells, int batch, int head, int query, int key) {
  if (cells.classes == nullptr) return FULL;
  return cells.classes[cell_index(cells, batch, head, query, key)];
}
