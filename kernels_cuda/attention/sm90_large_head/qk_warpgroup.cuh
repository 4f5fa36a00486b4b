// The scorer: the warpgroup that keeps Q in registers, and does QK^T and the whole softmax. See slots.cuh.
//
// A kernel gives it a Rule, constructed for each tile from the parameters, the warp (0 to 3) and the slot of the
// queries. It has:
//
//   scores                    a Scores, for the exponents and dropout
//   approach(slot)            may start loads for a block, while its product runs
//   evaluate(s, slot)         turns a block's products into values, as Scores::evaluate does. Returns their
//   FragmentOrigin close(softmax, factors)   writes the rows' statistics, and gives the factors for their output
#pragma once

#include "attention/sm90/softmax.cuh"
#include "attention/sm90_large_head/slots.cuh"
#include "ptx/sm80.cuh"

// GATHERED: Q and K come by cp.async, which writes as ordinary stores do.
template <typename Rule, bool GATHERED>
struct QkWarpgroup {
  static constexpr int MEETING = Slot::FIRST_FREE_BARRIER;

  const int warp;  // Owns rows 16 warp to 16 warp + 15 of a tile.
  Slot slot;
  Softmax softmax;
  u32 queries[4 * RESIDENT_STEPS];
  float s[BLOCK / 2];

  DEVICE explicit QkWarpgroup(int warp) : warp(warp) {}

  DEVICE void signal(Barrier barrier) const {
    sync_warp();
    barrier.arrive(lane_index() == 0);
  }
  DEVICE void wait_keys(int half) const {
    consumer_wait(slot.keys_full(half), slot.parity);
    if (GATHERED) fence_async_shared();
  }
  DEVICE Kind next_kind() const {
    wait_keys(0);
    return slot.kind();
  }
  DEVICE void pass_on() {
    signal(slot.ready());
    slot = slot.next();
  }
  // Lets the mixers start the PV of the block before. Started sooner, it would end first and leave the tensor cores
  // idle during this block's softmax: that costs 17% (H100, 8192 tokens).
  DEVICE void pass_turn(bool active) const { arrive_named(slot.turn_before(), THREADS, TAKES_TURNS && active); }

  // Where this lane points ldmatrix or stmatrix for one step of the warp's rows, from the first panel on.
  DEVICE u32 fragment(int step) const {
    const u32 first = swizzled(WARP_ROWS * warp + lane_index() % 16, lane_index() / 16);
    return step / 4 * PANEL_BYTES + (first ^ step % 4 * 32);
  }

  // The tail is not swizzled, so that it takes only the room that it needs. It is made of 8 x 8 matrices: a step's two
  // halves lie one matrix apart, and groups of eight rows two.
  static constexpr int MATRIX_BYTES = 128;
  static DEVICE u32 tail(int step) { return TailRegion::address() + (step - RESIDENT_STEPS) * STEP_BYTES; }
  static DEVICE u64 tail_operand(int step) {
    return wgmma_descriptor<2 * MATRIX_BYTES / 16>((tail(step) & 0x3ffff) >> 4 | MATRIX_BYTES / 16 << 16);
  }

  DEVICE void take_queries() {
    const int lane = lane_index(), matrix = 4 * warp + lane / 8 % 2 * 2 + lane / 16;
    wait_keys(1);
    if (RESIDENT_STEPS < STEPS) sync_named(MEETING, WARPGROUP_THREADS);
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
      u32 step[4];
      load_matrices(step, slot.panel(0) + fragment(k));
      if (k < RESIDENT_STEPS) {
#pragma unroll
        for (int i = 0; i < 4; ++i) queries[4 * k + i] = step[i];
      } else {
        store_matrices(tail(k) + matrix * MATRIX_BYTES + lane % 8 * 16, step);
      }
    }
    if (RESIDENT_STEPS < STEPS) {
      fence_async_shared();
      sync_named(MEETING, WARPGROUP_THREADS);
    }
  }

  DEVICE void multiply(Rule& rule, bool first_block) {
    using Product = Wgmma<Element, BLOCK>;
    const auto keys = Tile<BLOCK, HEAD_DIM>{slot.panel(0)}.over_columns();
    pin(s);
    pin(queries);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
      if (k == 4 * FIRST_HALF_PANELS) {
        wgmma_commit();
        wait_keys(1);
        wgmma_fence();
      }
      if (k < RESIDENT_STEPS) {
        Product::from_registers<false>(s, queries + 4 * k, keys.slice(k), k > 0);
      } else {
        Product::from_shared<false, false>(s, tail_operand(k), keys.slice(k), true);
      }
    }
    wgmma_commit();
    pass_turn(!first_block);
    rule.approach(slot);
    wgmma_wait<0>();
    pin(s);
    pin(queries);
  }

  // A step at a time, for want of registers.
  DEVICE void store_weights(const Scores& scores, FragmentOrigin<false> origin, float (&sum)[2]) const {
#pragma unroll
    for (int k = 0; k < BLOCK / 16; ++k) {
      u32 packed[4];
      float added[2];
      round_and_sum(packed, added, [&](int i) { return softmax.weight(s, 8 * k + i); });
      drop(packed, scores, {origin.warp_row, origin.warp_column + 16 * k});
      store_matrices(slot.weights() + fragment(k), packed);
#pragma unroll
      for (int r = 0; r < 2; ++r) sum[r] = k == 0 ? added[r] : sum[r] + added[r];
    }
  }

  DEVICE void weigh(const Scores& scores, FragmentOrigin<false> origin) {
    float factors[2] = {1.f, 1.f}, added[2];
    if (!softmax.searching) {
      store_weights(scores, origin, added);
      softmax.tracks_max = any_in_warp(fmaxf(added[0], added[1]) > Softmax::SUM_LIMIT);
    }
    if (softmax.searching || softmax.tracks_max) {
      softmax.search(s, scores, factors);
      store_weights(scores, origin, added);
    }
    softmax.sum[0] += added[0];
    softmax.sum[1] += added[1];
    slot.set_factors(factors);
    fence_async_shared();
  }

  template <typename Params>
  DEVICE void run(const Params& p) {
    for (Kind kind = next_kind(); kind != Kind::END;) {
      Rule rule(p, warp, slot);
      take_queries();
      signal(slot.scored());
      pass_on();
      softmax = {};
      bool first_block = true;
#pragma unroll 1
      for (; (kind = next_kind()) == Kind::KEYS; first_block = false) {
        multiply(rule, first_block);
        signal(slot.scored());
        const FragmentOrigin<false> origin = rule.evaluate(s, slot);
        if (KEY_PANELS == SLOT_PANELS) sync_named(MEETING, WARPGROUP_THREADS);  // P replaces keys that all warps read.
        weigh(rule.scores, origin);
        pass_on();
      }
      pass_turn(!first_block);
      float factors[2];
      rule.close(softmax, factors);
      slot.set_factors(factors);
    }
    signal(slot.scored());
    pass_on();
  }
};
