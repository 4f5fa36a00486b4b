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

// The same, but the tile of `lead_rank` of every head comes before all others. That is for a head's first tokens: if a
// mask makes them global, their tile is many times as long as the rest, and would end long after them. Short heads keep
// their tiles together, for the sake of L2.
DEVICE TileCoord tile_coord_with_lead(TileSchedule s, u32 index, int lead_rank) {
  constexpr u32 LEAST_TILES = 16;
  const bool has_lead = s.tiles_per_head >= LEAST_TILES, leads = has_lead && index < s.all_heads;
  s.tiles_per_head = leads ? 1 : s.tiles_per_head - has_lead;
  TileCoord coord = tile_coord_of(s, has_lead && !leads ? index - s.all_heads : index);
  coord.rank = leads ? lead_rank : coord.rank + (has_lead && coord.rank >= lead_rank);
  return coord;
}
