// The blocks that a tile visits: a mask's second layer.
//
// Where only ranges decide, they are a run of consecutive blocks. A dense mask, a bias, segments or a mask_mod make a
// pattern; attention/prepass/classify_blocks.cu and attention/prepass/list_blocks.cu then run first and list, for each
// tile, the blocks that are not empty.
//
// Constants: HAS_BLOCK_MASK.
#pragma once

#include "attention/block_kind.cuh"
#include "attention/mask.cuh"

constexpr bool TILES_DIFFER = HAS_LEFT_EDGE || HAS_RIGHT_EDGE || HAS_LENGTHS || HAS_BLOCK_MASK;

// A list is a BlockEntry whose `block` is their count, then the visits in ascending order. An empty list is followed by
// a visit to block 0, for a kernel that cannot skip a tile.
struct BlockListParams {
  const BlockEntry* lists;
  u32 batch_stride, head_stride, tile_stride;  // In visits; 0 where batch items or heads share their lists.
  int heads_per_list;
};

// For a kernel that has its own order, and only asks about each block.
struct BlockKindParams {
  const BlockKind* kinds;
  u32 batch_stride, head_stride, row_stride;
};

DEVICE BlockKind block_kind_at(const BlockKindParams& p, int batch, int head, int q_block, int kv_block) {
  if constexpr (!HAS_BLOCK_MASK) return {BlockKind::VISITED};
  return load_constant(p.kinds + (batch * p.batch_stride + head * p.head_stride + q_block * p.row_stride + kv_block));
}

// Plain data, so that a producer can pass it on.
struct BlockList {
  Span indices;
  u32 list;  // Where stop 0 is among the lists.

  // `range` is the run of blocks that the Mask allows. A list lies within it.
  static DEVICE BlockList of(const BlockListParams& p, int batch, int head, int tile, Span range) {
    if constexpr (!HAS_BLOCK_MASK) return {range, 0};
    const u32 list = batch * p.batch_stride + floor_div(head, p.heads_per_list) * p.head_stride + tile * p.tile_stride;
    return {{0, load_constant(&p.lists[list].block)}, list + 1};
  }

  DEVICE BlockList uniform() const {
    return {{warp_uniform(indices.begin), warp_uniform(indices.end)}, HAS_BLOCK_MASK ? u32(warp_uniform(list)) : 0};
  }

  DEVICE BlockEntry at(const BlockListParams& p, int stop) const {
    if constexpr (!HAS_BLOCK_MASK) return {stop, {BlockKind::VISITED}};
    return load_constant(p.lists + list + stop);
  }
};
