// Lists a tile's non-empty blocks, as attention/block_list.cuh reads them.
#pragma once

#include "attention/block_kind.cuh"

struct ListParams {
  BlockKind* kinds;
  BlockEntry* lists;  // [matrices, tiles, 1 + blocks]; may be null.
  u32 list_count, tiles, blocks;
  u32 tile_stride, block_stride;  // These are strides within a matrix of block kinds.
  int turns;                      // If 1 or -1, each kind also gets its turn, counting up or down the blocks.
};

// A tile is a row or a column of a matrix of block kinds. Each lane of the warp takes a run of its blocks, and a prefix
// sum over the lanes says where their entries go.
DEVICE void list_blocks(const ListParams& p, u32 index) {
  BlockKind* kinds = p.kinds + index / p.tiles * (p.tiles * p.blocks) + index % p.tiles * p.tile_stride;
  const int run = ceil_div(p.blocks, 32), begin = lane_index() * run, end = min(begin + run, int(p.blocks));

  int count = 0, before = 0;
#pragma unroll 4
  for (int block = begin; block < end; ++block) count += kinds[block * p.block_stride].bits & BlockKind::VISITED;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int others = shuffle_xor(count, distance);
    if (lane_index() & distance) before += others;
    count += others;
  }

  BlockEntry* list = p.lists ? p.lists + index * (1 + p.blocks) : nullptr;
  if (list && lane_index() == 0 && count == 0) {
    list[1] = {0, {BlockKind::PARTIAL}};
    list[0] = {0, list[1].packed()};
  }
  for (int block = begin; block < end; ++block) {
    BlockKind& kind = kinds[block * p.block_stride];
    if (!kind.bits) continue;
    if (p.turns) {
      const int turn = p.turns > 0 ? before : count - 1 - before;
      kind.bits |= turn << BlockKind::TURN_SHIFT | (turn == count - 1) * BlockKind::LAST;
    }
    if (list) list[1 + before] = {block, kind};
    if (++before == count && list) list[0] = {count, BlockEntry{block, kind}.packed()};
  }
}
