// The kind of each block of 32 queries by 32 keys: empty, full or partial. The pre-pass,
// attention/classify_blocks.metal, writes the kinds, and the flash kernels read them.
#pragma once

#include "common/base.h"

constant constexpr int KIND_BLOCK = 32;  // The queries, and the keys, in a block that has one kind.
// An empty block is skipped. Only in a partial block must the masks be evaluated for each score.
constant constexpr u8 EMPTY = 0, FULL = 1, PARTIAL = 2;

struct BlockKindParams {
  device u8* data;   // [batch, heads, q_blocks, kv_blocks], or null if the call has no pre-pass.
  int batch, heads;  // Each is 1 if the masks do not vary along that axis.
  int q_blocks, kv_blocks;
};

DEVICE i64 kind_index(BlockKindParams kinds, int batch, int head, int query, int key) {
  const i64 matrix = i64(metal::min(batch, kinds.batch - 1)) * kinds.heads + metal::min(head, kinds.heads - 1);
  return (matrix * kinds.q_blocks + query / KIND_BLOCK) * kinds.kv_blocks + key / KIND_BLOCK;
}

DEVICE u8 block_kind(BlockKindParams kinds, int batch, int head, int query, int key) {
  if (kinds.data == nullptr) return FULL;
  return kinds.data[kind_index(kinds, batch, head, query, key)];
}
