// The warp roles of the large-head forward kernels: flash attention, MLA decoding and sparse MLA. One warpgroup cannot
// hold 512 columns of output, so the work is split by role:
//
//   warps 0..3     the QK warpgroup (qk_warpgroup.cuh)
//   warps 4..11    two PV warpgroups (pv_warpgroup.cuh), which also load
//
// The tensor cores run QK(j), PV(j - 1), QK(j + 1), PV(j) and so on, so the softmax of block j hides under PV(j - 1).
#pragma once

#include "attention/sm90_large_head/pv_warpgroup.cuh"
#include "attention/sm90_large_head/qk_warpgroup.cuh"

// Runs one CTA. qk_warpgroup.cuh says what a ScorePolicy is, and pv_warpgroup.cuh what a Loader and `write` are.
template <typename ScorePolicy, typename Loader, typename Params, typename Write>
DEVICE void run_roles(const Params& p, Write write) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    Slot::init(Loader::ARRIVALS);
    fence_barrier_init();
  }
  sync_block();

  if (warp < QK_WARPS) {
    grow_registers<QK_REGISTERS>();
    QkWarpgroup<ScorePolicy, Loader::GATHERS>(warp).run(p);
  } else {
    shrink_registers<PV_REGISTERS>();
    PvWarpgroup<Loader>(p, warp - QK_WARPS).run(write);
  }
}
