// The first half of attention's backward pass with mma.sync: the queries' gradient.
//
// Work is divided as in the forward pass. With P the weights, each step adds dS K to dQ, where
//   dS = P (dO V^T - delta),   delta = rowsum(dO O) - d_lse.
// The kernel also saves each row's delta and reference for flash_backward_kv.cu.
#include "sm80/key_stream.cuh"
#include "sm80/query_block.cuh"

struct Params {
  const Element *query, *key, *value, *out, *d_out;
  const float *lse, *d_lse;  // `d_lse` may be null.
  Element* d_query;
  RowTerms* row_terms;  // Laid out as `lse`.
  QueryBlockParams work;
};

using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
using CotangentTile = LoadedTile<BLOCK_Q, VALUE_DIM>;
using Stream = KeyStream<VALUE_DIM, HEAD_DIM>;  // Values come first, since a step both goes on and ends with the keys.
using Products = Accumulator<WARP_ROWS, BLOCK_KV>;
static_assert(QueryTile::BYTES + CotangentTile::BYTES + Stream::BYTES == SHARED_BYTES,
              "the planner counts shared memory differently");

// The lanes of a quad share the work on one row of the block.
DEVICE RowTerms row_terms(const Params& p, const QueryBlock& own, CotangentTile d_out, int row) {
  constexpr int CHUNKS = VALUE_DIM / CHUNK_ELEMENTS;
  using Chunk = Vector<u32, 4>;
  const auto out = own.query_rows<VALUE_DIM>(p.out);
  row =
      min(row, out.count - 1);  // Any row will do past the last. A branch would keep the rows' loads from overlapping.
  const float lse = *own.query_scalars(p.lse).row(row);
  const float d_lse = p.d_lse ? *own.query_scalars(p.d_lse).row(row) : 0;

  float sum = 0;
#pragma unroll
  for (int first = 0; first < CHUNKS; first += 4) {
    const int chunk = first + lane_column() / 2;
    if (first + 4 > CHUNKS && chunk >= CHUNKS) continue;
    // From its tile, dO is rounded as it is in dO V^T, with which delta nearly cancels.
    const Chunk a = load_shared<Chunk>(d_out.at(row, chunk));
    const Chunk b = reinterpret_cast<const Chunk*>(out.row(row))[chunk];
#pragma unroll
    for (int i = 0; i < CHUNK_ELEMENTS; ++i) sum = fmaf(element_of(a.at, i), element_of(b.at, i), sum);
  }
  sum = quad_sum(sum);
  // An infinite reference makes all the weights of a row without keys 0. Its d_lse may be NaN.
  return lse == minus_infinity() ? RowTerms{-lse, 0} : RowTerms{lse * LOG2_E, d_lse - sum};
}

KERNEL(THREADS, BLOCKS_PER_SM) flash_backward_q(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Scores scores = Scores::of(p.work.scores, own.batch);
  const Span blocks = own.key_blocks(scores);
  const int warp_row = warp_uniform(thread_index() / 32) * WARP_ROWS;

  const QueryTile q{shared_base()};
  const CotangentTile d_out{q.end()};
  q.load(own.query_rows<HEAD_DIM>(p.query));
  d_out.load(own.query_rows<VALUE_DIM>(p.d_out));
  Stream stream(d_out.end(), own.key_rows<VALUE_DIM>(p.value), own.key_rows<HEAD_DIM>(p.key), blocks);
  await_tiles(q, d_out);

  RowTerms terms[Products::LANE_ROWS];
#pragma unroll
  for (int r = 0; r < Products::LANE_ROWS; ++r) terms[r] = row_terms(p, own, d_out, warp_row + lane_row() + 8 * r);
  const auto saved = own.query_scalars(p.row_terms).from(warp_row + lane_row());
#pragma unroll
  for (int r = 0; r < Products::LANE_ROWS; ++r) {
    if (lane_column() == 0 && 8 * r < saved.count) *saved.row(8 * r) = terms[r];
  }

  Accumulator<WARP_ROWS, QueryTile::COLUMNS> d_query{};
  for (int block = blocks.begin; block < blocks.end; ++block) {
    Products d_scores{}, products{};
    add_product_transposed(d_scores, d_out, warp_row, stream.await_first(block));
    const auto k = stream.await_second(block);
    add_product_transposed(products, q, warp_row, k);
    scores.hide(products, own.first_query + warp_row, block * BLOCK_KV);
    d_scores.for_each([&](float& x, int r, int c) {
      x = scores.weight(products(r, c), terms[r].reference) * (x + terms[r].minus_delta);
    });
    add_product(d_query, Factor<WARP_ROWS, BLOCK_KV>::of(d_scores), k);
  }

  d_query.for_each([&](float& x, int, int) { x *= p.work.scores.scale; });
  d_query.store(QueryBlock::own(p.work).query_rows<HEAD_DIM>(p.d_query).from(warp_row));
}
