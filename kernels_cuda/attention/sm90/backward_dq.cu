// Computes dQ by recomputing S and dP. A tile is 128 queries; see backward.cuh. Summing dQ over the key tiles, as
// backward_fused.cu does, would cost more: in memory traffic above head dim 128, and in waits under a scattered mask.
//
//   warp 0        the producer: one thread claims tiles and loads
//   warps 4..11   two consumer warpgroups, each with dQ of 64 queries, which is staged in dO's buffer
//
// Barriers: those of backward.cuh; named barriers 1 and 2 within a warpgroup.
#include "attention/sm90/backward_consumer.cuh"
#include "attention/sm90/backward_producer.cuh"

static_assert(!KV_IS_RESIDENT && RESIDENT_ROWS == 2 * WARPGROUP_ROWS);

struct DqConsumer : Consumer {
  float dq[accumulators(HEAD_DIM)];

  DEVICE DqConsumer(const Params& p, int warp) : Consumer(p, warp) {}

  DEVICE void read_statistics() {
    const PackedStats* rows = p.statistics + u64(work.batch * p.heads + work.head) * p.padded_q_len + first_row();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      resident_stats[r] =
          rows[lane_index() / 4 + 8 * r].to_row_stats<IS_PLAIN_SOFTMAX, HAS_DROPOUT>(p.scores.unit_log2);
    }
  }

  DEVICE void run_step(Step step) {
    if (skip_if_hidden(step)) return;
    Fragment s, unused, dp;
    RoundedFragment ds;
    recompute_p(step, s, dp, unused);
    if (DP_STARTS_LATE) start_dp(dp);
    rings.streamed_score.finish_first(s);
    wgmma_wait<0>();
    pin(dp);
    rings.streamed_value.release();
    compute_ds(step, ds, s, dp);
    start_accumulating(dq, ds, rings.streamed_score_tile().over_rows());
    wgmma_wait<0>();
    pin(dq);
    pin(ds);
    rings.streamed_score.release();
  }

  DEVICE void run() {
    while (next_tile()) {
      read_statistics();
      clear(dq);
      rings.resident_score.wait_full();
      rings.resident_value.wait_full();
      Cursor cursor(p, work);
#pragma unroll 1
      do run_step(step_at(cursor));
      while (cursor.advance(p));
      rings.resident_score.release();
      check_for_repair(p.scores.repair_flag, dq);
      write_through<ResidentValueTile>(rings.resident_value, 1 + warp / 4, [&](auto staging) {
        staging.store(d_query_map(p), first_row(), work.head, work.batch, dq, {scale(), scale()});
      });
    }
  }
};

KERNEL(THREADS, 1) jaxattn_attention_sm90_backward_dq(PARAMS(Params) p) { produce_and_consume<DqConsumer>(p); }
