// The wide forward kernels' shared memory: a ring of slots through which a stream of items passes.
//
// A tile is 64 rows of queries. The stream holds a tile's QUERIES, then its blocks of 64 KEYS (there may be none), then
// the next tile's QUERIES, and so on up to one END. Every item goes from the loader to the scorer to the mixers:
//
//   KEYS            the slot holds K and, once that is scored, V in its place. The scorer leaves P in the last panel,
//                   and factors for the output so far
//   QUERIES, END    the scorer takes Q away, and leaves the factors that finish the tile before. The mixers then send
//                   that tile's output out through the slot
//
// Barriers of a slot:
//
//   keys_full(half)   loader to scorer   the note and the first FIRST_HALF_PANELS of K or Q are in; the rest is in
//   scored            scorer to loader   K is no longer needed
//   values_full       loader to mixers   V is in. Unused where the keys are the values
//   ready             scorer to mixers   P and the factors are written
//   turn (named)      scorer to mixers   the next block's QK^T has been issued
//   empty             mixers to loader
//
// Constants: HEAD_DIM (rotary columns included), VALUE_DIM, and Roles in
// jaxattn/_backends/cuda/attention/sm90_large_head/roles.py.
#pragma once

#include "arch/sm90/mma.cuh"
#include "arch/sm90/pipeline.cuh"

constexpr int BLOCK = WARPGROUP_ROWS;  // Queries in a tile, and keys in a block.
constexpr int PANEL_BYTES = BLOCK * ROW_BYTES, SLOT_BYTES = SLOT_PANELS * PANEL_BYTES;
constexpr int KEY_PANELS = panels_of(HEAD_DIM), FIRST_HALF_PANELS = KEY_PANELS / 2;
constexpr int PV_COLUMNS = PV_PANELS * PANEL_COLUMNS;
constexpr int SCORER_WARPS = 4, PV_WARPS = 8;
static_assert(THREADS == 32 * (SCORER_WARPS + PV_WARPS));
static_assert(KEY_PANELS <= SLOT_PANELS && 2 * PV_PANELS < SLOT_PANELS && 2 * PV_COLUMNS >= VALUE_DIM);

// With two slots, the next block's keys arrive too late for PV to wait for their product.
constexpr bool TAKES_TURNS = SLOTS > 2;

// The columns of Q come in steps of 16. Those that the scorer has no registers for lie in shared memory, as its tail.
constexpr int STEPS = ceil_div(HEAD_DIM, 16), STEP_BYTES = BLOCK * 16 * sizeof(Element);
using SlotRegion = Region<SharedStart, SLOTS * SLOT_BYTES>;
using TailRegion = Region<SlotRegion, (STEPS - RESIDENT_STEPS) * STEP_BYTES>;

enum class Kind { KEYS, QUERIES, END };

// One role's position in the ring.
struct Slot {
  using Factors = Vector<float, 2>;  // Of a thread's two rows.
  static constexpr int NOTE_BYTES = 32;
  static constexpr int FIRST_FREE_BARRIER = 1 + SLOTS;  // Of the named ones.

  u32 index = 0, parity = 0;

  // Each half of the keys takes so many `arrivals`.
  static DEVICE void init(int arrivals) {
    for (Slot slot; slot.parity == 0; slot = slot.next()) {
      slot.keys_full(0).init(arrivals);
      slot.keys_full(1).init(arrivals);
      slot.scored().init(SCORER_WARPS);
      slot.values_full().init(1);
      slot.ready().init(SCORER_WARPS);
      slot.empty().init(PV_WARPS);
    }
  }

  DEVICE Slot next() const { return index == SLOTS - 1 ? Slot{0, parity ^ 1} : Slot{index + 1, parity}; }
  // The same slot when its next item comes.
  DEVICE Slot refilled() const { return {index, parity ^ 1}; }

  DEVICE u32 panel(int i) const { return SlotRegion::address() + index * SLOT_BYTES + i * PANEL_BYTES; }
  DEVICE u32 weights() const { return panel(SLOT_PANELS - 1); }

  DEVICE Barrier keys_full(int half) const { return barrier(half); }
  DEVICE Barrier panel_full(int panel) const { return keys_full(panel >= FIRST_HALF_PANELS); }
  DEVICE Barrier scored() const { return barrier(2); }
  DEVICE Barrier values_full() const { return barrier(3); }
  DEVICE Barrier ready() const { return barrier(4); }
  DEVICE Barrier empty() const { return barrier(5); }
  DEVICE int turn() const { return 1 + index; }
  DEVICE int turn_before() const { return index == 0 ? SLOTS : index; }

  // An item comes with a note. The roles read only its kind; the note is between a kernel's own parts.
  template <typename Metadata>
  DEVICE void describe(Kind kind, const Metadata& metadata) const {
    static_assert(sizeof(Metadata) <= NOTE_BYTES);
    store_shared(kind_at(), kind);
    store_shared(header() + NOTE_AT, metadata);
  }
  DEVICE Kind kind() const { return Kind(warp_uniform(load_shared<int>(kind_at()))); }
  template <typename Metadata>
  DEVICE Metadata metadata() const {
    return load_shared<Metadata>(header() + NOTE_AT);
  }

  DEVICE void set_factors(const float (&f)[2]) const { store_shared(factors_at(), Factors{{f[0], f[1]}}); }
  DEVICE Factors factors() const { return load_shared<Factors>(factors_at()); }

  // For a loader's warps, before they touch the slot.
  DEVICE void wait_empty() const { producer_wait(empty(), parity ^ 1); }
  // For a loader that uses TMA, in one thread: expects all of K or Q.
  DEVICE void expect_keys() const {
    keys_full(0).arrive_expecting(FIRST_HALF_PANELS * PANEL_BYTES);
    keys_full(1).arrive_expecting((KEY_PANELS - FIRST_HALF_PANELS) * PANEL_BYTES);
  }

 private:
  static constexpr int BARRIERS_AT = BLOCK * sizeof(float), NOTE_AT = BARRIERS_AT + 48;
  static constexpr int HEADER_BYTES = NOTE_AT + NOTE_BYTES;
  static_assert(SLOTS * (HEADER_BYTES + sizeof(Kind)) <= SharedStart::END, "the header is full");

  DEVICE u32 header() const { return shared_base() + index * HEADER_BYTES; }
  DEVICE u32 kind_at() const { return shared_base() + SLOTS * HEADER_BYTES + index * sizeof(Kind); }
  DEVICE Barrier barrier(int i) const { return {header() + BARRIERS_AT + 8 * i}; }
  DEVICE u32 factors_at() const { return header() + u32(thread_index()) % WARPGROUP_THREADS / 4 * sizeof(Factors); }
};
