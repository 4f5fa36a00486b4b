// The order in which tiles are worked on.
//
// Heads are taken a section at a time, so that what a section's tiles all stream stays in L2. Within a section, every
// head's tile of rank 0 comes first, then those of rank 1, and so on; a kernel gives its longest tiles the lowest
// ranks.
#pragma once

#include "ptx/base.cuh"

struct Schedule {
  u32 tiles_per_head;
  u32 heads;      // Of one batch item.
  u32 all_heads;  // Of the whole batch.
  u32 heads_per_section;
};

struct Place {
  int rank, head, batch;
};

DEVICE u32 tile_count(const Schedule& s) { return s.tiles_per_head * s.all_heads; }

DEVICE Place place_of(const Schedule& s, u32 index) {
  const u32 first_head = index / (s.tiles_per_head * s.heads_per_section) * s.heads_per_section;
  const u32 width = min(s.heads_per_section, s.all_heads - first_head);
  const u32 within = index - first_head * s.tiles_per_head;
  const u32 head = first_head + within % width;
  return {int(within / width), int(head % s.heads), int(head / s.heads)};
}
