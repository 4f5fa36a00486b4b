// Computes dK and dV for head dims up to 128, where backward_dq.cu computes dQ: under a scattered mask, for which
// backward_fused.cu would mostly wait. A tile is 128 keys; see backward.cuh.
//
//   warp 0        the producer: one thread claims tiles and loads
//   warps 4..11   two consumer warpgroups, each with dK and dV of 64 keys. Only the rings keep them in step
//
// Barriers: those of backward.cuh.
#include "attention/sm90/backward_consumer.cuh"
#include "attention/sm90/backward_producer.cuh"

static_assert(KV_IS_RESIDENT && RESIDENT_ROWS == 2 * WARPGROUP_ROWS);

using OutRegion = Region<StreamedValueRing, RESIDENT_ROWS * ROW_BYTES>;

struct DkvConsumer : Consumer {
  float dk[accumulators(HEAD_DIM)], dv[accumulators(VALUE_DIM)];

  DEVICE DkvConsumer(const Params& p, int warp) : Consumer(p, warp) {}

  DEVICE void run_step(Step step) {
    if (skip_if_hidden(step)) return;
    Fragment s, unrounded, dp;
    RoundedFragment probs, ds;
    recompute_p(step, s, dp, unrounded);
    round_into(probs, unrounded);
    pin(probs);
    if (DP_STARTS_LATE) start_dp(dp);
    start_accumulating(dv, probs, rings.streamed_value_tile().over_rows());
    wgmma_wait<1>();
    pin(dp);
    compute_ds(step, ds, s, dp);
    start_accumulating(dk, ds, rings.streamed_score_tile().over_rows());
    wgmma_wait<1>();
    pin(dv);
    pin(probs);
    rings.streamed_value.release();
    wgmma_wait<0>();
    pin(dk);
    pin(ds);
    rings.streamed_score.release();
  }

  DEVICE void run() {
    const Staging<1> staging{OutRegion::address() + warp * WARP_ROWS * ROW_BYTES};
    while (next_tile()) {
      clear(dk);
      clear(dv);
      rings.resident_score.wait_full();
      rings.resident_value.wait_full();
      Cursor cursor(p, work);
#pragma unroll 1
      do run_step(step_at(cursor));
      while (cursor.advance(p));
      rings.resident_score.release();
      rings.resident_value.release();
      write_gradient<VALUE_DIM>(p.d_value, p.d_value_partials, staging, dv, 1.f);
      write_gradient<HEAD_DIM>(d_key_map(p), p.d_key_partials, staging, dk, scale());
    }
    wait_stores_read();  // Shared memory must outlive the last store.
  }
};

KERNEL(THREADS, 1) jaxattn_attention_sm90_backward_dkv_small_head(PARAMS(Params) p) {
  produce_and_consume<DkvConsumer>(p);
}
