// The second half of attention's backward pass with mma.sync: the gradients of keys and values.
//
// A block takes BLOCK_KV keys of one key head and walks over the queries that see them, BLOCK_Q at a time, head after
// head: all that share the key head, or one part of them. Its matrices are transposed: rows are keys. Two warps share
// each WARP_ROWS keys, because one could hold both gradients for only half as many, and would read twice as much shared
// memory for each product.
//
// A barrier starts each half of a step. The key warp lags, so that either warp's arithmetic meets the other's product.
//
//                  first half of step n                     second half
//   value warp     S = K Q(n)^T                             P = exp(S - lse), handed over;  dV += P dO(n)
//   key warp       dS = P dP;  dK += dS Q(n - 1)            dP = V dO(n)^T - delta
//   copied         dO(n), lse, delta                        Q(n + 1), over Q(n - 1)
//
// With options, what is handed over is P before dropout, times the slope of the soft cap and the score_mod.
#include "attention/sm80/saved_stats.cuh"
#include "attention/sm80/score_tile.cuh"

struct Params {
  const Element *query, *key, *value, *d_out;
  const SavedTerms* terms;  // From backward_dq.cu.
  Element *d_key, *d_value;
  float *d_key_partials, *d_value_partials;  // Written instead if there are several parts.
  WorkParams work;
};

constexpr int PAIRS = THREADS / 64;
constexpr int WARP_ROWS = BLOCK_KV / PAIRS;
// For use after the loop, which has no register to keep it in.
DEVICE int first_warp_row() { return u32(opaque(thread_index())) / 32 % PAIRS * WARP_ROWS; }

using KeyTile = LoadedTile<BLOCK_KV, HEAD_DIM>;
using ValueTile = LoadedTile<BLOCK_KV, VALUE_DIM>;
using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
using CotangentTile = LoadedTile<BLOCK_Q, VALUE_DIM>;
using Products = Accumulator<WARP_ROWS, BLOCK_Q>;
using Weights = OperandA<WARP_ROWS, BLOCK_Q>;
using Patch = ScorePatch<WARP_ROWS, BLOCK_Q, true>;

// Shared memory, and one warp's view of it.
struct Shared {
  static constexpr int KEYS = 0;
  static constexpr int VALUES = KEYS + KeyTile::BYTES;
  static constexpr int QUERIES = VALUES + ValueTile::BYTES;
  static constexpr int COTANGENTS = QUERIES + 2 * QueryTile::BYTES;
  static constexpr int WEIGHTS = COTANGENTS + CotangentTile::BYTES;
  static constexpr int TERMS = WEIGHTS + PAIRS * Weights::BYTES;
  static_assert(TERMS + TermsTile<BLOCK_Q>::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

  u32 base;
  int warp_row;

  DEVICE KeyTile keys() const { return {base + KEYS}; }
  DEVICE ValueTile values() const { return {base + VALUES}; }
  DEVICE QueryTile queries(u32 step) const { return {base + QUERIES + step % 2 * QueryTile::BYTES}; }
  DEVICE CotangentTile cotangents() const { return {base + COTANGENTS}; }
  DEVICE u32 weights() const { return base + warp_row * (Weights::BYTES / WARP_ROWS) + WEIGHTS; }
  DEVICE TermsTile<BLOCK_Q> terms() const { return {base + TERMS}; }
};

struct ValueWarp {
  Accumulator<WARP_ROWS, ValueTile::COLUMNS> gradient{};
  Products products;

  DEVICE void first_half(const Shared& shared, Patch& patch, u32 step) {
    patch.load_bias();
    products = {};
    mma_transposed(products, shared.keys().during(step), shared.warp_row, shared.queries(step));
  }

  DEVICE void second_half(const Shared& shared, Patch& patch, u32 step) {
    const Weights weights =
        Weights::of(patch.weigh(products, [&](int, int c) { return shared.terms().of_column(c).row_terms(); }));
    constexpr bool HANDS_OVER_WEIGHTS = !HAS_SOFT_CAP && !HAS_SCORE_MOD && !HAS_DROPOUT;
    if (!HANDS_OVER_WEIGHTS) Weights::of(products).put(shared.weights());
    mma(gradient, weights, shared.cotangents().during(step));
    if (HANDS_OVER_WEIGHTS) weights.put(shared.weights());
  }

  DEVICE void finish(const Shared&, u32) {}
};

struct KeyWarp {
  Accumulator<WARP_ROWS, KeyTile::COLUMNS> gradient{};
  Products d_weights{};  // Less delta.

  DEVICE void first_half(const Shared& shared, Patch&, u32 step) {
    if (step > 0) finish(shared, step);
  }

  DEVICE void second_half(const Shared& shared, Patch& patch, u32 step) {
    const auto minus_delta = [&](int c) { return shared.terms().of_column(c).minus_delta; };
    d_weights.for_each([&](float& x, int, int c) { x = HAS_DROPOUT ? 0 : minus_delta(c); });
    mma_transposed(d_weights, shared.values().during(step), shared.warp_row, shared.cotangents().during(step));
    if (HAS_DROPOUT) d_weights.for_each([&](float& x, int r, int c) { x = patch.dropped(x, r, c) + minus_delta(c); });
  }

  // Completes the step before. Taken all at once, the weights would spill.
  DEVICE void finish(const Shared& shared, u32 step) {
    using Slice = OperandA<WARP_ROWS, STEP>;
    const u32 lane = operand_b_lane(shared.queries(step - 1));
#pragma unroll
    for (int i = 0; i < Weights::STEPS; ++i) {
      const Slice weights = Slice::take(shared.weights() + i * Slice::BYTES);
      Accumulator<WARP_ROWS, STEP> d_scores;
      d_scores.for_each([&](float& x, int r, int c) { x = d_weights(r, i * STEP / 4 + c) * weights(r, c); });
      const Slice left = Slice::of(d_scores);
#pragma unroll
      for (int column = 0; column < KeyTile::COLUMNS; column += STEP)
        add_square<QueryTile>(gradient, column, left, 0, lane, i * STEP, column / CHUNK_ELEMENTS);
    }
  }
};

// A `Reader` in half the registers. The planner sees to it that the array has fewer than 2^32 chunks.
template <int WIDTH>
struct ChunkReader {
  const Element* array;
  u32 next, stride;  // In chunks.

  DEVICE ChunkReader(const Element* array, Rows<const Element, WIDTH> rows)
      : array(array),
        next(u64(rows.row(own_row()) - array) / CHUNK_ELEMENTS + own_chunk()),
        stride(u64(rows.stride) / CHUNK_ELEMENTS) {}

  DEVICE const Element* place() const { return array + u64(next) * CHUNK_ELEMENTS; }
  DEVICE void skip(int rows, int heads = 0) { next = opaque(next + rows * stride + heads * (WIDTH / CHUNK_ELEMENTS)); }
};

// What the block streams.
struct QueryReaders {
  ChunkReader<HEAD_DIM> queries;
  ChunkReader<VALUE_DIM> cotangents;
  u32 terms;  // A thread copies those of one query.

  static DEVICE QueryReaders of(const Params& p, const KeyBlock& own, int head, int query) {
    return {{p.query, own.streamed<HEAD_DIM>(p.query, head).from(query)},
            {p.d_out, own.streamed<VALUE_DIM>(p.d_out, head).from(query)},
            u32(own.query_scalars(p.terms, head).row(query + thread_index()) - p.terms)};
  }

  DEVICE void skip(const Params& p, int rows, int heads) {
    queries.skip(rows, heads);
    cotangents.skip(rows, heads);
    terms += rows + heads * p.work.scores.mask.q_len;
  }
};

// Takes a warp through all the block's steps. Rows past the last query are zeros, and so add nothing to a gradient.
template <typename Warp>
DEVICE void take_steps(Warp& warp, const Params& p, const Shared& shared) {
  const KeyBlock own = KeyBlock::own(p.work);
  Walk walk = own.walk();
  if (walk.done()) return;

  const auto rows_from = [&](int block) { return own.mask.q_len() - block * BLOCK_Q; };
  BlockEntry entry = walk.entry(p.work);
  QueryReaders readers = QueryReaders::of(p, own, walk.head, entry.block * BLOCK_Q);
  shared.keys().load(own.held<HEAD_DIM>(p.key));
  shared.values().load(own.held<VALUE_DIM>(p.value));
  shared.queries(0).load_next(readers.queries, rows_from(entry.block));
  await_tiles(shared.keys(), shared.values(), shared.queries(0));

  u32 step = 0;
  while (!walk.done()) {
    if (HAS_BLOCK_MASK) entry = entry.uniform();
    const int block = HAS_BLOCK_MASK ? entry.block : walk.stop;
    Patch patch(own.scores(walk.head), own.first_row + shared.warp_row, block * BLOCK_Q, entry.kind);
    shared.cotangents().during(step).load_next(readers.cotangents, rows_from(block));
    shared.terms().load(p.terms + readers.terms, rows_from(block));
    readers.terms += BLOCK_Q;
    const bool next_head = walk.advance();
    entry = walk.entry(p.work);
    warp.first_half(shared, patch, step);
    await_tiles(shared.cotangents());

    ++step;
    if (next_head || HAS_BLOCK_MASK) readers.skip(p, (entry.block - block - 1) * BLOCK_Q, next_head);
    if (!walk.done()) shared.queries(step).load_next(readers.queries, rows_from(entry.block));
    warp.second_half(shared, patch, step);
    await_tiles(shared.queries(step));
  }
  warp.finish(shared, step);
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_sm80_backward_dkv(PARAMS(Params) p) {
  const int warp_index = warp_uniform(thread_index() / 32);
  const Shared shared{shared_base(), warp_index % PAIRS * WARP_ROWS};

  if (warp_index < PAIRS) {
    ValueWarp warp;
    take_steps(warp, p, shared);
    KeyBlock::own(p.work).store<VALUE_DIM>(warp.gradient, first_warp_row(), p.d_value, p.d_value_partials);
  } else {
    KeyWarp warp;
    take_steps(warp, p, shared);
    const KeyBlock done = KeyBlock::own(p.work);
    const float scale = Scores::scale_of(p.work.scores, done.batch);
    warp.gradient.for_each([&](float& x, int, int) { x *= scale; });
    done.store<HEAD_DIM>(warp.gradient, first_warp_row(), p.d_key, p.d_key_partials);
  }
}
