// The whole backward pass for head dims up to 128, in five GEMMs a step. A tile is 128 keys; see backward.cuh.
//
//   warp 0        the producer: one thread claims tiles and loads
//   warps 1, 2    the dQ writers of dq_sum.cuh
//   warp 3        the signaller of dq_sum.cuh
//   warps 4..11   two consumer warpgroups, each with dK and dV of 64 keys. They exchange dS through shared memory, and
//                 each computes half of the step's dQ from all of it.
//
// Barriers: those of backward.cuh and dq_sum.cuh; `full` for each of two dS buffers; named barriers 1 and 2 within a
// warpgroup, 3 and 4 between the two.
//
// Left alone, the warpgroups would sync at the dS exchange and then do their elementwise work at the same time, with
// the tensor cores idle. With DELAYS_DQ, a step runs the dQ GEMM on the previous step's dS, so they need not sync.
// Where there are no registers for that, the second warpgroup starts its GEMMs only after the first has.
#include "attention/captured/fused.cuh"
#include "attention/sm90/backward_consumer.cuh"
#include "attention/sm90/backward_producer.cuh"
#include "attention/sm90/dq_sum.cuh"

static_assert(KV_IS_RESIDENT && RESIDENT_ROWS == 2 * WARPGROUP_ROWS);
static_assert(READS == 0 || !DELAYS_DQ);
static_assert(!STORES_DS || STEP_ROWS == WARPGROUP_ROWS);

// The two buffers need no `empty` barrier: a warp publishes one only when it has finished reading the other, and waits
// for all to have published before it writes the other again.
using DsTile = Tile<STEP_ROWS, RESIDENT_ROWS>;  // dS is queries by keys; each warpgroup writes one panel.
using DsRing = Ring<SignalRing, 2, DsTile::BYTES>;
using OutRegion = Region<DsRing, OUT_PANELS * RESIDENT_ROWS * ROW_BYTES>;

// The bias is loaded a step ahead, because one GEMM is too short to hide a load from device memory. The kernels that
// delay dQ have registers to spare, so they load a step's entry, bias and mask as soon as the last step has used its
// own, and start dP early. The others load only a bias of 16 bits ahead, and only at the end of a step.
constexpr bool LOADS_STEP_AHEAD = HAS_BIAS && DELAYS_DQ;
constexpr bool LOADS_BIAS_AHEAD = HAS_BIAS && !DELAYS_DQ && sizeof(Bias) == 2;
constexpr bool DP_FOLLOWS_P = DP_STARTS_LATE && !DELAYS_DQ;
// This saves 8% where the gradients of captured arrays leave few registers, and otherwise costs 2% (H200).
constexpr bool SPLITS_FULL_BLOCKS = READS > 0 && HEAD_DIM > 64;

// The block and the query head of a step.
struct StepPlace {
  BlockEntry entry;
  int head;
};

struct FusedConsumer : Consumer {
  using DqPartial = float[PARTIAL_QUERIES / 2];
  // These named barriers order the two warpgroups' S GEMMs and dQ GEMMs: warpgroup 0 leads and warpgroup 1 follows.
  static constexpr int S_ORDER = 3, DQ_ORDER = 4;

  const int warpgroup = warp / 4;
  DsRing ds_ring;
  DqBuffer dq_buffer{warpgroup};
  decltype(Step::bias) next_bias;
  decltype(Step::mask_bits) next_mask_bits;
  BlockEntry next_entry;
  CapturedGradients captured;
  float dk[accumulators(HEAD_DIM)], dv[accumulators(VALUE_DIM)];

  DEVICE FusedConsumer(const Params& p, int warp) : Consumer(p, warp) {}

  DEVICE void follow(int barrier) const {
    if (!DELAYS_DQ) sync_named(barrier, 2 * WARPGROUP_THREADS, warpgroup == 1);
  }
  DEVICE void lead(int barrier) const {
    if (!DELAYS_DQ) arrive_named(barrier, 2 * WARPGROUP_THREADS, warpgroup == 0);
  }

  // Returns the next step's cursor or, at a tile's last step, this one.
  DEVICE Cursor following(const Cursor& cursor) const {
    Cursor next = cursor;
    return next.advance(p) ? next : cursor;
  }

  DEVICE void load_next_bias(const Cursor& cursor) {
    Step step = step_at(cursor);
    load_bias_and_mask(step);
    next_bias = step.bias;
  }
  DEVICE void load_ahead(Step next) {
    load_bias_and_mask(next);
    next_bias = next.bias, next_mask_bits = next.mask_bits, next_entry = next.entry;
  }

  // Returns with P^T computed and, unless DP_FOLLOWS_P, the dP^T GEMM running.
  DEVICE void begin_step(const Cursor& cursor, Step& step, Fragment& s, Fragment& probs, Fragment& dp) {
    const Step next = step_at(following(cursor));
    Fragment spare;
    Fragment& lse = DP_FOLLOWS_P ? dp : spare;  // ptxas would not share the registers by itself.
    rings.streamed_score.wait_full();
    follow(S_ORDER);
    start_scores(s, lse);
    if (!DP_FOLLOWS_P) start_dp(dp);
    lead(S_ORDER);
    if constexpr (LOADS_STEP_AHEAD) {
      step.bias = next_bias, step.mask_bits = next_mask_bits, step.entry = next_entry;
    } else {
      load_bias_and_mask(step, !LOADS_BIAS_AHEAD);
    }
    if constexpr (LOADS_BIAS_AHEAD) step.bias = next_bias;
    draw_dropout(step);
    wgmma_wait<DP_FOLLOWS_P ? 0 : 1>();
    compute_p<SPLITS_FULL_BLOCKS>(step, s, lse, probs);
    if constexpr (LOADS_STEP_AHEAD) load_ahead(next);
  }

  DEVICE void finish_dp(Fragment& dp, const Cursor& cursor) {
    pin(dp);
    rings.resident_value.release_if(cursor.is_last());
  }

  DEVICE void start_dv(RoundedFragment& probs, bool accumulate) {
    start_accumulating(dv, probs, rings.streamed_value_tile().over_rows(), accumulate);
  }
  DEVICE void finish_dv(RoundedFragment& probs) {
    pin(dv);
    pin(probs);
    rings.streamed_value.release();
  }
  DEVICE void start_dk(RoundedFragment& ds, bool accumulate) {
    start_accumulating(dk, ds, rings.streamed_score_tile().over_rows(), accumulate);
  }
  DEVICE void finish_dk(RoundedFragment& ds) {
    pin(dk);
    pin(ds);
    rings.streamed_score.release();
  }

  DEVICE void store_ds(const RoundedFragment& ds) const {
    store_transposed(ds_ring.data() + warpgroup * DsTile::PANEL_BYTES, ds);
  }
  DEVICE void publish_ds() const {
    if (STORES_DS) wait_stores_read();
    fence_async_shared();
    sync_warp();
    ds_ring.full().arrive(lane_index() == 0);
  }
  DEVICE DsTile receive_ds() {
    const DsTile ds{ds_ring.data()};
    ds_ring.wait_full();
    ds_ring.advance();
    return ds;
  }

  // Writes dS out for the gradient of a bias. Each warp stores 16 queries by its warpgroup's keys.
  DEVICE void write_ds_to_global(DsTile ds, StepPlace place) const {
    const int first = warp % 4 * WARP_ROWS;
    const Coordinates to = {work.row + warpgroup * PANEL_COLUMNS, place.entry.block * STEP_ROWS + first, place.head,
                            work.batch};
    if (elect_one()) {
      tma_store(p.d_scores, to, ds.address + warpgroup * DsTile::PANEL_BYTES + first * ROW_BYTES);
      commit_stores();
    }
    sync_warp();
  }

  // Starts this warpgroup's half of dQ^T = K^T dS^T.
  DEVICE void start_dq(DqPartial& dq, DsTile ds) const {
    start_mma(dq, rings.resident_score_tile().over_rows(partial_panel(warpgroup)),
              ds.over_columns(partial_row(warpgroup)));
  }
  DEVICE void hand_over(DqPartial& dq, BlockEntry entry) {
    dq_buffer.hand_over(dq, Turn::of(p, work, entry), scale(), p.scores.repair_flag);
  }

  DEVICE void run_step(const Cursor& cursor) {
    Step step = step_at(cursor);
    Fragment s, unrounded, dp;
    RoundedFragment probs, ds;
    DqPartial dq;
    begin_step(cursor, step, s, unrounded, dp);
    round_into(probs, unrounded);
    if (SPREADS_LSE) pin(probs);  // There are no registers to keep P unrounded too.
    if (DP_FOLLOWS_P) start_dp(dp);
    start_dv(probs, true);
    if constexpr (READS > 0) captured.note_hidden(*this, step, s);
    wgmma_wait<1>();
    finish_dp(dp, cursor);
    compute_ds(step, ds, s, dp);
    store_ds(ds);
    start_dk(ds, true);
    publish_ds();
    wgmma_wait<1>();
    finish_dv(probs);
    if constexpr (READS > 0) captured.add(*this, cursor, step, dp, staging());
    const DsTile all_ds = receive_ds();
    follow(DQ_ORDER);
    start_dq(dq, all_ds);
    lead(DQ_ORDER);
    if constexpr (STORES_DS) write_ds_to_global(all_ds, {step.entry, step.head});
    wgmma_wait<1>();
    finish_dk(ds);
    if constexpr (LOADS_BIAS_AHEAD) load_next_bias(following(cursor));
    wgmma_wait<0>();
    rings.resident_score.release_if(cursor.is_last());
    hand_over(dq, step.entry);
  }

  // Runs a step with DELAYS_DQ. It hands over the dQ of the step at `previous`, and returns its own place.
  template <bool FIRST>
  DEVICE StepPlace run_delayed_step(const Cursor& cursor, StepPlace previous) {
    Step step = step_at(cursor);
    Fragment s, unrounded, dp;
    RoundedFragment probs, ds;
    begin_step(cursor, step, s, unrounded, dp);
    rings.streamed_score.finish_first(s);
    wgmma_wait<0>();
    finish_dp(dp, cursor);
    compute_ds(step, ds, s, dp);
    round_into(probs, unrounded);
    pin(probs);
    if constexpr (FIRST) {
      store_ds(ds);
      publish_ds();
      start_dv(probs, false);
      start_dk(ds, false);
    } else {
      DqPartial dq;
      const DsTile previous_ds = receive_ds();
      store_ds(ds);
      start_dq(dq, previous_ds);
      start_dv(probs, true);
      start_dk(ds, true);
      if constexpr (STORES_DS) write_ds_to_global(previous_ds, previous);
      wgmma_wait<2>();
      hand_over(dq, previous.entry);
      if constexpr (STORES_DS) {
        wait_stores_read();
        sync_warp();
      }
      ds_ring.full().arrive(lane_index() == 0);  // This publishes dS; hand_over has already fenced it.
    }
    wgmma_wait<1>();
    finish_dv(probs);
    wgmma_wait<0>();
    finish_dk(ds);
    return {step.entry, step.head};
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
    StepPlace previous = run_delayed_step<true>(cursor, {});
#pragma unroll 1
    while (cursor.advance(p)) previous = run_delayed_step<false>(cursor, previous);
    write_dv();
    DqPartial dq;
    const DsTile last_ds = receive_ds();
    start_dq(dq, last_ds);
    if constexpr (STORES_DS) write_ds_to_global(last_ds, previous);
    wgmma_wait<0>();
    rings.resident_score.release_if(true);
    write_dk();
    hand_over(dq, previous.entry);
  }

  DEVICE void run() {
    while (next_tile()) {
      if constexpr (LOADS_STEP_AHEAD) load_ahead(step_at(Cursor(p, work)));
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
      write_dq_partials(p, warp - 1);
    } else {
      signal_additions();
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    FusedConsumer(p, warp - 4).run();
  }
}
