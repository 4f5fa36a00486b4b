// The layout of shared memory, and the rings of buffers through which producer warps pass data to consumer warps.
//
// A kernel declares its layout as a chain of types, each placed after the one before:
//
//   using ARing = Ring<SharedStart, 2, A_BYTES>;
//   using BRing = Ring<ARing, 2, B_BYTES>;
//
// Barriers and stage metadata go in a header of their own, so that every buffer stays aligned for the swizzle.
//
// Constants: WATCHDOG.
#pragma once

#include "constants.cuh"
#include "ptx/sm90.cuh"

constexpr int WARPGROUP_THREADS = 128;

// Spins until the condition holds; with WATCHDOG, it traps if that takes too long. Only the producer warpgroup uses it:
// that warpgroup stays until the end, so any deadlock reaches it, and a trap in a consumer would make ptxas spill and
// serialise its wgmmas.
template <typename Condition>
DEVICE void spin_until(Condition is_met) {
  constexpr u32 LIMIT_CYCLES = 4000000000u;  // About two seconds.
  const u32 start = WATCHDOG ? cycle_count() : 0;
  while (!is_met()) {
    if (WATCHDOG && cycle_count() - start > LIMIT_CYCLES) trap();
  }
}
DEVICE void producer_wait(Barrier barrier, u32 parity) {
  spin_until([=] { return barrier.try_wait(parity); });
}
DEVICE void consumer_wait(Barrier barrier, u32 parity) {
  while (!barrier.try_wait(parity)) {
  }
}

// Returns the registers per producer thread: what the consumers leave of those that the CTA was launched with.
constexpr int producer_registers(int consumer_registers) {
  constexpr int WARPGROUPS = THREADS / WARPGROUP_THREADS;
  return 65536 / THREADS / 8 * 8 * WARPGROUPS - (WARPGROUPS - 1) * consumer_registers;
}

// The start of every layout. It reserves the header.
struct SharedStart {
  static constexpr int HEADER_END = 0, END = 1024;
};

// A buffer that has no barriers.
template <typename Before, int BYTES>
struct Region {
  static constexpr int HEADER_END = Before::HEADER_END, END = Before::END + BYTES;
  static_assert(BYTES % 1024 == 0, "the next region would not be aligned for the swizzle");
  static_assert(END <= SHARED_BYTES, "these tiles do not fit in shared memory");

  static DEVICE u32 address() { return shared_base() + Before::END; }
};

// A producer's or consumer's position in a ring of buffers. Each stage has a `full` barrier, an `empty` barrier and
// room for metadata.
template <typename Before, int STAGES, int BYTES, typename Metadata = u64>
struct Ring {
  static constexpr int SLOT_BYTES = 16 + (sizeof(Metadata) + 15) / 16 * 16;
  static constexpr int HEADER_END = Before::HEADER_END + STAGES * SLOT_BYTES, END = Region<Before, STAGES * BYTES>::END;
  static_assert(HEADER_END <= SharedStart::END, "the header is full");

  u32 stage = 0, parity = 0;

  // `writers` and `readers` are the arrival counts of `full` and `empty`.
  static DEVICE void init(int writers, int readers) {
    for (Ring ring; ring.parity == 0; ring.advance()) {
      ring.full().init(writers);
      ring.empty().init(readers);
    }
  }

  DEVICE u32 data() const { return shared_base() + Before::END + stage * BYTES; }
  DEVICE Barrier full() const { return {slot()}; }
  DEVICE Barrier empty() const { return {slot() + 8}; }
  DEVICE Metadata metadata() const { return load_shared<Metadata>(slot() + 16); }
  DEVICE void set_metadata(const Metadata& metadata) const { store_shared(slot() + 16, metadata); }
  DEVICE void advance() {
    if (STAGES == 1 || ++stage == STAGES) {
      stage = 0;
      parity ^= 1;
    }
  }

  // A thread of the producer warpgroup calls these two.
  DEVICE void wait_empty() const { producer_wait(empty(), parity ^ 1); }
  DEVICE void drain() {
    for (int i = 0; i < STAGES; ++i, advance()) wait_empty();
  }

  // A whole consumer warp calls the rest, and counts as one reader.
  DEVICE void wait_full() const { consumer_wait(full(), parity); }
  DEVICE void release_if(bool done) const { empty().arrive(done && lane_index() == 0); }
  DEVICE void release() {
    release_if(true);
    advance();
  }
  // Keeps the arithmetic that computes `x` ahead of a wgmma wait that follows. ptxas hoists such a wait to the top of
  // its basic block; waiting again on a barrier that is already open costs little and starts a new basic block.
  template <int N>
  DEVICE void finish_first(float (&x)[N]) const {
    pin(x);
    wait_full();
  }

 private:
  DEVICE u32 slot() const { return shared_base() + Before::HEADER_END + stage * SLOT_BYTES; }
};
