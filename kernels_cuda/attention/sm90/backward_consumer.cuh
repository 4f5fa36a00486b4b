// What the consumers of Hopper's backward kernels share: a step up to dS, and the epilogue that writes gradients.
#pragma once

#include "attention/dropout_fragment.cuh"
#include "attention/sm90/backward.cuh"

// Where Q is streamed, its statistics reach the registers through the tensor cores. Loading them is 11 to 14% slower
// (H100, 4096 tokens), because the GEMMs keep shared memory busy. dP^T then comes with -delta already added.
constexpr bool STATS_COME_BY_MMA = KV_IS_RESIDENT && !HAS_DROPOUT;
// S^T comes with -lse / scale added too, unless an option must first transform it. Then the lse fills an accumulator.
constexpr bool ADDS_LSE = STATS_COME_BY_MMA && !TRANSFORMS_QK, SPREADS_LSE = STATS_COME_BY_MMA && TRANSFORMS_QK;
// With these options the dP GEMM starts only after P is computed, because they need its registers until then.
constexpr bool DP_STARTS_LATE = HAS_UNBOUNDED_SCORES || HAS_DROPOUT || HAS_MASK_MOD || SPREADS_LSE;

using Fragment = float[STEP_ROWS / 2];
using RoundedFragment = u32[STEP_ROWS / 4];

// One block of one head. Constructing it starts loads, whose latency the first GEMM hides.
struct Step {
  Scores scores;
  BlockEntry entry;
  int head;
  BiasFragment<STEP_ROWS / 2, KV_IS_RESIDENT> bias;
  MaskFragment<STEP_ROWS / 2> mask_bits;
  DropoutFragment<STEP_ROWS / 2> dropout;
};

// A consumer warp, which owns resident rows 16 warp to 16 warp + 15.
struct Consumer {
  const Params& p;
  const int warp;
  Rings rings;
  Work work;
  RowStats resident_stats[2];  // The statistics of this thread's two rows, if Q is resident.
  HeadTerms first_terms;       // Those of the tile's first query head, which without GQA is its only one.

  DEVICE Consumer(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE int first_row() const { return work.row + WARP_ROWS * warp; }
  DEVICE float scale() const { return HeadTerms::scale_of(p.scores, work.batch); }

  DEVICE bool next_tile() {
    rings.work.wait_full();
    const Work w = rings.work.metadata();
    work = {warp_uniform(w.row),
            warp_uniform(w.head),
            warp_uniform(w.batch),
            warp_uniform(w.steps),
            warp_uniform(w.first_streamed_head),
            w.seq.uniform(),
            w.block_list.uniform()};
    rings.work.release();
    if (work.steps > 0) first_terms = HeadTerms::of(p.scores, work.batch, head_at(0));
    return work.steps > 0;
  }

  DEVICE int head_at(int head_in_split) const {
    return KV_IS_RESIDENT ? work.first_streamed_head + head_in_split : work.head;
  }

  DEVICE Step step_at(const Cursor& cursor) const {
    const int head = head_at(cursor.head_in_split);
    const HeadTerms terms = cursor.head_in_split == 0 ? first_terms : HeadTerms::of(p.scores, work.batch, head);
    return {Scores(p.scores, work.seq, work.batch, head, terms), work.block_list.at(p.block_lists, cursor.index), head};
  }

  // Passes over a step if the block table hides all of it from this warpgroup, and returns whether it did.
  DEVICE bool skip_if_hidden(Step& step) {
    if constexpr (!HAS_BLOCK_MASK || STEP_ROWS > WARPGROUP_ROWS) return false;
    step.entry = step.entry.uniform();
    const int resident = first_row(), streamed = step.entry.block * STEP_ROWS;
    if (!step.entry.kind.hides_quadrant(KV_IS_RESIDENT ? streamed : resident, KV_IS_RESIDENT ? resident : streamed))
      return false;
    rings.streamed_score.wait_full();
    rings.streamed_score.release();
    rings.streamed_value.wait_full();
    rings.streamed_value.release();
    return true;
  }

  // With SPREADS_LSE, `lse` gets each query's lse, or in a thread's second row its lse_lo if the scores are unbounded.
  // If either row went unused, ptxas would serialise the wgmmas.
  DEVICE void start_scores(Fragment& s, Fragment& lse) const {
    const auto resident = rings.resident_score_tile().over_columns(own_rows());
    if constexpr (SPREADS_LSE) {
      constexpr u32 SECOND = HAS_UNBOUNDED_SCORES ? PackedStats::LSE_LO : PackedStats::LSE;
      u32 selector[4] = {PackedStats::selector(PackedStats::LSE), PackedStats::selector(SECOND), 0, 0};
      pin(selector);
      pin(lse);
      issue_mma(s, resident, rings.streamed_score_tile().over_columns());
      issue_stats(lse, selector, false);
      wgmma_commit();
    } else {
      start_with_addend<ADDS_LSE ? PackedStats::LSE : 0>(s, resident, rings.streamed_score_tile());
    }
  }
  DEVICE void start_dp(Fragment& dp) const {
    const auto resident = rings.resident_value_tile().over_columns(own_rows());
    rings.streamed_value.wait_full();
    start_with_addend<STATS_COME_BY_MMA ? PackedStats::MINUS_DELTA : 0>(dp, resident, rings.streamed_value_tile());
  }

  // Call this between starting the S GEMM and waiting for it, so that the GEMM hides the loads.
  DEVICE void load_bias_and_mask(Step& step, bool with_bias = true) const {
    if (HAS_PREPASS) step.entry = step.entry.uniform();
    if (with_bias) step.scores.load_bias(step.bias, origin(step));
    step.mask_bits.load(p.packed_mask, work.batch, step.head, origin(step));
  }

  // Call this too while a GEMM runs.
  DEVICE void draw_dropout(Step& step) const { step.dropout.draw(step.scores, origin(step), rings.streamed_score); }

  // Computes P for the dV GEMM, and leaves in `s` the factors for `compute_ds`. The S GEMM must have been waited for.
  // With SPLITS_FULL_BLOCKS, blocks that hide nothing have their own copy of the code.
  template <bool SPLITS_FULL_BLOCKS = false>
  DEVICE void compute_p(Step& step, Fragment& s, Fragment& lse, Fragment& probs) const {
    pin(s);
    if constexpr (SPREADS_LSE) pin(lse);
    if (PACKS_MASK && step.entry.kind.is_partial()) step.mask_bits.hide(s, origin(step));
    if constexpr (ADDS_LSE) {
      // Keys past the last are zeros, but must be masked all the same: exp(0 - lse) could overflow.
      step.scores.hide<HAS_LENGTHS>(s, origin(step), step.entry.kind);
#pragma unroll
      for (int i = 0; i < STEP_ROWS / 2; ++i) probs[i] = s[i] = fast_exp2(s[i] * p.scores.unit_log2);
    } else {
      const auto stats_of = [&](int i) {
        return !SPREADS_LSE ? row_stats_at(i) : RowStats{lse[HAS_UNBOUNDED_SCORES ? i & ~2 : i], lse[i | 2]};
      };
      if (SPLITS_FULL_BLOCKS && !step.scores.hides_any<STEP_ROWS / 2>(origin(step), step.entry.kind)) {
        step.scores.recompute_probs<true, false>(s, probs, step.bias, origin(step), step.entry.kind, stats_of);
      } else {
        step.scores.recompute_probs(s, probs, step.bias, origin(step), step.entry.kind, stats_of);
      }
#pragma unroll
      for (int i = 0; i < STEP_ROWS / 2; ++i) probs[i] *= step.dropout.gain(i, step.scores);
      step.dropout.settle();
      if constexpr (SPREADS_LSE) pin(s);  // The registers of the lse must be free before the next GEMM starts.
    }
  }

  // Runs a step up to `compute_p`. It returns with the dP GEMM running, unless DP_STARTS_LATE.
  DEVICE void recompute_p(Step& step, Fragment& s, Fragment& dp, Fragment& probs) const {
    rings.streamed_score.wait_full();
    start_scores(s, dp);
    if (!DP_STARTS_LATE) start_dp(dp);
    load_bias_and_mask(step);
    draw_dropout(step);
    wgmma_wait<DP_STARTS_LATE ? 0 : 1>();
    compute_p(step, s, dp, probs);
  }

  // Computes dS = factors (dP - delta) and rounds it. The dP GEMM must have been waited for.
  DEVICE void compute_ds(const Step& step, RoundedFragment& ds, const Fragment& factors, Fragment& dp) const {
#pragma unroll
    for (int i = 0; i < STEP_ROWS / 2; ++i) {
      dp[i] =
          factors[i] * (STATS_COME_BY_MMA ? dp[i] : dp[i] * step.dropout.gain(i, step.scores) - row_stats_at(i).delta);
    }
    round_into(ds, dp);
    pin(ds);
  }

  // Stores this warp's rows of dK or dV: rounded, or as float32 partials if there are several GQA splits.
  template <int WIDTH, typename Map, typename StagingType>
  DEVICE void write_gradient(const Map& map, float* partials, StagingType staging,
                             const float (&x)[accumulators(WIDTH)], float scale) const {
    check_for_repair(p.scores.repair_flag, x);
    if (p.splits == 1) return staging.store(map, first_row(), work.head, work.batch, x, {scale, scale});
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row() + lane_index() / 4 + 8 * r;
      if (row >= p.scores.mask.kv_len) continue;
      const u64 flat_row = (u64(work.batch) * p.scores.mask.kv_len + row) * p.schedule.heads + work.head;
      auto* to = reinterpret_cast<Vector<float, 2>*>(partials + flat_row * WIDTH) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < WIDTH / 8; ++i) to[4 * i] = {{x[4 * i + 2 * r] * scale, x[4 * i + 2 * r + 1] * scale}};
    }
    sync_warp();
  }

  // Lends `write` this warp's rows of a resident tile as its staging buffer, and then releases the tile.
  template <typename TileType, typename RingType, typename Write>
  DEVICE void write_through(RingType& ring, int warpgroup_barrier, Write write) {
    sync_named(warpgroup_barrier, WARPGROUP_THREADS);  // The whole warpgroup's GEMMs must be done with the tile.
    write(Staging<TileType::PANELS, TileType::PANEL_BYTES>{ring.data() + warp * WARP_ROWS * ROW_BYTES});
    wait_stores_read();
    sync_warp();
    ring.release();
  }

 private:
  // Where the warpgroup's rows start in the resident tiles. They are read from shared memory in every step. Keeping
  // them in registers saves 1%, but where they are as wide as dS, the ptxas of CUDA 13.0 overwrites them with it.
  DEVICE int own_rows() const { return RESIDENT_ROWS == WARPGROUP_ROWS ? 0 : warp / 4 * WARPGROUP_ROWS; }

  DEVICE FragmentOrigin<KV_IS_RESIDENT> origin(const Step& step) const {
    return {first_row(), step.entry.block * STEP_ROWS};
  }

  // Returns the statistics of the query to which a fragment's element i belongs.
  DEVICE RowStats row_stats_at(int i) const {
    if constexpr (!KV_IS_RESIDENT) return resident_stats[i / 2 % 2];
    return load_shared<RowStats>(rings.statistics() + FragmentOrigin<true>{0, 0}.query(i) * sizeof(RowStats));
  }

  // Issues the wgmma that gives each column of `d` those parts of its query's PackedStats that `selector` has ones for.
  DEVICE void issue_stats(Fragment& d, const u32 (&selector)[4], bool accumulate) const {
    // The B operand is unswizzled rows of 16 bytes. Its leading offset is zero, so columns 8 to 15 repeat 0 to 7.
    const u64 statistics = wgmma_descriptor<8 * sizeof(PackedStats) / 16>((rings.statistics() & 0x3ffff) >> 4);
    Wgmma<bf16, STEP_ROWS>::from_registers<false>(d, selector, statistics, accumulate);
  }

  // Starts the S or dP GEMM, and adds these PARTS of the statistics to it.
  template <u32 PARTS, typename Resident, typename Streamed>
  DEVICE void start_with_addend(Fragment& d, const Resident& resident, Streamed streamed) const {
    // A plain softmax has no lse_lo, and selecting those zeros too makes both halves of the register alike.
    const u32 ones = PackedStats::selector(IS_PLAIN_SOFTMAX ? PARTS | PARTS << 1 : PARTS);
    u32 selector[4] = {ones, ones, 0, 0};
    if (PARTS) pin(selector);
    issue_mma(d, resident, streamed.over_columns());
    if constexpr (PARTS != 0) issue_stats(d, selector, true);
    wgmma_commit();
  }
};
