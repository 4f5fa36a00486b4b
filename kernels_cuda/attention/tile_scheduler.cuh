// The order in which tiles are worked on.
//
// Heads are taken a section at a time, so that what a section's tiles all stream stays in L2. Within a section, every
// head's tile of rank 0 comes first, then those of rank 1, and so on; a kernel gives its longest tiles the lowest
// ranks.
#pragma once

#include "ptx/base.cuh"

struct TileSchedule {
  u32 tiles_per_head;
  u32 heads;      // Of one batch item.
  u32 all_heads;  // Of the whole batch.
  u32 heads_per_l2_group;
  u32 across_batch;  // 0, or the batch size if one head of all items comes before the next: they may share a bias.
};

struct TileCoord {
  int rank, head, batch;
};

DEVICE u32 tile_count(const TileSchedule& s) { return s.tiles_per_head * s.all_heads; }

DEVICE TileCoord tile_coord_of(const TileSchedule& s, u32 index) {
  const u32 first_head = index / (s.tiles_per_head * s.heads_per_l2_group) * s.heads_per_l2_group;
  const u32 width = min(s.heads_per_l2_group, s.all_heads - first_head);
  const u32 within = index - first_head * s.tiles_per_head;
  const u32 head = first_head + within % width;
  const u32 inner = s.across_batch ? s.across_batch : s.heads;
  const int rank = within / width, fast = head % inner, slow = head / inner;
  return s.across_batch ? TileCoord{rank, slow, fast} : TileCoord{rank, fast, slow};
}
