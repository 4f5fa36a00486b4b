// FlashAttention's forward pass with mma.sync, for large heads. panels.cuh says how the work is divided.
//
// The warps with the same m share their rows, so they combine their row maxima in each step and their row sums at the
// end. They meet at a barrier of their own, named barrier 1 + m.
#include "attention/sm80/softmax.cuh"
#include "attention/sm80_large_head/panels.cuh"

struct Params {
  Operands operands;
  Element* out;
  LseParams lse;
  WorkParams work;
};

using Pipeline = PanelPipeline<QueryBlock, false>;

// Combines a value for each row across the warps that share the rows. A panel's barrier always lies between two calls,
// which separates the reads of one call from the writes of the next.
struct RowReducer {
  using Floats = Vector<float, ScoreAccumulator::LANE_ROWS>;
  static constexpr int WARP_BYTES = 32 * sizeof(Floats), BYTES = WARPS_M * WARPS_N * WARP_BYTES;

  Warp warp;

  template <typename Combine>
  DEVICE void operator()(float (&x)[ScoreAccumulator::LANE_ROWS], Combine combine) const {
    const u32 first = shared_base() + Pipeline::BYTES + warp.m * WARPS_N * WARP_BYTES + lane_index() * sizeof(Floats);
    store_shared(first + warp.n * WARP_BYTES, Floats{{x[0], x[1], x[2], x[3]}});
    sync_named(1 + warp.m, 32 * WARPS_N);
#pragma unroll
    for (int n = 0; n < WARPS_N; ++n) {
      const Floats theirs = load_shared<Floats>(first + n * WARP_BYTES);
#pragma unroll
      for (int r = 0; r < ScoreAccumulator::LANE_ROWS; ++r) x[r] = n == 0 ? theirs.at[r] : combine(x[r], theirs.at[r]);
    }
  }
};
static_assert(Pipeline::BYTES + RowReducer::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

KERNEL(THREADS, 1) jaxattn_attention_sm80_large_head_forward(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Warp warp = Warp::own();
  BlockIterator iter = own.iterator();
  Pipeline pipeline(p.operands, own, iter, warp);

  Result out{warp.n};
  OnlineSoftmax<WARP_ROWS, RowReducer> softmax({warp});
  for (; !iter.done(); iter.advance()) {
    WarpScoreTile score_tile = score_tile_at(own, iter, warp);
    score_tile.load_bias();
    ScoreAccumulator s = pipeline.multiply<false>();
    softmax.step(score_tile, s, out);
    pipeline.accumulate(out, s);
  }

  const QueryBlock done = QueryBlock::own(p.work);
  softmax.finish(out, p.lse, done, warp.row(), warp.n == 0);
  check_each_for_repair(p.work.scores.repair_flag, out);
  out.store(done.rows<VALUE_DIM>(p.out).from(warp.row()));
}
