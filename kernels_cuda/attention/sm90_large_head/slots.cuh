// The shared memory of the large-head forward kernels: a ring of slots through which a stream of loads passes.
//
// A tile is 64 rows of queries. The stream holds a tile's QUERIES, then its blocks of 64 KEYS (there may be none), then
// the next tile's QUERIES, and so on up to one END. Each goes from the loader to the QK warpgroup to the PV warpgroups:
//
//   KEYS            The slot holds K and, once QK^T is done, V in its place. The QK warpgroup leaves P in the last
//                   panel, and the factors that rescale the output so far.
//   QUERIES, END    The QK warpgroup moves Q out, and leaves the factors that normalise the previous tile. The PV
//                   warpgroups then stage that tile's output through the slot.
//
// Barriers of a slot:
//
//   keys_full(half)   loader to QK   0: the metadata and the first FIRST_HALF_PANELS of K or Q are in; 1: the rest
//   qk_done           QK to loader   K is no longer needed
//   values_full       loader to PV   V is in. Unused where the keys are the values
//   p_full            QK to PV       P and the factors are written
//   turn (named)      QK to PV       the next block's QK^T has been issued
//   empty             PV to loader   the slot may be refilled
//
// Constants: HEAD_DIM (rotary columns included), VALUE_DIM, and the fields of Roles in
// jaxattn/_backends/cuda/attention/sm90_large_head/roles.py.
#pragma once

#include "arch/sm90/mma.cuh"
#include "arch/sm90/pipeline.cuh"

constexpr int BLOCK = WARPGROUP_ROWS;  // Queries in a tile, and keys in a block.
constexpr int PANEL_BYTES = BLOCK * ROW_BYTES, SLOT_BYTES = SLOT_PANELS * PANEL_BYTES;
constexpr int KEY_PANELS = panels_of(HEAD_DIM), FIRST_HALF_PANELS = KEY_PANELS / 2;
constexpr int PV_COLUMNS = PV_PANELS * PANEL_COLUMNS;
constexpr int QK_WARPS = 4, PV_WARPS = 8;
static_assert(THREADS == 32 * (QK_WARPS + PV_WARPS));
static_assert(KEY_PANELS <= SLOT_PANELS && 2 * PV_PANELS < SLOT_PANELS && 2 * PV_COLUMNS >= VALUE_DIM);

// Whether PV waits until the next block's QK^T is issued. With two slots, that block's keys arrive too late.
constexpr bool TAKES_TURNS = SLOTS > 2;

// QK^T takes the columns of Q in steps of 16. The steps for which the QK warpgroup has no registers stay in shared
// memory, as Q's tail.
constexpr int STEPS = ceil_div(HEAD_DIM, 16), STEP_BYTES = BLOCK * 16 * sizeof(Element);
using SlotRegion = Region<SharedStart, SLOTS * SLOT_BYTES>;
using TailRegion = Region<SlotRegion, (STEPS - RESIDENT_STEPS) * STEP_BYTES>;

enum class SlotKind { KEYS, QUERIES, END };

// One role's position in the ring.
struct Slot {
  using Factors = Vector<float, 2>;  // A thread has a rescale factor for each of its two rows.
  static constexpr int METADATA_BYTES = 32;
  static constexpr int FIRST_FREE_BARRIER = 1 + SLOTS;  // The first named barrier that the ring does not use.

  u32 index = 0, parity = 0;

  // Initialises the barriers of all slots. Each `keys_full` completes after `arrivals` arrivals.
  static DEVICE void init(int arrivals) {
    for (Slot slot; slot.parity == 0; slot = slot.next()) {
      slot.keys_full(0).init(arrivals);
      slot.keys_full(1).init(arrivals);
      slot.qk_done().init(QK_WARPS);
      slot.values_full().init(1);
      slot.p_full().init(QK_WARPS);
      slot.empty().init(PV_WARPS);
    }
  }

  DEVICE Slot next() const { return index == SLOTS - 1 ? Slot{0, parity ^ 1} : Slot{index + 1, parity}; }
  // Returns the same slot on the ring's next lap.
  DEVICE Slot refilled() const { return {index, parity ^ 1}; }

  DEVICE u32 panel(int i) const { return SlotRegion::address() + index * SLOT_BYTES + i * PANEL_BYTES; }
  DEVICE u32 p_tile() const { return panel(SLOT_PANELS - 1); }

  DEVICE Barrier keys_full(int half) const { return barrier(half); }
  DEVICE Barrier panel_full(int panel) const { return keys_full(panel >= FIRST_HALF_PANELS); }
  DEVICE Barrier qk_done() const { return barrier(2); }
  DEVICE Barrier values_full() const { return barrier(3); }
  DEVICE Barrier p_full() const { return barrier(4); }
  DEVICE Barrier empty() const { return barrier(5); }
  DEVICE int turn() const { return 1 + index; }
  DEVICE int turn_before() const { return index == 0 ? SLOTS : index; }

  // Each load has a kind and metadata. The warpgroups read only the kind; the metadata passes from a kernel's Loader to
  // its ScorePolicy and `write`.
  template <typename Metadata>
  DEVICE void set_metadata(SlotKind kind, const Metadata& metadata) const {
    static_assert(sizeof(Metadata) <= METADATA_BYTES);
    store_shared(kind_at(), kind);
    store_shared(metadata_at(), metadata);
  }
  DEVICE SlotKind kind() const { return SlotKind(warp_uniform(load_shared<int>(kind_at()))); }
  template <typename Metadata>
  DEVICE Metadata metadata() const {
    return load_shared<Metadata>(metadata_at());
  }
  DEVICE u32 metadata_at() const { return header() + METADATA_AT; }

  DEVICE void set_factors(const float (&f)[2]) const { store_shared(factors_at(), Factors{{f[0], f[1]}}); }
  DEVICE Factors factors() const { return load_shared<Factors>(factors_at()); }

  // A loader's warps call this before they touch the slot.
  DEVICE void wait_empty() const { producer_wait(empty(), parity ^ 1); }
  // One thread of a TMA loader calls this, to expect the bytes of all of K or Q.
  DEVICE void expect_keys() const {
    keys_full(0).arrive_expecting(FIRST_HALF_PANELS * PANEL_BYTES);
    keys_full(1).arrive_expecting((KEY_PANELS - FIRST_HALF_PANELS) * PANEL_BYTES);
  }

 private:
  static constexpr int BARRIERS_AT = BLOCK * sizeof(float), METADATA_AT = BARRIERS_AT + 48;
  static constexpr int HEADER_BYTES = METADATA_AT + METADATA_BYTES;
  static_assert(SLOTS * (HEADER_BYTES + sizeof(SlotKind)) <= SharedStart::END, "the header is full");

  DEVICE u32 header() const { return shared_base() + index * HEADER_BYTES; }
  DEVICE u32 kind_at() const { return shared_base() + SLOTS * HEADER_BYTES + index * sizeof(SlotKind); }
  DEVICE Barrier barrier(int i) const { return {header() + BARRIERS_AT + 8 * i}; }
  DEVICE u32 factors_at() const { return header() + u32(thread_index()) % WARPGROUP_THREADS / 4 * sizeof(Factors); }
};
