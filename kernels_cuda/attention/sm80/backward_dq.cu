// The first half of attention's backward pass with mma.sync: the queries' gradient.
//
// Work is divided as in the forward pass. With P the weights, each step adds dS K to dQ, where
//   dS = P (dO V^T - delta),   delta = rowsum(dO O) - d_lse.
// The kernel also saves each row's terms for backward_dkv.cu.
#include "attention/sm80/kv_loader.cuh"
#include "attention/sm80/saved_stats.cuh"
#include "attention/sm80/score_tile.cuh"

struct Params {
  const Element *query, *key, *value, *d_out;
  Element* d_query;
  TermsParams terms;
  WorkParams work;
};

using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
using CotangentTile = LoadedTile<BLOCK_Q, VALUE_DIM>;
using Stream = KeyStream<VALUE_DIM, HEAD_DIM>;  // Values come first, since a step both goes on and ends with the keys.
using Products = Accumulator<WARP_ROWS, BLOCK_KV>;
static_assert(QueryTile::BYTES + CotangentTile::BYTES + Stream::BYTES == SHARED_BYTES,
              "the planner counts shared memory differently");

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_sm80_backward_dq(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Scores scores = own.scores(own.head);
  const int warp_row = warp_uniform(thread_index() / 32) * WARP_ROWS;

  const QueryTile q{shared_base()};
  const CotangentTile d_out{q.end()};
  q.load(own.held<HEAD_DIM>(p.query));
  d_out.load(own.held<VALUE_DIM>(p.d_out));
  Stream stream(d_out.end(), own, p.value, p.key);
  await_tiles(q, d_out);

  SavedTerms terms[Products::LANE_ROWS];
#pragma unroll
  for (int r = 0; r < Products::LANE_ROWS; ++r) {
    terms[r] = compute_terms(p.terms, own, warp_row + lane_row() + 8 * r,
                             [&](int row, int chunk) { return load_shared<Chunk>(d_out.at(row, chunk)); });
  }
#pragma unroll
  for (int r = 0; r < Products::LANE_ROWS; ++r) save_terms(p.terms, own, warp_row + lane_row() + 8 * r, terms[r]);

  Accumulator<WARP_ROWS, QueryTile::COLUMNS> d_query{};
  for (int stop = stream.indices().begin; stop < stream.indices().end; ++stop) {
    const BlockEntry entry = stream.entry(stop);
    ScorePatch<WARP_ROWS, BLOCK_KV, false> patch(scores, own.first_row + warp_row, entry.block * BLOCK_KV, entry.kind);
    patch.load_bias();
    Products d_scores{}, factors{};
    mma_transposed(d_scores, d_out.during(stop), warp_row, stream.await_first(stop));
    const auto k = stream.await_second(stop);
    mma_transposed(factors, q.during(stop), warp_row, k);
    patch.weigh(factors, [&](int r, int) { return terms[r].row_terms(); });
    d_scores.for_each(
        [&](float& x, int r, int c) { x = factors(r, c) * (patch.dropped(x, r, c) + terms[r].minus_delta); });
    mma(d_query, OperandA<WARP_ROWS, BLOCK_KV>::of(d_scores), k);
  }

  const QueryBlock done = QueryBlock::own(p.work);
  const float scale = Scores::scale_of(p.work.scores, done.batch);
  d_query.for_each([&](float& x, int, int) { x *= scale; });
  check_each_for_repair(p.work.scores.repair_flag, d_query);
  d_query.store(done.rows<HEAD_DIM>(p.d_query).from(first_warp_row()));
}
