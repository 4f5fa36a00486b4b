// Attention's forward pass with mma.sync.
//
// A block takes BLOCK_Q queries of one head and walks over the keys that they see, BLOCK_KV at a time. Each warp has
// WARP_ROWS of the queries, and keeps their scores and output in registers. All warps copy; the only barriers are
// those of the KeyStream.
#include "sm80/key_stream.cuh"
#include "sm80/query_block.cuh"

struct Params {
  const Element *query, *key, *value;
  Element* out;
  float* lse;
  QueryBlockParams work;
};

using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
using Stream = KeyStream<HEAD_DIM, VALUE_DIM>;
using Products = Accumulator<WARP_ROWS, BLOCK_KV>;
using Output = Accumulator<WARP_ROWS, Tile<BLOCK_KV, VALUE_DIM>::COLUMNS>;
static_assert(QueryTile::BYTES + Stream::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

// The running softmax of a lane's rows.
//
// A row's weights are taken relative to a reference, which is its largest exponent as of the last rescaling. The warp
// rescales only when some exponent is more than HEADROOM above its reference, which is rare after the first step.
class Softmax {
  static constexpr int ROWS = Products::LANE_ROWS;
  static constexpr float HEADROOM = 8;  // Weights of up to 2^8 are far from overflow even in f16.
  // Finite, so that a hidden score's weight is 0 and not NaN before the row has seen a key.
  static constexpr float LOWEST = -3.4028234e38f;

 public:
  DEVICE Softmax() {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) reference_[r] = LOWEST, sum_[r] = 0;
  }

  // Turns products into weights, and keeps `out` relative to the same references.
  DEVICE void step(const Scores& scores, Products& products, Output& out) {
    float largest[ROWS] = {};
    products.for_each([&](float x, int r, int c) { largest[r] = c == 0 ? x : fmaxf(largest[r], x); });
    bool outgrown = false;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) outgrown |= scores.exponent(largest[r]) > reference_[r] + HEADROOM;

    if (any_in_warp(outgrown)) {
      float factor[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const float reference = fmaxf(reference_[r], scores.exponent(quad_max(largest[r])));
        factor[r] = fast_exp2(reference_[r] - reference);
        reference_[r] = reference;
        sum_[r] *= factor[r];
      }
      out.for_each([&](float& x, int r, int) { x *= factor[r]; });
    }

    products.for_each([&](float& x, int r, int) {
      x = scores.weight(x, reference_[r]);
      sum_[r] += x;
    });
  }

  // Divides `out` by the sums, and writes `lse`.
  DEVICE void finish(Output& out, Rows<float, 1> lse) const {
    float factor[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const float sum = quad_sum(sum_[r]);
      factor[r] = sum == 0 ? 0 : fast_reciprocal(sum);
      const int row = lane_row() + 8 * r;
      if (lane_column() == 0 && row < lse.count) *lse.row(row) = (reference_[r] + fast_log2(sum)) * LN_2;
    }
    out.for_each([&](float& x, int r, int) { x *= factor[r]; });
  }

 private:
  float reference_[ROWS];
  float sum_[ROWS];  // Of the lane's own columns.
};

KERNEL(THREADS, BLOCKS_PER_SM) flash_forward(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Scores scores = Scores::of(p.work.scores, own.batch);
  const Span blocks = own.key_blocks(scores);
  const int warp_row = warp_uniform(thread_index() / 32) * WARP_ROWS;

  const QueryTile q{shared_base()};
  q.load(own.query_rows<HEAD_DIM>(p.query));
  Stream stream(q.end(), own.key_rows<HEAD_DIM>(p.key), own.key_rows<VALUE_DIM>(p.value), blocks);
  await_tiles(q);

  Output out{};
  Softmax softmax;
  for (int block = blocks.begin; block < blocks.end; ++block) {
    Products products{};
    add_product_transposed(products, q, warp_row, stream.await_first(block));
    const auto v = stream.await_second(block);
    scores.hide(products, own.first_query + warp_row, block * BLOCK_KV);
    softmax.step(scores, products, out);
    add_product(out, Factor<WARP_ROWS, BLOCK_KV>::of(products), v);
  }

  const QueryBlock done = QueryBlock::own(p.work);
  softmax.finish(out, done.query_scalars(p.lse).from(warp_row));
  out.store(done.query_rows<VALUE_DIM>(p.out).from(warp_row));
}
