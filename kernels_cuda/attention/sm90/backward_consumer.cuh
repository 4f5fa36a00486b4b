// What the consumers of Hopper's three backward kernels share: a step up to dS, and the writing of gradients.
#pragma once

#include "attention/sm90/backward.cuh"

// Whether S^T and dP^T come out of the tensor cores with -lse / scale and -delta already added.
constexpr bool FOLDS_TERMS = KV_IS_RESIDENT && PLAIN_WEIGHTS;
// These options need the registers of dP while they turn S into weights.
constexpr bool DP_STARTS_LATE = HAS_UNBOUNDED_SCORES || HAS_DROPOUT || HAS_MASK_MOD;

using Fragment = float[STEP_ROWS / 2];
using Rounded = u32[STEP_ROWS / 4];

// One block of one head. Making it starts loads, which the first product hides.
struct Step {
  Scores scores;
  BlockEntry entry;
  int head;
  BiasFragment<STEP_ROWS / 2, KV_IS_RESIDENT> bias;
  MaskFragment<STEP_ROWS / 2> kept;
};

// A warp that owns held rows 16 warp to 16 warp + 15.
struct Consumer {
  const Params& p;
  const int warp;
  Rings rings;
  Work work;
  RowStats held_terms[2];  // Of this thread's two rows, if they are queries.

  DEVICE Consumer(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE int first_row() const { return work.row + WARP_ROWS * warp; }
  DEVICE float scale() const { return Scores::scale_of(p.scores, work.batch); }

  DEVICE bool next_tile() {
    rings.work.wait_full();
    const Work w = rings.work.metadata();
    work = {warp_uniform(w.row),          warp_uniform(w.head), warp_uniform(w.batch), warp_uniform(w.steps),
            warp_uniform(w.first_member), w.seq.uniform(),      w.block_list.uniform()};
    rings.work.release();
    return work.steps > 0;
  }

  DEVICE Step step_at(const Cursor& cursor) const {
    const int head = KV_IS_RESIDENT ? work.first_member + cursor.member : work.head;
    return {Scores(p.scores, work.seq, work.batch, head), work.block_list.at(p.block_lists, cursor.stop), head};
  }

  DEVICE void start_scores(Fragment& s) const {
    start_with_term<0>(s, rings.held_score_tile(), rings.streamed_score_tile());
  }
  DEVICE void start_dp(Fragment& dp) const {
    rings.streamed_value.wait_full();
    start_with_term<1>(dp, rings.held_value_tile(), rings.streamed_value_tile());
  }

  // Between the start of the scores and the wait for them.
  DEVICE void approach(Step& step, bool with_bias = true) const {
    if (HAS_BLOCK_MASK) step.entry = step.entry.uniform();
    if (with_bias) step.scores.load_bias(step.bias, origin(step));
    step.kept.load(p.packed_mask, work.batch, step.head, origin(step));
  }

  // Once S has been waited for: gives the weights for dV, and leaves in `s` the factors for `compute_ds`.
  DEVICE void weigh(Step& step, Fragment& s, Fragment& weights) const {
    pin(s);
    if (PACKS_MASK && step.entry.kind.is_partial()) step.kept.hide(s, origin(step));
    if constexpr (FOLDS_TERMS) {
      // Keys past the last are zeros, but must be hidden all the same: exp(0 - lse) could overflow.
      step.scores.hide<HAS_LENGTHS>(s, origin(step), step.entry.kind);
#pragma unroll
      for (int i = 0; i < STEP_ROWS / 2; ++i) weights[i] = s[i] = fast_exp2(s[i] * p.scores.unit_log2);
    } else {
      step.scores.weigh(s, weights, step.bias, origin(step), step.entry.kind, [&](int i) { return terms(i); });
    }
  }

  // Once dP has been waited for.
  DEVICE void compute_ds(const Step& step, Rounded& ds, const Fragment& factors, Fragment& dp) const {
    const FragmentOrigin<KV_IS_RESIDENT> at = origin(step);
#pragma unroll
    for (int i = 0; i < STEP_ROWS / 2; ++i) {
      dp[i] = factors[i] * (FOLDS_TERMS ? dp[i] : step.scores.dropped(dp[i], at.query(i), at.key(i)) - terms(i).delta);
    }
    round_into(ds, dp);
    pin(ds);
  }

  // Stores this warp's rows of dK or dV.
  template <int WIDTH, typename Map, typename StagingType>
  DEVICE void write_gradient(const Map& map, float* parts, StagingType staging, const float (&x)[accumulators(WIDTH)],
                             float scale) const {
    check_for_repair(p.scores.repair_flag, x);
    if (p.parts == 1) return staging.store(map, first_row(), work.head, work.batch, x, {scale, scale});
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row() + lane_index() / 4 + 8 * r;
      if (row >= p.scores.mask.kv_len) continue;
      const u64 flat_row = (u64(work.batch) * p.scores.mask.kv_len + row) * p.schedule.heads + work.head;
      auto* to = reinterpret_cast<Vector<float, 2>*>(parts + flat_row * WIDTH) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < WIDTH / 8; ++i) to[4 * i] = {{x[4 * i + 2 * r] * scale, x[4 * i + 2 * r + 1] * scale}};
    }
    sync_warp();
  }

  // Lends `write` this warp's rows of a held tile as its staging, and then releases the tile.
  template <typename TileType, typename RingType, typename Write>
  DEVICE void write_through(RingType& ring, int warpgroup_barrier, Write write) {
    sync_named(warpgroup_barrier, WARPGROUP_THREADS);  // All of the warpgroup's products have finished reading it.
    write(Staging<TileType::PANELS, TileType::PANEL_BYTES>{ring.data() + warp * WARP_ROWS * ROW_BYTES});
    wait_stores_read();
    sync_warp();
    ring.release();
  }

 private:
  DEVICE FragmentOrigin<KV_IS_RESIDENT> origin(const Step& step) const {
    return {first_row(), step.entry.block * STEP_ROWS};
  }

  // Of the query of a fragment's element i.
  DEVICE RowStats terms(int i) const {
    if constexpr (!KV_IS_RESIDENT) return held_terms[i / 2 % 2];
    return load_shared<RowStats>(rings.statistics() + FragmentOrigin<true>{0, 0}.query(i) * sizeof(RowStats));
  }

  // One more wgmma adds a term to each column: its A has ones that pick half of that query's statistics. Loading the
  // terms into registers is 11 to 14% slower (H100, 4096 tokens), because the products keep shared memory busy.
  template <int TERM, typename Held, typename Streamed>
  DEVICE void start_with_term(Fragment& d, Held held, Streamed streamed) const {
    constexpr u32 TWO_ONES = 0x3f803f80;
    const u32 ones = lane_index() / 2 % 2 == TERM ? TWO_ONES : 0;
    u32 selector[4] = {ones, ones, 0, 0};
    if (FOLDS_TERMS) pin(selector);
    issue_mma(d, held.over_columns(warp / 4 * WARPGROUP_ROWS), streamed.over_columns());
    if constexpr (FOLDS_TERMS) {
      // Unswizzled rows of 16 bytes. The leading offset is zero, so columns 8 to 15 repeat the first eight.
      const u64 statistics = wgmma_descriptor<8 * sizeof(Statistics) / 16>((rings.statistics() & 0x3ffff) >> 4);
      Wgmma<bf16, STEP_ROWS>::from_registers<false>(d, selector, statistics, true);
    }
    wgmma_commit();
  }
};
