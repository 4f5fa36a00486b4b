// The QK warpgroup, which keeps Q in registers and does QK^T and the whole online softmax. See slots.cuh.
//
// A kernel gives it a ScorePolicy, constructed for each tile from the parameters, the warp (0 to 3) and the slot that
// holds Q. It has:
//
//   scores                          a Scores, for the exponents and dropout
//   begin_block(slot)               may start loads for a block, while its QK^T runs
//   evaluate(s, slot)               applies score options and masks to a block's raw scores, as Scores::evaluate does,
//                                   and returns their FragmentOrigin
//   finish_tile(softmax, factors)   writes the rows' statistics, and gives the factors that normalise their output
#pragma once

#include "attention/sm90/softmax.cuh"
#include "attention/sm90_large_head/slots.cuh"
#include "ptx/sm80.cuh"

// GATHERED says that Q and K come by cp.async. That writes as ordinary stores do, so wgmma needs a proxy fence.
template <typename ScorePolicy, bool GATHERED>
struct QkWarpgroup {
  static constexpr int QK_BARRIER = Slot::FIRST_FREE_BARRIER;

  const int warp;  // The warp owns rows 16 warp to 16 warp + 15 of a tile.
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
  DEVICE SlotKind next_kind() const {
    wait_keys(0);
    return slot.kind();
  }
  DEVICE void hand_to_pv() {
    signal(slot.p_full());
    slot = slot.next();
  }
  // Lets the PV warpgroups start the previous block's PV. Started sooner, it would end first and leave the tensor cores
  // idle during this block's softmax: that costs 17% (H100, 8192 tokens).
  DEVICE void pass_turn(bool active) const { arrive_named(slot.turn_before(), THREADS, TAKES_TURNS && active); }

  // Returns this lane's ldmatrix or stmatrix offset for one step of the warp's rows, from the start of the first panel.
  DEVICE u32 fragment(int step) const {
    const u32 first = swizzled(WARP_ROWS * warp + lane_index() % 16, lane_index() / 16);
    return step / 4 * PANEL_BYTES + (first ^ step % 4 * 32);
  }

  // Q's tail is not swizzled, so that it takes only the room that it needs. It is made of 8 x 8 matrices: a step's two
  // halves lie one matrix apart, and groups of eight rows two.
  static constexpr int MATRIX_BYTES = 128;
  static DEVICE u32 tail(int step) { return TailRegion::address() + (step - RESIDENT_STEPS) * STEP_BYTES; }
  static DEVICE u64 tail_operand(int step) {
    return wgmma_descriptor<2 * MATRIX_BYTES / 16>((tail(step) & 0x3ffff) >> 4 | MATRIX_BYTES / 16 << 16);
  }

  // Moves Q from the slot into registers and the tail.
  DEVICE void load_queries() {
    const int lane = lane_index(), matrix = 4 * warp + lane / 8 % 2 * 2 + lane / 16;
    wait_keys(1);
    if (RESIDENT_STEPS < STEPS) sync_named(QK_BARRIER, WARPGROUP_THREADS);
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
      sync_named(QK_BARRIER, WARPGROUP_THREADS);
    }
  }

  DEVICE void qk_gemm(ScorePolicy& policy, bool first_block) {
    using Mma = Wgmma<Element, BLOCK>;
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
        Mma::from_registers<false>(s, queries + 4 * k, keys.slice(k), k > 0);
      } else {
        Mma::from_shared<false, false>(s, tail_operand(k), keys.slice(k), true);
      }
    }
    wgmma_commit();
    pass_turn(!first_block);
    policy.begin_block(slot);
    wgmma_wait<0>();
    pin(s);
    pin(queries);
  }

  // Computes P and stores it in the slot. It goes 16 keys at a time, because registers are short.
  DEVICE void store_p(const Scores& scores, FragmentOrigin<false> origin, float (&sum)[2]) const {
#pragma unroll
    for (int k = 0; k < BLOCK / 16; ++k) {
      u32 packed[4];
      float added[2];
      round_and_sum(packed, added, [&](int i) { return softmax.probability(s, 8 * k + i); });
      drop(packed, scores, {origin.warp_row, origin.warp_column + 16 * k});
      store_matrices(slot.p_tile() + fragment(k), packed);
#pragma unroll
      for (int r = 0; r < 2; ++r) sum[r] = k == 0 ? added[r] : sum[r] + added[r];
    }
  }

  DEVICE void softmax_step(const Scores& scores, FragmentOrigin<false> origin) {
    float factors[2] = {1.f, 1.f}, added[2];
    if (!softmax.needs_max) {
      store_p(scores, origin, added);
      softmax.tracks_max = any_in_warp(fmaxf(added[0], added[1]) > Softmax::SUM_LIMIT);
    }
    if (softmax.needs_max || softmax.tracks_max) {
      softmax.update_max(s, scores, factors);
      store_p(scores, origin, added);
    }
    softmax.sum[0] += added[0];
    softmax.sum[1] += added[1];
    slot.set_factors(factors);
    fence_async_shared();
  }

  template <typename Params>
  DEVICE void run(const Params& p) {
    for (SlotKind kind = next_kind(); kind != SlotKind::END;) {
      ScorePolicy policy(p, warp, slot);
      load_queries();
      signal(slot.qk_done());
      hand_to_pv();
      softmax = {};
      bool first_block = true;
#pragma unroll 1
      for (; (kind = next_kind()) == SlotKind::KEYS; first_block = false) {
        qk_gemm(policy, first_block);
        signal(slot.qk_done());
        const FragmentOrigin<false> origin = policy.evaluate(s, slot);
        if (KEY_PANELS == SLOT_PANELS)
          sync_named(QK_BARRIER, WARPGROUP_THREADS);  // P replaces keys that all warps read.
        softmax_step(policy.scores, origin);
        hand_to_pv();
      }
      pass_turn(!first_block);
      float factors[2];
      policy.finish_tile(softmax, factors);
      slot.set_factors(factors);
    }
    signal(slot.qk_done());
    hand_to_pv();
  }
};
