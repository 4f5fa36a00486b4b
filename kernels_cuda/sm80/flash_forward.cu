// Attention's forward pass with mma.sync.
//
// A block takes BLOCK_Q queries of one head and walks over the keys that they see, BLOCK_KV at a time. Each warp has
// WARP_ROWS of the queries, and keeps their scores and output in registers. All warps copy; the only barriers are
// those of the KeyStream.
#include "common/schedule.cuh"
#include "sm80/key_stream.cuh"
#include "sm80/scores.cuh"

struct Params {
  const Element *query, *key, *value;
  Element* out;
  float* lse;
  ScoreParams scores;
  Schedule schedule;
  int heads, kv_heads, heads_per_kv;
};

constexpr int WARP_ROWS = BLOCK_Q / (THREADS / 32);

using QueryTile = Tile<BLOCK_Q, HEAD_DIM>;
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

  // Divides `out` by the sums, and writes the lse of the warp's first `rows` rows.
  DEVICE void finish(Output& out, float* lse, int rows) const {
    float factor[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const float sum = quad_sum(sum_[r]);
      factor[r] = sum == 0 ? 0 : fast_reciprocal(sum);
      const int row = lane_row() + 8 * r;
      if (lane_column() == 0 && row < rows) lse[row] = (reference_[r] + fast_log2(sum)) * LN_2;
    }
    out.for_each([&](float& x, int r, int) { x *= factor[r]; });
  }

 private:
  float reference_[ROWS];
  float sum_[ROWS];  // Of the lane's own columns.
};

KERNEL(THREADS, BLOCKS_PER_SM) flash_forward(PARAMS(Params) p) {
  const int q_len = p.scores.mask.q_len, kv_len = p.scores.mask.kv_len;
  const Place place = place_of(p.schedule, block_index());
  const int kv_head = floor_div(place.head, p.heads_per_kv);
  const int first_query = (HAS_RIGHT_EDGE ? p.schedule.tiles_per_head - 1 - place.rank : place.rank) * BLOCK_Q;
  const int warp_row = warp_uniform(thread_index() / 32) * WARP_ROWS;
  const int warp_query = first_query + warp_row;
  const Scores scores = Scores::of(p.scores, place.batch);
  const Span blocks = scores.mask.keys_seen_by({first_query, first_query + BLOCK_Q}).blocks(BLOCK_KV);

  const QueryTile q{shared_base()};
  q.load(head_rows<HEAD_DIM>(p.query, place.batch, q_len, place.head, p.heads).from(first_query));
  Stream stream(q.end(), head_rows<HEAD_DIM>(p.key, place.batch, kv_len, kv_head, p.kv_heads),
                head_rows<VALUE_DIM>(p.value, place.batch, kv_len, kv_head, p.kv_heads), blocks);
  await_tiles(q);

  Output out{};
  Softmax softmax;
  for (int block = blocks.begin; block < blocks.end; ++block) {
    Products products{};
    add_product_transposed(products, q, warp_row, stream.await_first(block));
    const auto v = stream.await_second(block);
    scores.hide(products, warp_query, block * BLOCK_KV);
    softmax.step(scores, products, out);
    add_product(out, Factor<WARP_ROWS, BLOCK_KV>::of(products), v);
  }

  softmax.finish(out, p.lse + (i64(place.batch) * p.heads + place.head) * q_len + warp_query, q_len - warp_query);
  out.store(head_rows<VALUE_DIM>(p.out, place.batch, q_len, place.head, p.heads).from(warp_query));
}
