// The scratch buffer through which backward_dkv.cu passes dS to backward_dq_gemm.cu, for a chunk of the heads.
//
// It is made of blocks of 64 keys by 64 queries, each laid out as a panel in shared memory. A head's blocks are ordered
// by query, then by key. Under a causal mask the first queries see fewer blocks, and only those take up room.
#pragma once

#include "arch/sm90/tile.cuh"

constexpr int DS_BLOCK = PANEL_COLUMNS, DS_BLOCK_BYTES = DS_BLOCK * ROW_BYTES;

struct DsScratch {
  u8* data;
  int first_head;        // The chunk's first query head, counted through the batch.
  int head_blocks;       // The blocks of one head.
  int first_row_blocks;  // The first row of blocks has so many, and each row one more than the last,
  int row_blocks;        // up to this number.
};

DEVICE u8* ds_block(const DsScratch& s, int flat_head, int q_block, int kv_block) {
  const int growing = min(q_block, s.row_blocks - s.first_row_blocks);
  const int row = growing * s.first_row_blocks + growing * (growing - 1) / 2 + (q_block - growing) * s.row_blocks;
  return s.data + u64((flat_head - s.first_head) * s.head_blocks + row + kv_block) * DS_BLOCK_BYTES;
}
