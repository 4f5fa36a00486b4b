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
#include "common/schedule.cuh"
#include "sm80/scores.cuh"

struct Params {
  const Element *query, *key, *value, *d_out;
  const RowTerms* row_terms;  // From flash_backward_q.cu.
  Element *d_key, *d_value;
  float *d_key_parts, *d_value_parts;  // Written instead if there are several parts.
  ScoreParams scores;
  Schedule schedule;
  int heads, kv_heads, parts, heads_per_part;
};

constexpr int PAIRS = THREADS / 64;
constexpr int WARP_ROWS = BLOCK_KV / PAIRS;

using KeyTile = LoadedTile<BLOCK_KV, HEAD_DIM>;
using ValueTile = LoadedTile<BLOCK_KV, VALUE_DIM>;
using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
using CotangentTile = LoadedTile<BLOCK_Q, VALUE_DIM>;
using Products = Accumulator<WARP_ROWS, BLOCK_Q>;
using Weights = Factor<WARP_ROWS, BLOCK_Q>;

// Shared memory, and one warp's view of it.
struct Shared {
  static constexpr int KEYS = 0;
  static constexpr int VALUES = KEYS + KeyTile::BYTES;
  static constexpr int QUERIES = VALUES + ValueTile::BYTES;
  static constexpr int COTANGENTS = QUERIES + 2 * QueryTile::BYTES;
  static constexpr int WEIGHTS = COTANGENTS + CotangentTile::BYTES;
  static constexpr int REFERENCES = WEIGHTS + BLOCK_KV * BLOCK_Q * sizeof(Element);
  static constexpr int MINUS_DELTAS = REFERENCES + BLOCK_Q * sizeof(float);
  static_assert(MINUS_DELTAS + BLOCK_Q * sizeof(float) == SHARED_BYTES, "the planner counts shared memory differently");

  u32 base;
  int warp_row;

  DEVICE KeyTile keys() const { return {base + KEYS}; }
  DEVICE ValueTile values() const { return {base + VALUES}; }
  DEVICE QueryTile queries(u32 step) const { return {base + QUERIES + step % 2 * QueryTile::BYTES}; }
  DEVICE CotangentTile cotangents() const { return {base + COTANGENTS}; }

  // One of the RowTerms of the query in the lane's column c.
  DEVICE float of_column(int array, int c) const {
    return load_shared<Vector<float, 2>>(base + 4 * lane_column() + (array + c / 2 * 32)).at[c % 2];
  }

  // The weights pass from each lane of a value warp to the same lane of its key warp, as they lie in its registers.
  DEVICE void put(const Weights& weights) const {
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const auto& words = weights.at[i % Weights::BANDS][i / Weights::BANDS];
      store_shared(piece(i), Vector<u32, 4>{{words[0], words[1], words[2], words[3]}});
    }
  }
  DEVICE Weights take() const {
    Weights weights;
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const auto words = load_shared<Vector<u32, 4>>(piece(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) weights.at[i % Weights::BANDS][i / Weights::BANDS][j] = words.at[j];
    }
    return weights;
  }

 private:
  static constexpr int PIECES = Weights::BANDS * Weights::STEPS;

  DEVICE u32 piece(int i) const {
    return base + warp_row * BLOCK_Q * int(sizeof(Element)) + lane_index() * CHUNK_BYTES +
           (WEIGHTS + 32 * i * CHUNK_BYTES);
  }
};

struct ValueWarp {
  Accumulator<WARP_ROWS, ValueTile::COLUMNS> gradient{};
  Products products;

  DEVICE void first_half(const Shared& shared, u32 step) {
    products = {};
    add_product_transposed(products, shared.keys(), shared.warp_row, shared.queries(step));
  }

  DEVICE void second_half(const Shared& shared, const Scores& scores, int key, int query) {
    scores.hide_transposed(products, key, query);
    products.for_each([&](float& x, int, int c) { x = scores.weight(x, shared.of_column(Shared::REFERENCES, c)); });
    const Weights weights = Weights::of(products);
    add_product(gradient, weights, shared.cotangents());
    shared.put(weights);
  }

  DEVICE void finish(const Shared&, u32) {}
};

struct KeyWarp {
  Accumulator<WARP_ROWS, KeyTile::COLUMNS> gradient{};
  Products d_weights{};  // Less delta.

  DEVICE void first_half(const Shared& shared, u32 step) {
    if (step == 0) return;
    const Weights weights = shared.take();
    d_weights.for_each([&](float& x, int r, int c) { x *= weights(r, c); });
    add_product(gradient, Weights::of(d_weights), shared.queries(step - 1));
  }

  DEVICE void second_half(const Shared& shared, const Scores&, int, int) {
    d_weights.for_each([&](float& x, int, int c) { x = shared.of_column(Shared::MINUS_DELTAS, c); });
    add_product_transposed(d_weights, shared.values(), shared.warp_row, shared.cotangents());
  }

  DEVICE void finish(const Shared& shared, u32 steps) { first_half(shared, steps); }
};

// What the block streams, for one query head.
struct QueryReaders {
  Reader<HEAD_DIM> queries;
  Reader<VALUE_DIM> cotangents;
  const RowTerms* terms;  // A thread copies those of one query.

  static DEVICE QueryReaders of(const Params& p, int batch, int head, int query) {
    const int q_len = p.scores.mask.q_len;
    return {head_rows<HEAD_DIM>(p.query, batch, q_len, head, p.heads).from(query),
            head_rows<VALUE_DIM>(p.d_out, batch, q_len, head, p.heads).from(query),
            p.row_terms + (i64(batch) * p.heads + head) * q_len + query + thread_index()};
  }

  DEVICE void load_next_terms(const Shared& shared, int rows) {
    static_assert(BLOCK_Q <= THREADS, "there must be a thread for each query");
    if (const int row = thread_index(); row < BLOCK_Q) {
      copy_async<4>(shared.base + 4 * row + Shared::REFERENCES, &terms->reference, row < rows);
      copy_async<4>(shared.base + 4 * row + Shared::MINUS_DELTAS, &terms->minus_delta, row < rows);
    }
    terms += BLOCK_Q;
  }
};

// Takes a warp through all the block's steps. Rows past the last query are zeros, and so add nothing to a gradient.
template <typename Warp>
DEVICE void walk(Warp& warp, const Params& p, const Place& place, int first_key, const Shared& shared) {
  const int q_len = p.scores.mask.q_len, kv_len = p.scores.mask.kv_len;
  const Scores scores = Scores::of(p.scores, place.batch);
  const Span blocks = scores.mask.queries_seeing({first_key, first_key + BLOCK_KV}).blocks(BLOCK_Q);
  if (blocks.empty()) return;

  const int kv_head = floor_div(place.head, p.parts), end_head = (place.head + 1) * p.heads_per_part;
  int head = place.head * p.heads_per_part, block = blocks.begin;
  QueryReaders readers = QueryReaders::of(p, place.batch, head, block * BLOCK_Q);
  shared.keys().load(head_rows<HEAD_DIM>(p.key, place.batch, kv_len, kv_head, p.kv_heads).from(first_key));
  shared.values().load(head_rows<VALUE_DIM>(p.value, place.batch, kv_len, kv_head, p.kv_heads).from(first_key));
  shared.queries(0).load_next(readers.queries, q_len - block * BLOCK_Q);
  await_tiles(shared.keys(), shared.values(), shared.queries(0));

  u32 step = 0;
  while (head < end_head) {
    const int query = block * BLOCK_Q;
    shared.cotangents().load_next(readers.cotangents, q_len - query);
    readers.load_next_terms(shared, q_len - query);
    warp.first_half(shared, step);
    await_tiles(shared.cotangents());

    ++step;
    if (++block == blocks.end) {
      block = blocks.begin;
      readers = QueryReaders::of(p, place.batch, ++head, block * BLOCK_Q);
    }
    if (head < end_head) shared.queries(step).load_next(readers.queries, q_len - block * BLOCK_Q);
    warp.second_half(shared, scores, first_key + shared.warp_row, query);
    await_tiles(shared.queries(step));
  }
  warp.finish(shared, step);
}

template <int WIDTH, typename Gradient>
DEVICE void store(const Gradient& gradient, Element* whole, float* parts, const Params& p, const Place& place,
                  int key) {
  const int kv_len = p.scores.mask.kv_len;
  if (p.parts == 1) {
    gradient.store(head_rows<WIDTH>(whole, place.batch, kv_len, place.head, p.kv_heads).from(key));
  } else {
    gradient.store(head_rows<WIDTH>(parts, place.batch, kv_len, place.head, p.kv_heads * p.parts).from(key));
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) flash_backward_kv(PARAMS(Params) p) {
  const Place place = place_of(p.schedule, block_index());  // Its head counts parts of key heads.
  const int first_key = (HAS_RIGHT_EDGE ? place.rank : p.schedule.tiles_per_head - 1 - place.rank) * BLOCK_KV;
  const int warp_index = warp_uniform(thread_index() / 32);
  const Shared shared{shared_base(), warp_index % PAIRS * WARP_ROWS};

  if (warp_index < PAIRS) {
    ValueWarp warp;
    walk(warp, p, place, first_key, shared);
    store<VALUE_DIM>(warp.gradient, p.d_value, p.d_value_parts, p, place, first_key + shared.warp_row);
  } else {
    KeyWarp warp;
    walk(warp, p, place, first_key, shared);
    warp.gradient.for_each([&](float& x, int, int) { x *= p.scores.scale; });
    store<HEAD_DIM>(warp.gradient, p.d_key, p.d_key_parts, p, place, first_key + shared.warp_row);
  }
}
