// The tile scheduler, which maps a linear index to a tile, a head and a sequence.
//
// Heads are taken one L2 group at a time, so that the operands that the group's tiles stream stay in L2. Within a
// group, every head's tile of rank 0 comes first, then those of rank 1, and so on. A kernel gives its longest tiles the
// lowest ranks.
#pragma once

#include "ptx/base.cuh"

struct TileSchedule {
  u32 tiles_per_head;
  u32 heads;                  // The heads of one sequence.
  u32 first_head, all_heads;  // The launch's heads, counted through the batch.
  u32 heads_per_l2_group;
  u32 across_batch;  // 0, or the batch size to take each head of all sequences together, as they may share a bias.
};

struct TileCoord {
  int rank, head, batch;  // `rank` is the tile's place in the order of its head's tiles.
};

DEVICE u32 tile_count(const TileSchedule& s) { return s.tiles_per_head * s.all_heads; }

DEVICE TileCoord tile_coord_of(const TileSchedule& s, u32 index) {
  const u32 heads_before = index / (s.tiles_per_head * s.heads_per_l2_group) * s.heads_per_l2_group;
  const u32 group_heads = min(s.heads_per_l2_group, s.all_heads - heads_before);
  const u32 within = index - heads_before * s.tiles_per_head;
  const u32 head = s.first_head + heads_before + within % group_heads;
  const u32 inner = s.across_batch ? s.across_batch : s.heads;
  const int rank = within / group_heads, fast = head % inner, slow = head / inner;
  return s.across_batch ? TileCoord{rank, slow, fast} : TileCoord{rank, fast, slow};
}
