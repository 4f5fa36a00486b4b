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
using Reducer = RowReducer<Pipeline::BYTES>;
static_assert(Pipeline::BYTES + Reducer::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

KERNEL(THREADS, 1) jaxattn_attention_sm80_large_head_forward(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Warp warp = Warp::own();
  BlockIterator iter = own.iterator();
  Pipeline pipeline(p.operands, own, iter, warp);

  Result out{warp.n};
  OnlineSoftmax<WARP_ROWS, Reducer> softmax({warp});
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
