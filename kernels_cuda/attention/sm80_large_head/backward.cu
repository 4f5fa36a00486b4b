// One gradient of FlashAttention's backward pass with mma.sync, for large heads, where the registers fit only one.
// panels.cuh says how the work is divided. The backward pass launches the kernel three times:
//
//   gradient   KV_IS_RESIDENT   IS_DV   GEMMs
//   dQ         no               no      S, dP, dS K; it runs first, and saves the row statistics
//   dK         yes              no      S^T, dP^T, dS^T Q
//   dV         yes              yes     S^T, P^T dO
#include "attention/sm80_large_head/panels.cuh"

struct Params {
  Operands operands;
  Element* gradient;
  float* gradient_partials;  // This is written instead if there are several GQA splits.
  StatsParams stats;         // Only the launch for dQ reads this.
  WorkParams work;
};

using BlockStats = StatsTile<BLOCK_Q>;

// Computes the block's row statistics, one query for each quad, and stores them in global and shared memory. The first
// panel's barrier comes before any thread reads them.
DEVICE void prepare_stats(const Params& p, const QueryBlock& own, BlockStats stats_tile) {
  static_assert(KV_IS_RESIDENT || THREADS == 4 * BLOCK_Q);
  const int own_query = floor_div(thread_index(), 4);
  const SavedStats stats = compute_stats(p.stats, own, own_query, [&](int row, int chunk) {
    Chunk x = reinterpret_cast<const Chunk*>(own.rows<VALUE_DIM>(p.operands.resident_dp).row(row))[chunk];
#pragma unroll
    for (int i = 0; i < 4; ++i) x.at[i] = IS_TF32 ? round_tf32(float_of(x.at[i])) : x.at[i];
    return x;
  });
  save_stats(p.stats, own, own_query, stats);
  if (lane_column() == 0) stats_tile.store(own_query, stats);
}

template <typename Own>
DEVICE void run(const Params& p) {
  using Pipeline = PanelPipeline<Own, !IS_DV>;
  static_assert(Pipeline::BYTES + BlockStats::BYTES == SHARED_BYTES, "the planner counts shared memory differently");
  const Own own = Own::own(p.work);
  const Warp warp = Warp::own();
  BlockIterator iter = own.iterator();
  Pipeline pipeline(p.operands, own, iter, warp);

  const BlockStats stats_tile{shared_base() + Pipeline::BYTES};
  if constexpr (is_same<Own, QueryBlock>) prepare_stats(p, own, stats_tile);
  const auto stats = [&](int r, int c) {
    return KV_IS_RESIDENT ? stats_tile.from(warp.column()).of_column(c) : stats_tile.from(warp.row()).of_row(r);
  };

  Result gradient{warp.n};
  for (; !iter.done(); iter.advance()) {
    WarpScoreTile score_tile = score_tile_at(own, iter, warp);
    score_tile.load_bias();
    ScoreAccumulator factors = pipeline.template multiply<false>();
    // The A operand of the result GEMM is P for dV, and dS for dQ and dK.
    ScoreAccumulator operand =
        score_tile.recompute_probs(factors, [&](int r, int c) { return stats(r, c).row_stats(); });
    if constexpr (!IS_DV) {
      operand = pipeline.template multiply<true>();
      operand.for_each(
          [&](float& x, int r, int c) { x = factors(r, c) * (score_tile.dropped(x, r, c) + stats(r, c).minus_delta); });
    }
    pipeline.accumulate(gradient, operand);
  }

  const Own done = Own::own(p.work);
  const float scale = IS_DV ? 1.f : HeadTerms::scale_of(p.work.scores, done.batch);
  gradient.for_each([&](float& x, int, int) { x *= scale; });
  if constexpr (is_same<Own, QueryBlock>) {
    check_each_for_repair(p.work.scores.repair_flag, gradient);
    gradient.store(done.template rows<RESULT_DIM>(p.gradient).from(warp.row()));
  } else {
    done.template store<RESULT_DIM>(gradient, warp.row(), p.gradient, p.gradient_partials);
  }
}

KERNEL(THREADS, 1) jaxattn_attention_sm80_large_head_backward(PARAMS(Params) p) {
  if constexpr (KV_IS_RESIDENT) {
    run<KeyBlock>(p);
  } else {
    run<QueryBlock>(p);
  }
}
