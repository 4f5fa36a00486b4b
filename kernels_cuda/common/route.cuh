// The blocks that a tile visits: a mask's second layer.
//
// Where only ranges decide, they are a run of consecutive blocks. A dense mask, a bias, segments or a mask_mod make a
// pattern; classify_blocks.cu and list_blocks.cu then run first and list, for each tile, the blocks that are not empty.
//
// Constants: HAS_PATTERN.
#pragma once

#include "common/mask.cuh"
#include "common/visit.cuh"

constexpr bool TILES_DIFFER = HAS_LEFT_EDGE || HAS_RIGHT_EDGE || HAS_LENGTHS || HAS_PATTERN;

// A list is a Visit whose `block` is their count, then the visits in ascending order. An empty list is followed by a
// visit to block 0, for a kernel that cannot skip a tile.
struct RouteParams {
  const Visit* lists;
  u32 item_stride, head_stride, tile_stride;  // In visits; 0 where batch items or heads share their lists.
  int heads_per_list;
};

// For a kernel that has its own order, and only asks about each block.
struct CellParams {
  const Cell* cells;
  u32 item_stride, head_stride, row_stride;
};

DEVICE Cell cell_at(const CellParams& p, int batch, int head, int q_block, int kv_block) {
  if constexpr (!HAS_PATTERN) return {Cell::VISITED};
  return load_constant(p.cells + (batch * p.item_stride + head * p.head_stride + q_block * p.row_stride + kv_block));
}

// Plain data, so that a producer can pass it on.
struct Route {
  Span stops;
  u32 list;  // Where stop 0 is among the lists.

  // `range` is the run of blocks that the Mask allows. A list lies within it.
  static DEVICE Route of(const RouteParams& p, int batch, int head, int tile, Span range) {
    if constexpr (!HAS_PATTERN) return {range, 0};
    const u32 list = batch * p.item_stride + floor_div(head, p.heads_per_list) * p.head_stride + tile * p.tile_stride;
    return {{0, load_constant(&p.lists[list].block)}, list + 1};
  }

  DEVICE Route uniform() const {
    return {{warp_uniform(stops.begin), warp_uniform(stops.end)}, HAS_PATTERN ? u32(warp_uniform(list)) : 0};
  }

  DEVICE Visit at(const RouteParams& p, int stop) const {
    if constexpr (!HAS_PATTERN) return {stop, {Cell::VISITED}};
    return load_constant(p.lists + list + stop);
  }
};
