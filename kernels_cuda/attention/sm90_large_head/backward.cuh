// What the two large-head backward kernels share: the scratch buffers that lie between them. Both are GEMMs of
// arch/sm90/gemm_pipeline.cuh.
//
// dK and dV of 64 keys would fill the register file, and recomputing S and dP for each gradient would take eight GEMMs
// instead of five. So backward_scores.cu stores P and dS, rounded, and backward_gradients.cu multiplies them by dO, Q
// and K. To bound that scratch, the two take turns over chunks of the heads and queries.
#pragma once

#include "arch/sm90/gemm_pipeline.cuh"
#include "attention/scores.cuh"
#include "attention/sm90/load_map.cuh"
#include "attention/tile_scheduler.cuh"

// A chunk is a range of heads, counted through the batch, by a range of query tiles, by the key blocks that those see.
struct Chunk {
  u32* counters;  // The counters start at zero. This launch's CTAs claim tiles from counters[counter].
  int counter;
  int first_head;
  int first_tile, tiles;    // A tile has TILE_ROWS queries.
  int first_block, blocks;  // A block has TILE_COLUMNS keys.
};

// The scratch is made of panels of a tile's queries by 64 keys, each laid out exactly as in shared memory.
constexpr int SCRATCH_PANEL_BYTES = TILE_ROWS * ROW_BYTES;
DEVICE u64 scratch_offset_bytes(const Chunk& c, int flat_head, int query, int key) {
  const u64 tile = u64(flat_head - c.first_head) * c.tiles + (floor_div(query, TILE_ROWS) - c.first_tile);
  const u64 panel = tile * c.blocks * panels_of(TILE_COLUMNS) + floor_div(key - c.first_block * TILE_COLUMNS, TILE_K);
  return panel * SCRATCH_PANEL_BYTES + u32(query) % TILE_ROWS * ROW_BYTES;
}

DEVICE SeqStart query_start(const Mask& mask, int batch) { return SeqStart::of(batch, mask.p.q_len, mask.q_len()); }
DEVICE SeqStart key_start(const Mask& mask, int batch) { return SeqStart::of(batch, mask.p.kv_len, mask.kv_len()); }
