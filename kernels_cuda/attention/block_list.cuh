// The block list, which names the blocks that a tile visits. It is the second of the three layers of masking; see
// mask.cuh.
//
// With only causality, a sliding window or lengths, the list is a range of consecutive blocks and needs no memory. A
// dense mask, a block_mask, a bias, segment ids or a mask_mod need a pre-pass. Then prepass/classify_blocks.cu and
// prepass/list_blocks.cu run first, and list each tile's non-empty blocks, much as FlexAttention's BlockMask does.
//
// Constants: HAS_PREPASS, and those of mask.cuh.
#pragma once

#include "attention/block_kind.cuh"
#include "attention/mask.cuh"

// Whether some tiles may visit more blocks than others.
constexpr bool TILE_WORK_VARIES = HAS_LEFT_BOUND || HAS_RIGHT_BOUND || HAS_LENGTHS || HAS_PREPASS;

// A list starts with a header whose `block` is the number of entries, and those follow in ascending order. An empty
// list is followed by an entry for block 0, for a kernel that cannot skip a tile.
struct BlockListParams {
  const BlockEntry* lists;
  u32 batch_stride, head_stride, tile_stride;  // In entries; 0 where sequences or heads share their lists.
  int heads_per_list;
};

// The matrix of block kinds, for a kernel that has its own order of blocks and only looks up each one's kind.
struct BlockKindParams {
  const BlockKind* kinds;
  u32 batch_stride, head_stride, row_stride;
};

DEVICE BlockKind block_kind_at(const BlockKindParams& p, int batch, int head, int q_block, int kv_block) {
  if constexpr (!HAS_PREPASS) return {BlockKind::VISITED};
  return load_constant(p.kinds + (batch * p.batch_stride + head * p.head_stride + q_block * p.row_stride + kv_block));
}

// One tile's block list. It is plain data, so that a producer can pass it to its consumers.
struct BlockList {
  Span indices;  // The indices that `at` takes. Without a pre-pass they are the blocks themselves.
  u32 list;      // The offset of the list's first entry in BlockListParams::lists.

  // `range` is the range of blocks that the Mask allows. A list from the pre-pass lies within it.
  static DEVICE BlockList of(const BlockListParams& p, int batch, int head, int tile, Span range) {
    if constexpr (!HAS_PREPASS) return {range, 0};
    const u32 list = batch * p.batch_stride + floor_div(head, p.heads_per_list) * p.head_stride + tile * p.tile_stride;
    return {{0, load_constant(&p.lists[list].block)}, list + 1};
  }

  DEVICE BlockList uniform() const {
    return {{warp_uniform(indices.begin), warp_uniform(indices.end)}, HAS_PREPASS ? u32(warp_uniform(list)) : 0};
  }

  // The last entry, without its turn. It comes from the header, so its load need not wait for the list's length.
  DEVICE BlockEntry last(const BlockListParams& p) const {
    return HAS_PREPASS ? BlockEntry::unpacked(at(p, -1).kind) : BlockEntry{};
  }

  DEVICE BlockEntry at(const BlockListParams& p, int index) const {
    if constexpr (!HAS_PREPASS) return {index, {BlockKind::VISITED}};
    return load_constant(p.lists + list + index);
  }
};
