// The parameters of mla.cu, and what its two loaders share: the walk over a CTA's splits, and the loading of Q.
#pragma once

#include "attention/sm90_large_head/roles.cuh"
#include "decode/epilogue.cuh"
#include "decode/kv_cache.cuh"

struct Params {
  TensorMap query_map, query_pe_map;
  RaggedMap key_map, key_pe_map;
  TensorMap out_map, partial_map;
  BatchedArray query, query_pe;  // These only tell which slice of its tensor map a sequence uses.
  KvCache cache;
  SplitKvScheduler scheduler;
  Results results;
  ScoreParams scores;
  int row_tiles;
  int tokens;  // The number of tokens in one sequence's cache, or in the page pool.
};

constexpr int LATENT_PANELS = 2 * PV_PANELS;
static_assert(VALUE_DIM == LATENT_PANELS * PANEL_COLUMNS && KEY_PANELS == LATENT_PANELS + 1);

struct alignas(16) Work {
  int batch;
  int slot;  // Where the partial result goes. It is negative if the split is its sequence's only one.
  int q_offset, q_len, end_key;

  DEVICE Work uniform() const {
    return {warp_uniform(batch), warp_uniform(slot), warp_uniform(q_offset), warp_uniform(q_len),
            warp_uniform(end_key)};
  }
  DEVICE bool is_final() const { return slot < 0; }
  DEVICE i64 flat_row(const Results& r, int row) const { return i64(is_final() ? batch : slot) * r.rows + row; }
};

// The metadata of a block of keys.
struct KeyBlock {
  int first_key;
  Vector<u32, 2> absent;  // A bit for each key that was not loaded. Only GatherLoader writes these.
};

DEVICE int cta_group_index(const Params& p) { return floor_div(block_index(), p.row_tiles); }
DEVICE int first_row(const Params& p) { return block_index() % u32(p.row_tiles) * BLOCK; }
// Returns which slice of the array a sequence uses.
DEVICE int slice_index(const BatchedArray& array, int batch) {
  return array.indices ? load_constant(array.indices + batch) : array.stride ? batch : 0;
}

// Starts to load rows of the latent and of the rotary columns into a slot, `offset_bytes` into each panel.
template <typename Map>
DEVICE void load_panels(const Slot& slot, u32 offset_bytes, const Map& latent, Coordinates at, const Map& rotary,
                        int rotary_batch) {
#pragma unroll
  for (int i = 0; i < LATENT_PANELS; ++i) {
    tma_load(slot.panel(i) + offset_bytes, latent, {i * PANEL_COLUMNS, at.row, 0, at.batch}, slot.panel_full(i));
  }
  tma_load(slot.panel(LATENT_PANELS) + offset_bytes, rotary, {0, at.row, 0, rotary_batch},
           slot.panel_full(LATENT_PANELS));
}

// One PV warp's position among the CTA's splits.
struct SplitStream {
  static constexpr bool GATHERS = false;  // A loader that does not use TMA fences its own writes.
  using TileMetadata = Work;

  const Params& p;
  const int warp;
  SplitIterator splits;
  int batch = 0;
  Span keys = {0, 0};  // The keys of this split that are still to be loaded.
  int entry = 0;       // The page table entry of the next block to be located.
  bool ended;

  DEVICE SplitStream(const Params& p, int warp, bool is_idle)
      : p(p), warp(warp), splits(p.scheduler, cta_group_index(p)), ended(is_idle) {
    if (warp == PV_WARPS - 1 && first_row(p) == 0 && lane_index() == 0)
      write_combine_task(p.results, cta_group_index(p), splits.has_next() ? SplitIterator(splits).next() : Split{});
    sync_warp();
  }

  DEVICE Split next_split() {
    ended = !warp_uniform(splits.has_next());
    const Split split = ended ? Split{} : splits.next();
    batch = warp_uniform(split.batch);
    keys = {warp_uniform(split.keys.begin), warp_uniform(split.keys.end)};
    return split;
  }

  // One warp calls this, to put the split's QUERIES or the END in a slot. It counts as one arrival.
  DEVICE void load_queries(const Slot& slot, const Split& split) const {
    const int latent = warp_uniform(slice_index(p.query, batch)), rotary = warp_uniform(slice_index(p.query_pe, batch));
    slot.wait_empty();
    if (elect_one()) {
      const Work work = {batch, split.count == 1 ? -1 : split.slot, split.q_offset, split.q_len, keys.end};
      slot.set_metadata(ended ? SlotKind::END : SlotKind::QUERIES, work);
      ended ? slot.keys_full(0).arrive() : slot.expect_keys();
      if (!ended) load_panels(slot, 0, p.query_map, {0, first_row(p), 0, latent}, p.query_pe_map, rotary);
    }
    sync_warp();
  }

  DEVICE void load_page_entry(int key) {
    if (!IS_PAGED || keys.empty()) return;
    entry =
        load_constant(batch_slice_of<int>(p.cache.page_table, batch) + table_index(p.cache, min(key, keys.end - 1)));
  }
};
