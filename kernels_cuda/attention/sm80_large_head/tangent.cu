// The tangent pass with mma.sync, for large heads. attention/tangent.cuh gives the formulas, and panels.cuh says how
// the work is divided. dQ K^T + Q dK^T takes the place of dP, and there are two result GEMMs, W V and P dV.
#include "attention/sm80/tangent_tile.cuh"
#include "attention/sm80_large_head/panels.cuh"

struct Params {
  Operands operands, second_operands;
  Element* d_out;
  TangentParams tangents;
  WorkParams work;
};

using Pipeline = PanelPipeline<QueryBlock, HAS_D_QUERY + HAS_D_KEY, HEAD_DIM, 1 + HAS_D_VALUE>;
using Reducer = RowReducer<Pipeline::BYTES>;
static_assert(Pipeline::BYTES + Reducer::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

KERNEL(THREADS, 1) jaxattn_attention_sm80_large_head_tangent(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Warp warp = Warp::own();
  BlockIterator iter = own.iterator();
  Pipeline pipeline(p.operands, own, iter, warp, &p.second_operands);
  TangentTile<WARP_ROWS, WARP_COLUMNS> tile(WarpQueries(p.tangents, own, warp.row()));

  Result d_out{warp.n};
  for (; !iter.done(); iter.advance()) {
    const BlockEntry entry = HAS_PREPASS ? iter.entry(p.work).uniform() : iter.entry(p.work);
    const int first_key = entry.block * BLOCK_KV + warp.column();
    ScoreAccumulator s = pipeline.multiply<false>();
    tile.load_bias(first_key);
    ScoreAccumulator d_s = pipeline.multiply<true>();
    tile.evaluate(s, d_s, first_key, entry.kind);
    pipeline.accumulate(d_out, d_s);
    if constexpr (HAS_D_VALUE) pipeline.accumulate(d_out, s, 1);
  }

#pragma unroll
  for (auto& rows : tile.rows) {
    sync_block();
    Reducer{warp}(rows.sums, [](float a, float b) { return a + b; });
  }
  const QueryBlock done = QueryBlock::own(p.work);
  const WarpQueries done_queries(p.tangents, done, warp.row());
  tile.finish_rows(done_queries, warp.n == 0);
#pragma unroll
  for (int i = 0; i < Result::FRAGMENTS; ++i)
    tile.finish(done_queries, d_out.fragments[i], i * PANEL_COLUMNS + warp.n * MMA_K);
  check_each_for_repair(p.work.scores.repair_flag, d_out);
  d_out.store(done.rows<VALUE_DIM>(p.d_out).from(warp.row()));
}
