// The whole backward pass for widths up to 128, in five products a step. A tile is 128 keys; see backward.cuh.
//
//   warp 0        one thread claims tiles and loads
//   warps 1, 2    the adders, and
//   warp 3        the announcer, of dq_sum.cuh
//   warps 4..11   two warpgroups, each with dK and dV of 64 keys. They exchange dS through shared memory, and each
//                 multiplies all of it into a share of dQ.
//
// Barriers: those of backward.cuh and dq_sum.cuh; `full` for each of two dS buffers; named barriers 1 and 2 within a
// warpgroup, 3 and 4 between the two.
//
// Left alone, the warpgroups would meet at dS and then do their arithmetic at the same time, with the tensor cores
// idle. With DELAYS_DQ a step multiplies out the dS of the step before, so they need not meet. Where there are no
// registers for that, the second warpgroup starts its products only after the first has.
#include "attention/sm90/backward_consumer.cuh"
#include "attention/sm90/dq_sum.cuh"

static_assert(KV_IS_RESIDENT && RESIDENT_ROWS == 2 * WARPGROUP_ROWS);
static_assert(!STORES_DS || (!DELAYS_DQ && STEP_ROWS == WARPGROUP_ROWS));

// The two buffers need no `empty` barrier: a warp publishes one only when it has finished reading the other, and waits
// for all to have published before it writes the other again.
using DsTile = Tile<STEP_ROWS, RESIDENT_ROWS>;  // Queries by keys; each warpgroup writes one panel.
using DsRing = Ring<NewsRing, 2, DsTile::BYTES>;
using OutRegion = Region<DsRing, OUT_PANELS * RESIDENT_ROWS * ROW_BYTES>;

// One product is too short to hide a load from device memory, but a float32 bias has no registers to wait in.
constexpr bool LOADS_BIAS_AHEAD = HAS_BIAS && sizeof(Bias) == 2;

struct FusedConsumer : Consumer {
  using Share = float[SHARE_QUERIES / 2];
  static constexpr int OPENING_ORDER = 3, DQ_ORDER = 4;

  const int group = warp / 4;
  DsRing exchange;
  ShareBuffer share_buffer{group};
  decltype(Step::bias) next_bias;
  float dk[accumulators(HEAD_DIM)], dv[accumulators(VALUE_DIM)];

  DEVICE FusedConsumer(const Params& p, int warp) : Consumer(p, warp) {}

  DEVICE void follow(int barrier) const {
    if (!DELAYS_DQ) sync_named(barrier, 2 * WARPGROUP_THREADS, group == 1);
  }
  DEVICE void lead(int barrier) const {
    if (!DELAYS_DQ) arrive_named(barrier, 2 * WARPGROUP_THREADS, group == 0);
  }

  DEVICE void load_next_bias(const Cursor& cursor) {
    Step step = step_at(cursor);
    approach(step);
    next_bias = step.bias;
  }

  // Returns with S^T weighed and dP^T running.
  DEVICE void open(Step& step, Fragment& s, Fragment& weights, Fragment& dp) {
    rings.streamed_score.wait_full();
    follow(OPENING_ORDER);
    start_scores(s);
    if (!DP_STARTS_LATE) start_dp(dp);
    lead(OPENING_ORDER);
    approach(step, !LOADS_BIAS_AHEAD);
    if constexpr (LOADS_BIAS_AHEAD) step.bias = next_bias;
    wgmma_wait<DP_STARTS_LATE ? 0 : 1>();
    weigh(step, s, weights);
    if (DP_STARTS_LATE) start_dp(dp);
  }

  DEVICE void finish_dp(Fragment& dp, const Cursor& cursor) {
    pin(dp);
    rings.resident_value.release_if(cursor.is_last());
  }

  DEVICE void start_dv(Rounded& weights, bool keep) {
    start_accumulating(dv, weights, rings.streamed_value_tile().over_rows(), keep);
  }
  DEVICE void finish_dv(Rounded& weights) {
    pin(dv);
    pin(weights);
    rings.streamed_value.release();
  }
  DEVICE void start_dk(Rounded& ds, bool keep) {
    start_accumulating(dk, ds, rings.streamed_score_tile().over_rows(), keep);
  }
  DEVICE void finish_dk(Rounded& ds) {
    pin(dk);
    pin(ds);
    rings.streamed_score.release();
  }

  DEVICE void store_ds(const Rounded& ds) const { store_transposed(exchange.data() + group * DsTile::PANEL_BYTES, ds); }
  DEVICE void publish_ds() const {
    if (STORES_DS) wait_stores_read();
    fence_async_shared();
    sync_warp();
    exchange.full().arrive(lane_index() == 0);
  }
  DEVICE DsTile receive_ds() {
    const DsTile ds{exchange.data()};
    exchange.wait_full();
    exchange.advance();
    return ds;
  }

  // For the gradient of a bias. Each warp sends 16 queries of its warpgroup's keys.
  DEVICE void send_ds(DsTile ds, const Step& step) const {
    const int first = warp % 4 * WARP_ROWS;
    const Coordinates to = {work.row + group * PANEL_COLUMNS, step.entry.block * STEP_ROWS + first, step.head,
                            work.batch};
    if (elect_one()) {
      tma_store(p.d_scores, to, ds.address + group * DsTile::PANEL_BYTES + first * ROW_BYTES);
      commit_stores();
    }
    sync_warp();
  }

  // Starts this warpgroup's share of dQ^T = K^T dS^T.
  DEVICE void start_dq(Share& dq, DsTile ds) const {
    start_mma(dq, rings.held_score_tile().over_rows(share_panel(group)), ds.over_columns(share_row(group)));
  }
  DEVICE void hand_over(Share& dq, BlockEntry entry) {
    share_buffer.hand_over(dq, Turn::of(p, work, entry), scale(), p.scores.repair_flag);
  }

  DEVICE void run_step(const Cursor& cursor) {
    Step step = step_at(cursor);
    Fragment s, unrounded, dp;
    Rounded weights, ds;
    Share dq;
    open(step, s, unrounded, dp);
    round_into(weights, unrounded);
    start_dv(weights, true);
    wgmma_wait<1>();
    finish_dp(dp, cursor);
    compute_ds(step, ds, s, dp);
    store_ds(ds);
    start_dk(ds, true);
    publish_ds();
    wgmma_wait<1>();
    finish_dv(weights);
    const DsTile all_ds = receive_ds();
    follow(DQ_ORDER);
    start_dq(dq, all_ds);
    lead(DQ_ORDER);
    if constexpr (STORES_DS) send_ds(all_ds, step);
    wgmma_wait<1>();
    finish_dk(ds);
    if constexpr (LOADS_BIAS_AHEAD) {
      Cursor next = cursor;
      load_next_bias(next.advance(p) ? next : cursor);
    }
    wgmma_wait<0>();
    rings.resident_score.release_if(cursor.is_last());
    hand_over(dq, step.entry);
  }

  // Hands over the dQ of the step before, whose visit was `before`, and returns its own.
  template <bool FIRST>
  DEVICE BlockEntry run_delayed_step(const Cursor& cursor, BlockEntry before) {
    Step step = step_at(cursor);
    Fragment s, unrounded, dp;
    Rounded weights, ds;
    open(step, s, unrounded, dp);
    rings.streamed_score.finish_first(s);
    wgmma_wait<0>();
    finish_dp(dp, cursor);
    compute_ds(step, ds, s, dp);
    round_into(weights, unrounded);
    pin(weights);
    if constexpr (FIRST) {
      store_ds(ds);
      publish_ds();
      start_dv(weights, false);
      start_dk(ds, false);
    } else {
      Share dq;
      const DsTile ds_before = receive_ds();
      store_ds(ds);
      start_dq(dq, ds_before);
      start_dv(weights, true);
      start_dk(ds, true);
      wgmma_wait<2>();
      hand_over(dq, before);
      exchange.full().arrive(lane_index() == 0);  // Publishes dS, under hand_over's fence.
    }
    wgmma_wait<1>();
    finish_dv(weights);
    wgmma_wait<0>();
    finish_dk(ds);
    return step.entry;
  }

  DEVICE Staging<OUT_PANELS> staging() const {
    return {OutRegion::address() + warp * OUT_PANELS * WARP_ROWS * ROW_BYTES};
  }
  DEVICE void write_dv() const { write_gradient<VALUE_DIM>(p.d_value, p.d_value_partials, staging(), dv, 1.f); }
  DEVICE void write_dk() const { write_gradient<HEAD_DIM>(d_key_map(p), p.d_key_partials, staging(), dk, scale()); }

  DEVICE void run_tile() {
    Cursor cursor(p, work);
    if constexpr (LOADS_BIAS_AHEAD) load_next_bias(cursor);
#pragma unroll 1
    do run_step(cursor);  // A second copy of the step, even for the first, makes ptxas run out of registers.
    while (cursor.advance(p));
    write_dv();
    write_dk();
  }

  DEVICE void run_delayed_tile() {
    Cursor cursor(p, work);
    BlockEntry before = run_delayed_step<true>(cursor, {});
#pragma unroll 1
    while (cursor.advance(p)) before = run_delayed_step<false>(cursor, before);
    write_dv();
    Share dq;
    start_dq(dq, receive_ds());
    wgmma_wait<0>();
    rings.resident_score.release_if(true);
    write_dk();
    hand_over(dq, before);
  }

  DEVICE void run() {
    while (next_tile()) {
      clear(dk);
      clear(dv);
      rings.resident_score.wait_full();
      rings.resident_value.wait_full();
      if constexpr (DELAYS_DQ) {
        run_delayed_tile();
      } else {
        run_tile();
      }
      rings.resident_score.advance();
      rings.resident_value.advance();
    }
    wait_stores_read();  // Shared memory must outlive the last store.
  }
};

KERNEL(THREADS, 1) jaxattn_attention_sm90_backward_fused(PARAMS(Params) p) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    Rings::init(p, CONSUMER_WARPS + 2, CONSUMER_WARPS);
    DsRing::init(CONSUMER_WARPS, 1);
    init_dq_sum();
    fence_barrier_init();
  }
  sync_block();

  if (warp < 4) {
    shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
    if (!elect_one()) return;
    if (warp == 0) {
      produce<true>(p);
    } else if (warp < 3) {
      add_shares(p, warp - 1);
    } else {
      announce_additions();
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    FusedConsumer(p, warp - 4).run();
  }
}
