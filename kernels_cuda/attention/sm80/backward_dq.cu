// The first kernel of FlashAttention's backward pass with mma.sync: dQ.
//
// Work is divided as in forward.cu. Each step adds dS K to dQ, where
//   dS = P * (dP - delta),   dP = dO V^T,   delta = rowsum(dO * O) - d_lse.
// The kernel also saves the row statistics for backward_dkv.cu and, with STORES_DS, writes dS for the gradient of a
// bias.
#include "attention/sm80/kv_loader.cuh"
#include "attention/sm80/saved_stats.cuh"
#include "attention/sm80/score_tile.cuh"

struct Params {
  const Element *query, *key, *value, *d_out;
  Element* d_query;
  Element* d_scores;  // With STORES_DS: [batch, heads, q_len, kv_len rounded up to whole blocks]
  StatsParams stats;
  WorkParams work;
};

using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
using DOutTile = LoadedTile<BLOCK_Q, VALUE_DIM>;
// V is loaded first, because a step needs it only for its first GEMM, and needs K for the other two.
using Loader = KvLoader<VALUE_DIM, HEAD_DIM>;
using ScoreAccumulator = Accumulator<WARP_ROWS, BLOCK_KV>;
static_assert(QueryTile::BYTES + DOutTile::BYTES + Loader::BYTES == SHARED_BYTES,
              "the planner counts shared memory differently");

// Returns the warp's rows of dS, from a block of keys on.
DEVICE Rows<Element, BLOCK_KV> ds_rows(const Params& p, const QueryBlock& own, int warp_row, int block) {
  const MaskParams& sizes = p.work.scores.mask;
  const i64 stride = round_up(sizes.kv_len, BLOCK_KV), flat_head = i64(own.batch) * p.work.scores.heads + own.head;
  const Rows<Element, BLOCK_KV> all = {p.d_scores + flat_head * sizes.q_len * stride + block * BLOCK_KV, stride,
                                       sizes.q_len};
  return all.from(own.first_row + warp_row);
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_sm80_backward_dq(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Scores scores = own.scores(own.head);
  const int warp_row = warp_uniform(thread_index() / 32) * WARP_ROWS;

  const QueryTile q{shared_base()};
  const DOutTile d_out{q.end()};
  q.load(own.resident<HEAD_DIM>(p.query));
  d_out.load(own.resident<VALUE_DIM>(p.d_out));
  Loader loader(d_out.end(), own, p.value, p.key);
  await_tiles(q, d_out);

  SavedStats stats[ScoreAccumulator::LANE_ROWS];
#pragma unroll
  for (int r = 0; r < ScoreAccumulator::LANE_ROWS; ++r) {
    stats[r] = compute_stats(p.stats, own, warp_row + lane_row() + 8 * r,
                             [&](int row, int chunk) { return load_shared<Chunk>(d_out.at(row, chunk)); });
  }
#pragma unroll
  for (int r = 0; r < ScoreAccumulator::LANE_ROWS; ++r)
    save_stats(p.stats, own, warp_row + lane_row() + 8 * r, stats[r]);

  Accumulator<WARP_ROWS, QueryTile::COLUMNS> d_query{};
  for (int index = loader.indices().begin; index < loader.indices().end; ++index) {
    const BlockEntry entry = loader.entry(index);
    ScoreTile<WARP_ROWS, BLOCK_KV, false> score_tile(scores, own.first_row + warp_row, entry.block * BLOCK_KV,
                                                     entry.kind);
    score_tile.load_bias();
    ScoreAccumulator d_scores{}, factors{};
    mma_transposed(d_scores, d_out.unhoisted(index), warp_row, loader.await_first(index));
    const auto k = loader.await_second(index);
    mma_transposed(factors, q.unhoisted(index), warp_row, k);
    score_tile.recompute_probs(factors, [&](int r, int) { return stats[r].row_stats(); });
    d_scores.for_each(
        [&](float& x, int r, int c) { x = factors(r, c) * (score_tile.dropped(x, r, c) + stats[r].minus_delta); });
    if constexpr (STORES_DS) d_scores.store(ds_rows(p, own, warp_row, entry.block));
    mma(d_query, OperandA<WARP_ROWS, BLOCK_KV>::of(d_scores), k);
  }

  const QueryBlock done = QueryBlock::own(p.work);
  const float scale = HeadTerms::scale_of(p.work.scores, done.batch);
  d_query.for_each([&](float& x, int, int) { x *= scale; });
  check_each_for_repair(p.work.scores.repair_flag, d_query);
  d_query.store(done.rows<HEAD_DIM>(p.d_query).from(first_warp_row()));
}
