// The loader of mla.cu for 16-bit tokens that lie in runs. They come by TMA in boxes of BOX_ROWS, none of which crosses
// a page. A cache's tensor map is like a LoadMap of attention/sm90/load_map.cuh, with a box in place of a sequence, so
// tokens past a split's end arrive as zeros.
//
// Constants: BOX_ROWS.
#pragma once

#include "decode/sm90/mla_stream.cuh"
#include "ptx/prefetch.cuh"

constexpr int BOXES = BLOCK / BOX_ROWS;
static_assert(BOXES <= PV_WARPS, "smaller boxes are for mla_gather_loader.cuh");

struct Box {
  int used;            // How many of the box's tokens belong to the split and lie in the pool.
  int latent, rotary;  // The box's first token in each cache.
};

// PV warp w loads box w of each block. Warp 0 also loads Q and writes the slots' metadata.
struct BoxLoader : SplitStream {
  static constexpr int ARRIVALS = 1;

  Box box = {};  // The warp's box of the next block, once that is located.
  bool is_located = false;

  DEVICE BoxLoader(const Params& p, int warp) : SplitStream(p, warp, warp >= BOXES) {}

  DEVICE int own_key() const { return keys.begin + warp * BOX_ROWS; }

  DEVICE void open_tile(const Slot& slot) {
    const Split split = next_split();
    load_page_entry(own_key());
    if (warp == 0) load_queries(slot, split);
  }

  // Calls visit(box) in one thread of the warp.
  template <typename Visitor>
  DEVICE void with_box(Visitor visit) const {
    const Box uniform = {warp_uniform(box.used), warp_uniform(box.latent), warp_uniform(box.rotary)};
    if (elect_one()) visit(uniform);
    sync_warp();
  }

  DEVICE void locate_block() {
    const int key = own_key(), token = IS_PAGED ? int(paged_token(p.cache, key, entry)) : key;
    auto within = [&](const BatchedArray& cache) { return slice_index(cache, batch) * p.tokens + token; };
    const int used = IS_PAGED && !is_in_pool(p.cache, entry) ? 0 : min(max(keys.end - key, 0), BOX_ROWS);
    box = {used, within(p.cache.key), within(p.cache.key_pe)};
    load_page_entry(key + BLOCK);
    is_located = true;
  }

  DEVICE void load_block(const Slot& slot) {
    if (!is_located) locate_block();
    slot.wait_empty();
    with_box([&](Box b) {
      if (warp == 0) {
        slot.set_metadata(SlotKind::KEYS, keys.begin);
        slot.expect_keys();
      }
      const u32 offset_bytes = warp * BOX_ROWS * ROW_BYTES;
      const Coordinates at = {0, RAGGED_ROWS - b.used, 0, b.latent + b.used};
      load_panels(slot, offset_bytes, p.key_map, at, p.key_pe_map, b.rotary + b.used);
    });
    keys.begin += BLOCK;
    is_located = false;
  }

  DEVICE void refill(const Slot& slot) {
    if (!ended) keys.empty() ? open_tile(slot) : load_block(slot);
  }

  // Locates the next block early: the warp is idle while PV runs, and the next load is due the moment that it ends.
  DEVICE void after_keys(const Slot&) {
    if (keys.empty() || is_located) return;
    locate_block();
    // One CTA of a group prefetches into L2 for the others. That saves 1% on ragged lengths (H100, 128 heads), but
    // costs time where every CTA does it, or for small boxes.
    if (BOX_ROWS < 16 || p.row_tiles == 1 || first_row(p) != 0) return;
    with_box([&](Box b) {
      auto prefetch = [&](const BatchedArray& cache, i64 token, int width) {
        bulk_prefetch_l2(static_cast<const Element*>(cache.data) + token * width, b.used * width * sizeof(Element));
      };
      if (b.used) prefetch(p.cache.key, b.latent, VALUE_DIM);
      if (b.used) prefetch(p.cache.key_pe, b.rotary, HEAD_DIM - VALUE_DIM);
    });
  }

  DEVICE void wait_values(const Slot&) const {}
};
