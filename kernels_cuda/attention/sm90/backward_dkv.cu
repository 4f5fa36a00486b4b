// Computes dK and dV for head dims above 128, where a warpgroup has registers for only one of them. A tile is 64 keys;
// see backward.cuh.
//
//   warp 0        the producer: one thread claims tiles and loads
//   warps 4..7    compute P^T, pass it on, and accumulate dV. They alone read K, so dV is staged in K's buffer
//   warps 8..11   compute dS^T and accumulate dK. They alone read V, so dK is staged in V's buffer
//
// With STORES_DS, dS also goes to the scratch buffer of ds_scratch.cuh.
//
// Barriers: those of backward.cuh; `full` and `empty` for each of two P buffers; named barriers 1 and 2 within a
// warpgroup.
#include "attention/sm90/backward_consumer.cuh"
#include "attention/sm90/backward_producer.cuh"

static_assert(KV_IS_RESIDENT && RESIDENT_ROWS == WARPGROUP_ROWS && STEP_ROWS == DS_BLOCK);

// P^T, times the slope of any soft cap or score_mod, goes in float32 from each thread of the dV warpgroup to the same
// thread of the dK warpgroup.
using Float4 = Vector<float, 4>;
using PRing = Ring<StreamedValueRing, 2, RESIDENT_ROWS * STEP_ROWS * sizeof(float)>;

// Each pair of warps has its own part of a stage.
DEVICE u32 p_buffer(const PRing& ring, int warp) {
  return ring.data() + warp % 4 * WARP_ROWS * STEP_ROWS * sizeof(float);
}
DEVICE u32 p_address(const PRing& ring, int warp, int chunk) {
  return p_buffer(ring, warp) + (chunk * 32 + lane_index()) * sizeof(Float4);
}

struct DvConsumer : Consumer {
  PRing p_ring;
  float dv[accumulators(VALUE_DIM)];

  DEVICE DvConsumer(const Params& p, int warp) : Consumer(p, warp) {}

  DEVICE void send_p(const Fragment& s) {
    consumer_wait(p_ring.empty(), p_ring.parity ^ 1);
#pragma unroll
    for (int i = 0; i < STEP_ROWS / 8; ++i) {
      store_shared(p_address(p_ring, warp, i), Float4{{s[4 * i], s[4 * i + 1], s[4 * i + 2], s[4 * i + 3]}});
    }
    sync_warp();
    p_ring.full().arrive(lane_index() == 0);
    p_ring.advance();
  }

  DEVICE void run_step(Step step) {
    Fragment s, lse, unrounded;
    RoundedFragment probs;
    rings.streamed_score.wait_full();
    start_scores(s, lse);
    load_bias_and_mask(step);
    draw_dropout(step);
    wgmma_wait<0>();
    if (STATS_COME_BY_MMA) rings.streamed_score.release();
    compute_p(step, s, lse, unrounded);
    send_p(s);
    if (!STATS_COME_BY_MMA) rings.streamed_score.release();  // compute_p read this stage's statistics.
    round_into(probs, unrounded);
    rings.streamed_value.wait_full();
    start_accumulating(dv, probs, rings.streamed_value_tile().over_rows());
    wgmma_wait<0>();
    pin(dv);
    pin(probs);
    rings.streamed_value.release();
  }

  DEVICE void run() {
    while (next_tile()) {
      clear(dv);
      rings.resident_score.wait_full();
      Cursor cursor(p, work);
#pragma unroll 1
      do run_step(step_at(cursor));
      while (cursor.advance(p));
      write_through<ResidentScoreTile>(rings.resident_score, 1, [&](auto staging) {
        write_gradient<VALUE_DIM>(p.d_value, p.d_value_partials, staging, dv, 1.f);
      });
    }
  }
};

struct DkConsumer : Consumer {
  PRing p_ring;
  Barrier storing = {};  // The `empty` barrier of a P buffer from which dS is being stored, if there is one.
  float dk[accumulators(HEAD_DIM)];

  DEVICE DkConsumer(const Params& p, int warp) : Consumer(p, warp) {}

  // Stores this warp's rows of dS^T for backward_dq_gemm.cu, through the buffer from which it has just read P^T.
  DEVICE void store_ds(const Step& step, const RoundedFragment& ds) {
    constexpr int BYTES = WARP_ROWS * ROW_BYTES;
    const u32 buffer = p_buffer(p_ring, warp);
#pragma unroll
    for (int k = 0; k < STEP_ROWS / 16; ++k) {
      store_matrices(buffer + swizzled(lane_index() % 16, 2 * k + lane_index() / 16), ds + 4 * k);
    }
    fence_async_shared();
    sync_warp();
    u8* block =
        ds_block(p.ds_scratch, work.batch * p.heads + step.head, step.entry.block, floor_div(work.row, DS_BLOCK));
    if (elect_one()) {
      bulk_store(block + warp % 4 * BYTES, buffer, BYTES);
      commit_stores();
    }
    sync_warp();
    storing = p_ring.empty();
    p_ring.advance();
  }
  // Releases that buffer, a step later. One GEMM is too short to hide the store.
  DEVICE void finish_storing() const {
    wait_stores_read();
    sync_warp();
    storing.arrive(storing.address && lane_index() == 0);
  }

  DEVICE void run_step(Step step) {
    Fragment factors, dp;
    RoundedFragment ds;
    rings.streamed_score.wait_full();
    start_dp(dp);
    if (STORES_DS) finish_storing();
    draw_dropout(step);
    wgmma_wait<0>();
    pin(dp);
    rings.streamed_value.release();
    p_ring.wait_full();
#pragma unroll
    for (int i = 0; i < STEP_ROWS / 8; ++i) {
      const Float4 probs = load_shared<Float4>(p_address(p_ring, warp, i));
#pragma unroll
      for (int j = 0; j < 4; ++j) factors[4 * i + j] = probs.at[j];
    }
    compute_ds(step, ds, factors, dp);
    sync_warp();
    if (!STORES_DS) p_ring.release();
    start_accumulating(dk, ds, rings.streamed_score_tile().over_rows());
    if (STORES_DS) store_ds(step, ds);
    wgmma_wait<0>();
    pin(dk);
    pin(ds);
    rings.streamed_score.release();
  }

  DEVICE void run() {
    while (next_tile()) {
      clear(dk);
      rings.resident_value.wait_full();
      Cursor cursor(p, work);
#pragma unroll 1
      do run_step(step_at(cursor));
      while (cursor.advance(p));
      write_through<ResidentValueTile>(rings.resident_value, 2, [&](auto staging) {
        write_gradient<HEAD_DIM>(d_key_map(p), p.d_key_partials, staging, dk, scale());
      });
    }
  }
};

KERNEL(THREADS, 1) jaxattn_attention_sm90_backward_dkv(PARAMS(Params) p) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    Rings::init(p, CONSUMER_WARPS, 4);
    PRing::init(4, 4);
    fence_barrier_init();
  }
  sync_block();

  if (warp < 4) {
    shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
    if (warp == 0 && elect_one()) produce<false>(p);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    if (warp < 8) {
      DvConsumer(p, warp - 4).run();
    } else {
      DkConsumer(p, warp - 8).run();
    }
  }
}
