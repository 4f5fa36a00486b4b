// The two PV warpgroups, which each accumulate half of the output's columns. See slots.cuh.
//
// The register file has no room for a producer warpgroup, so they also load. A kernel gives them a Loader, constructed
// from the parameters and the warp (0 to 7). Every PV thread calls its methods, and the loader picks which threads act:
//
//   ARRIVALS             how many arrivals complete each of a slot's `keys_full`
//   GATHERS              whether it copies by cp.async
//   TileMetadata         the metadata that comes with QUERIES. Its `uniform()` keeps what `write` needs
//   refill(slot)         waits until the slot is empty and starts the stream's next load into it, unless that has ended
//   after_keys(slot)     may wait for the slot's `qk_done`, and start to load V
//   wait_values(slot)    returns when the slot holds the block's V
//
// The kernel also gives them an epilogue:
//
//   write(tile metadata, warp, out, factors, staging)   stores a warp's 16 rows of its half of `out`, times `factors`
//
// Any deadlock leaves a PV warp waiting, so theirs are the waits that the watchdog bounds.
#pragma once

#include "attention/sm90_large_head/slots.cuh"

using PvStaging = Staging<PV_PANELS>;
using PvOutput = float[accumulators(PV_COLUMNS)];

DEVICE void rescale(PvOutput& out, const float (&factors)[2]) {
  if (any_in_warp(factors[0] != 1.f || factors[1] != 1.f)) {
#pragma unroll
    for (int i = 0; i < accumulators(PV_COLUMNS); ++i) out[i] *= factors[i / 2 % 2];
  }
}

template <typename Loader>
struct PvWarpgroup {
  const int warp;  // The warp owns 16 rows from 16 (warp % 4) on, in half warp / 4 of the columns.
  Loader loader;
  Slot slot;
  PvOutput out;

  template <typename Params>
  DEVICE PvWarpgroup(const Params& p, int warp) : warp(warp), loader(p, warp) {}

  DEVICE SlotKind next_kind() const {
    producer_wait(slot.p_full(), slot.parity);
    return slot.kind();
  }
  DEVICE void release() {
    slot.empty().arrive(lane_index() == 0);
    loader.refill(slot.refilled());
    slot = slot.next();
  }

  // Rescales the output while the QK warpgroup has the tensor cores, then accumulates P V.
  DEVICE void pv_gemm() {
    rescale(out, slot.factors().at);
    loader.wait_values(slot);
    const auto probs = Tile<BLOCK, BLOCK>{slot.p_tile()}.over_columns();
    const auto values = Tile<BLOCK, PV_COLUMNS>{slot.panel(warp / 4 * PV_PANELS)}.over_rows();
    if (TAKES_TURNS) sync_named(slot.turn(), THREADS);
    pin(out);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK / 16; ++k) {
      Wgmma<Element, PV_COLUMNS>::from_shared<false, true>(out, probs.slice(k), values.slice(k), true);
    }
    wgmma_commit();
    loader.after_keys(slot.next());
    wgmma_wait<0>();
    pin(out);
  }

  template <typename Write>
  DEVICE void run(Write write) {
#pragma unroll 1
    for (Slot first; first.parity == 0; first = first.next()) loader.refill(first);
    loader.after_keys(slot);
    for (SlotKind kind = next_kind(); kind != SlotKind::END;) {
      const auto tile = slot.metadata<typename Loader::TileMetadata>().uniform();
      clear(out);
      sync_warp();
      release();
      loader.after_keys(slot);
#pragma unroll 1
      while ((kind = next_kind()) == SlotKind::KEYS) {
        pv_gemm();
        release();
      }
      const PvStaging staging{slot.panel(0) + warp * PV_PANELS * WARP_ROWS * ROW_BYTES};
      write(tile, warp, out, slot.factors().at, staging);
      wait_stores_read();
    }
  }
};
