// dK and dV for widths above 128, where one warpgroup has registers for only one of them. A tile is 64 keys; see
// backward.cuh.
//
//   warp 0        one thread claims tiles and loads
//   warps 4..7    compute P^T, pass it on, and accumulate dV. They alone read K, so dV leaves through K's buffer
//   warps 8..11   compute dS^T and accumulate dK. They alone read V, so dK leaves through V's buffer
//
// Barriers: those of backward.cuh; `full` and `empty` for each of two P buffers; named barriers 1 and 2 within a
// warpgroup.
#include "attention/sm90/backward_consumer.cuh"

static_assert(KV_IS_RESIDENT && RESIDENT_ROWS == WARPGROUP_ROWS);

// P^T, times the slope of any modifier, goes in float32 from each thread of one warpgroup to the same thread of the
// other.
using Four = Vector<float, 4>;
using WeightRing = Ring<StreamedValueRing, 2, RESIDENT_ROWS * STEP_ROWS * sizeof(float)>;

DEVICE u32 weights_at(const WeightRing& ring, int four) {
  return ring.data() + (four * WARPGROUP_THREADS + u32(thread_index()) % WARPGROUP_THREADS) * sizeof(Four);
}

struct ValueConsumer : Consumer {
  WeightRing exchange;
  float dv[accumulators(VALUE_DIM)];

  DEVICE ValueConsumer(const Params& p, int warp) : Consumer(p, warp) {}

  DEVICE void pass_on(const Fragment& s) {
    consumer_wait(exchange.empty(), exchange.parity ^ 1);
#pragma unroll
    for (int i = 0; i < STEP_ROWS / 8; ++i) {
      store_shared(weights_at(exchange, i), Four{{s[4 * i], s[4 * i + 1], s[4 * i + 2], s[4 * i + 3]}});
    }
    sync_warp();
    exchange.full().arrive(lane_index() == 0);
    exchange.advance();
  }

  DEVICE void run_step(Step step) {
    Fragment s, unrounded;
    Rounded weights;
    rings.streamed_score.wait_full();
    start_scores(s);
    approach(step);
    wgmma_wait<0>();
    if (FOLDS_TERMS) rings.streamed_score.release();
    weigh(step, s, unrounded);
    pass_on(s);
    if (!FOLDS_TERMS) rings.streamed_score.release();  // Only now have its statistics been read.
    round_into(weights, unrounded);
    rings.streamed_value.wait_full();
    start_accumulating(dv, weights, rings.streamed_value_tile().over_rows());
    wgmma_wait<0>();
    pin(dv);
    pin(weights);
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
      write_through<HeldScoreTile>(rings.resident_score, 1, [&](auto staging) {
        write_gradient<VALUE_DIM>(p.d_value, p.d_value_partials, staging, dv, 1.f);
      });
    }
  }
};

struct KeyConsumer : Consumer {
  WeightRing exchange;
  float dk[accumulators(HEAD_DIM)];

  DEVICE KeyConsumer(const Params& p, int warp) : Consumer(p, warp) {}

  DEVICE void run_step(const Step& step) {
    Fragment factors, dp;
    Rounded ds;
    rings.streamed_score.wait_full();
    start_dp(dp);
    wgmma_wait<0>();
    pin(dp);
    rings.streamed_value.release();
    exchange.wait_full();
#pragma unroll
    for (int i = 0; i < STEP_ROWS / 8; ++i) {
      const Four weights = load_shared<Four>(weights_at(exchange, i));
#pragma unroll
      for (int j = 0; j < 4; ++j) factors[4 * i + j] = weights.at[j];
    }
    compute_ds(step, ds, factors, dp);
    sync_warp();
    exchange.release();
    start_accumulating(dk, ds, rings.streamed_score_tile().over_rows());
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
      write_through<HeldValueTile>(rings.resident_value, 2, [&](auto staging) {
        write_gradient<HEAD_DIM>(d_key_map(p), p.d_key_partials, staging, dk, scale());
      });
    }
  }
};

KERNEL(THREADS, 1) jaxattn_attention_sm90_backward_dkv(PARAMS(Params) p) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    Rings::init(p, CONSUMER_WARPS, 4);
    WeightRing::init(4, 4);
    fence_barrier_init();
  }
  sync_block();

  if (warp < 4) {
    shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
    if (warp == 0 && elect_one()) produce<false>(p);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    if (warp < 8) {
      ValueConsumer(p, warp - 4).run();
    } else {
      KeyConsumer(p, warp - 8).run();
    }
  }
}
