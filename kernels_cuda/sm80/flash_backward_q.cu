// The first half of attention's backward pass with mma.sync: the queries' gradient.
//
// Work is divided as in the forward pass. With P the weights, each step adds dS K to dQ, where
//   dS = P (dO V^T - delta),   delta = rowsum(dO O) - d_lse.
// The kernel also saves each row's delta and reference for flash_backward_kv.cu.
#include "common/schedule.cuh"
#include "sm80/key_stream.cuh"
#include "sm80/scores.cuh"

struct Params {
  const Element *query, *key, *value, *out, *d_out;
  const float *lse, *d_lse;  // `d_lse` may be null.
  Element* d_query;
  RowTerms* row_terms;  // Laid out as `lse`.
  ScoreParams scores;
  Schedule schedule;
  int heads, kv_heads, heads_per_kv;
};

constexpr int WARP_ROWS = BLOCK_Q / (THREADS / 32);

using QueryTile = Tile<BLOCK_Q, HEAD_DIM>;
using CotangentTile = Tile<BLOCK_Q, VALUE_DIM>;
using Stream = KeyStream<VALUE_DIM, HEAD_DIM>;  // Values come first, since a step both goes on and ends with the keys.
using Products = Accumulator<WARP_ROWS, BLOCK_KV>;
static_assert(QueryTile::BYTES + CotangentTile::BYTES + Stream::BYTES == SHARED_BYTES,
              "the planner counts shared memory differently");

// rowsum(dO O) for one row, which the lanes of a quad share. Reading dO from its tile gives it the same rounding as in
// dO V^T, from which this is subtracted.
DEVICE float row_dot(CotangentTile d_out, Rows<const Element, VALUE_DIM> out, int row) {
  constexpr int CHUNKS = VALUE_DIM / CHUNK_ELEMENTS;
  using Chunk = Vector<u32, 4>;
  if (out.count <= row) row = 0;  // Unlike a branch, this lets the loads of all rows overlap.
  float sum = 0;
#pragma unroll
  for (int first = 0; first < CHUNKS; first += 4) {
    const int chunk = first + lane_column() / 2;
    if (first + 4 > CHUNKS && chunk >= CHUNKS) continue;
    const Chunk a = load_shared<Chunk>(d_out.at(row, chunk));
    const Chunk b = reinterpret_cast<const Chunk*>(out.row(row))[chunk];
#pragma unroll
    for (int i = 0; i < CHUNK_ELEMENTS; ++i) sum = fmaf(element_of(a.at, i), element_of(b.at, i), sum);
  }
  return quad_sum(sum);
}

KERNEL(THREADS, BLOCKS_PER_SM) flash_backward_q(PARAMS(Params) p) {
  const int q_len = p.scores.mask.q_len, kv_len = p.scores.mask.kv_len;
  const Place place = place_of(p.schedule, block_index());
  const int kv_head = floor_div(place.head, p.heads_per_kv);
  const int first_query = (HAS_RIGHT_EDGE ? p.schedule.tiles_per_head - 1 - place.rank : place.rank) * BLOCK_Q;
  const int warp_row = warp_uniform(thread_index() / 32) * WARP_ROWS;
  const int warp_query = first_query + warp_row;
  const Scores scores = Scores::of(p.scores, place.batch);
  const Span blocks = scores.mask.keys_seen_by({first_query, first_query + BLOCK_Q}).blocks(BLOCK_KV);

  const QueryTile q{shared_base()};
  const CotangentTile d_out{q.end()};
  q.load(head_rows<HEAD_DIM>(p.query, place.batch, q_len, place.head, p.heads).from(first_query));
  d_out.load(head_rows<VALUE_DIM>(p.d_out, place.batch, q_len, place.head, p.heads).from(first_query));
  Stream stream(d_out.end(), head_rows<VALUE_DIM>(p.value, place.batch, kv_len, kv_head, p.kv_heads),
                head_rows<HEAD_DIM>(p.key, place.batch, kv_len, kv_head, p.kv_heads), blocks);
  await_tiles(q, d_out);

  const auto out = head_rows<VALUE_DIM>(p.out, place.batch, q_len, place.head, p.heads).from(first_query);
  float reference[Products::LANE_ROWS], delta[Products::LANE_ROWS];
#pragma unroll
  for (int r = 0; r < Products::LANE_ROWS; ++r) delta[r] = row_dot(d_out, out, warp_row + lane_row() + 8 * r);
#pragma unroll
  for (int r = 0; r < Products::LANE_ROWS; ++r) {
    const int query = warp_query + lane_row() + 8 * r;
    const i64 index = (i64(place.batch) * p.heads + place.head) * q_len + query;
    const float lse = query < q_len ? p.lse[index] : minus_infinity();
    // An infinite reference makes all the weights of a row without keys 0. Its d_lse may be NaN.
    const bool has_keys = lse != minus_infinity();
    reference[r] = has_keys ? lse * LOG2_E : -minus_infinity();
    delta[r] = has_keys ? delta[r] - (p.d_lse ? p.d_lse[index] : 0) : 0;
    if (lane_column() == 0 && query < q_len) p.row_terms[index] = {reference[r], delta[r]};
  }

  Accumulator<WARP_ROWS, QueryTile::COLUMNS> d_query{};
  for (int block = blocks.begin; block < blocks.end; ++block) {
    Products d_scores{}, products{};
    add_product_transposed(d_scores, d_out, warp_row, stream.await_first(block));
    const auto k = stream.await_second(block);
    add_product_transposed(products, q, warp_row, k);
    scores.hide(products, warp_query, block * BLOCK_KV);
    d_scores.for_each(
        [&](float& x, int r, int c) { x = scores.weight(products(r, c), reference[r]) * (x - delta[r]); });
    add_product(d_query, Factor<WARP_ROWS, BLOCK_KV>::of(d_scores), k);
  }

  d_query.for_each([&](float& x, int, int) { x *= p.scores.scale; });
  d_query.store(head_rows<HEAD_DIM>(p.d_query, place.batch, q_len, place.head, p.heads).from(warp_query));
}
