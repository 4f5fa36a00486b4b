// Attention of a few queries, to a cache or to dense keys. It uses no simdgroup_matrix.
//
// A threadgroup takes up to ROWS of the pairs of a query and a head that share a key/value head, and one split of their
// keys. So it reads each key and value once for all of them. It goes through 128 keys at a step:
//
//   1. Four lanes share a key and multiply it by each row.                     Barrier: the products are written.
//   2. A SIMD group takes a row: it makes the scores, and from them weights.   Barrier: the weights are written.
//   3. A thread takes four columns of some of the values, for each row.        Barrier: the weights are read.
//
// decode/combine.metal joins the splits.
//
// Constants: Element, Key, Value, HEAD_DIM, ROTARY_DIM, VALUE_DIM, ROWS, and those of attention/scores.h.
#include "attention/scores.h"

constant constexpr int STEP = THREADS;
constant constexpr int SIMD_GROUPS = THREADS / LANES;
constant constexpr int ROWS_PER_SIMD_GROUP = ceil_div(ROWS, SIMD_GROUPS);
// In units of four columns. A row's rotary columns follow its own.
constant constexpr int HEAD_QUADS = ceil_div(HEAD_DIM, 4), QUERY_QUADS = HEAD_QUADS + ceil_div(ROTARY_DIM, 4);
constant constexpr int VALUE_QUADS = ceil_div(VALUE_DIM, 4);
constant constexpr int TEAMS = THREADS / VALUE_QUADS;  // Each covers a value's width and takes every TEAMS-th value.

static_assert(TEAMS >= 1, "a value is wider than the threadgroup");

struct Params {
  ScoreParams scores;
  const device Element* query;      // [batch, q_len, heads, HEAD_DIM]
  const device Element* query_pe;   // [batch, q_len, heads, ROTARY_DIM], or null.
  BatchedArray key, key_pe, value;  // Each item is [slots, kv_heads, width].
  const device float* key_scale;    // [batch, kv_heads], or null.
  const device int* page_table;     // [batch, table_size], or null. Its entries may be anything.
  const device int* first_key;      // [batch]: earlier keys are hidden. Or null.
  device float* parts;              // [batch, q_len, heads, splits, VALUE_DIM]: sums of weighted values.
  device float* statistics;         // [batch, q_len, heads, splits, 2]: their peaks and totals.
  int kv_heads, heads_per_kv, splits;
  int pages, page_size, table_size;
};

struct Shared {
  threadgroup float4* queries;  // [ROWS, QUERY_QUADS]
  threadgroup float4* sums;     // [THREADS]
  threadgroup float* weights;   // [ROWS, STEP]; products at first. A hidden key's is negative.
  threadgroup int* slots;       // [STEP]: where in the cache the step's keys are, or -1.
  threadgroup float* decays;    // [ROWS]
};

static_assert(16 * (ROWS * QUERY_QUADS + THREADS) + 4 * (ROWS * STEP + STEP + ROWS) <= SHARED_BYTES,
              "the host gives too little threadgroup memory");

DEVICE Shared carve(threadgroup float* memory) {
  threadgroup float4* queries = reinterpret_cast<threadgroup float4*>(memory);
  threadgroup float* weights = memory + 4 * (ROWS * QUERY_QUADS + THREADS);
  threadgroup int* slots = reinterpret_cast<threadgroup int*>(weights + ROWS * STEP);
  return Shared{queries, queries + ROWS * QUERY_QUADS, weights, slots, weights + ROWS * STEP + STEP};
}

// The threadgroup's rows. Those past the last repeat it, and are not stored.
struct Work {
  int batch, kv_head, split;
  int first_row, rows;
};

struct Pair {
  int query, head;
  i64 number;  // Among [batch, q_len, heads].
};

DEVICE Work work_of(const thread Params& p, u32 index) {
  const int all_rows = p.scores.mask.q_len * p.heads_per_kv;
  const int first_row = take(index, ceil_div(all_rows, ROWS)) * ROWS;
  const int kv_head = take(index, p.kv_heads);
  const int split = take(index, p.splits);
  return Work{int(index), kv_head, split, first_row, metal::min(all_rows - first_row, ROWS)};
}

DEVICE Pair pair_of(const thread Params& p, Work work, int row) {
  const int flat = work.first_row + metal::min(row, work.rows - 1);
  const int query = flat / p.heads_per_kv, head = work.kv_head * p.heads_per_kv + flat % p.heads_per_kv;
  return Pair{query, head, (i64(work.batch) * p.scores.mask.q_len + query) * p.scores.heads + head};
}

// The split's share of the keys that any of the rows sees. It depends on no other batch item.
DEVICE Span keys_of(const thread Params& p, Work work) {
  const Pair first = pair_of(p, work, 0), last = pair_of(p, work, ROWS - 1);
  const Span seen = Scores(p.scores, work.batch, first.head).keys_seen_by(first.query, last.query - first.query + 1);
  const Span all = span_of(metal::max(seen.begin, p.first_key != nullptr ? p.first_key[work.batch] : 0), seen.end);
  const int each = ceil_div(ceil_div(all.end - all.begin, STEP), p.splits) * STEP;
  return span_of(all.begin + work.split * each, metal::min(all.begin + (work.split + 1) * each, all.end));
}

// The keys of a page that is not in the pool get -1, and are hidden.
DEVICE int slot_of(const thread Params& p, int batch, int key) {
  if (p.page_table == nullptr) return key;
  const int page = p.page_table[i64(batch) * p.table_size + key / p.page_size];
  return page >= 0 && page < p.pages ? page * p.page_size + key % p.page_size : -1;
}

template <typename T, int WIDTH>
DEVICE const device T* cached_row(const thread Params& p, BatchedArray cache, Work work, int slot) {
  return batch_slice_of<T>(cache, work.batch) + (i64(slot) * p.kv_heads + work.kv_head) * WIDTH;
}

DEVICE void stage_queries(const thread Params& p, Work work, Shared shared, int own) {
  const float gain = p.key_scale != nullptr ? p.key_scale[i64(work.batch) * p.kv_heads + work.kv_head] : 1.0f;
  for (int i = own; i < ROWS * QUERY_QUADS; i += THREADS) {
    const i64 number = pair_of(p, work, i / QUERY_QUADS).number;
    const int quad = i % QUERY_QUADS;
    const float4 x = quad < HEAD_QUADS
                         ? load_columns<HEAD_DIM>(p.query + number * HEAD_DIM, 4 * quad)
                         : load_columns<ROTARY_DIM>(p.query_pe + number * ROTARY_DIM, 4 * (quad - HEAD_QUADS));
    shared.queries[i] = x * gain;
  }
}

struct PerRow {
  float at[ROWS];
};

template <int WIDTH>
DEVICE void add_products(thread PerRow& products, const device Key* key, const threadgroup float4* queries, int part) {
  for (int quad = part; 4 * quad < WIDTH; quad += 4) {
    const float4 x = load_columns<WIDTH>(key, 4 * quad);
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float4 query = queries[row * QUERY_QUADS + quad];
      products.at[row] += metal::dot(query, x);
    }
  }
}

// Keys past the last repeat it.
DEVICE void multiply_keys(const thread Params& p, Work work, Span keys, Shared shared, int own) {
  const int part = own % 4;
  for (int start = 0; start < keys.end - keys.begin; start += THREADS / 4) {
    const int column = start + own / 4;
    const int slot = slot_of(p, work.batch, metal::min(keys.begin + column, keys.end - 1));
    PerRow products;
    UNROLL for (int row = 0; row < ROWS; ++row) products.at[row] = 0.0f;
    if (slot >= 0)
      add_products<HEAD_DIM>(products, cached_row<Key, HEAD_DIM>(p, p.key, work, slot), shared.queries, part);
    if (ROTARY_DIM > 0 && slot >= 0) {
      const device Key* rotary = cached_row<Key, ROTARY_DIM>(p, p.key_pe, work, slot);
      add_products<ROTARY_DIM>(products, rotary, shared.queries + HEAD_QUADS, part);
    }
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float two = products.at[row] + shuffle_xor(products.at[row], 1), four = two + shuffle_xor(two, 2);
      if (part == row % 4) shared.weights[row * STEP + column] = four;
    }
    if (part == 0) shared.slots[column] = slot;
  }
}

DEVICE Running weigh(const thread Params& p, Work work, Span keys, int row, Running before, Shared shared, int lane) {
  const Pair pair = pair_of(p, work, row);
  const Scores scores(p.scores, work.batch, pair.head);
  const Span own_keys = scores.keys_seen_by(pair.query, 1);
  threadgroup float* weights = shared.weights + row * STEP + lane;
  float s[STEP / LANES];
  bool visible[STEP / LANES];
  float peak = before.peak;
  UNROLL for (int i = 0; i < STEP / LANES; ++i) {
    const int key = keys.begin + i * LANES + lane;
    visible[i] = key < keys.end && holds(own_keys, key) && shared.slots[i * LANES + lane] >= 0 &&
                 scores.keeps_pair(pair.query, key) && scores.bias_keeps(pair.query, key);
    s[i] = visible[i] ? scores.evaluate(weights[i * LANES], pair.query, key).score : minus_infinity();
    peak = metal::fmax(peak, s[i]);
  }
  peak = metal::simd_max(peak);
  float total = 0.0f;
  UNROLL for (int i = 0; i < STEP / LANES; ++i) {
    const float weight = relative_weight(s[i], peak);
    total += weight;
    weights[i * LANES] = visible[i] ? scores.dropped(weight, pair.query, keys.begin + i * LANES + lane) : -1.0f;
  }
  const float decay = relative_weight(before.peak, peak);
  if (lane == 0) shared.decays[row] = decay;
  return Running{peak, before.total * decay + metal::simd_sum(total)};
}

struct Sums {
  float4 at[ROWS];
};

DEVICE void mix_values(thread Sums& sums, const thread Params& p, Work work, Span keys, Shared shared, int own) {
  if (own >= TEAMS * VALUE_QUADS) return;
  UNROLL for (int row = 0; row < ROWS; ++row) sums.at[row] *= shared.decays[row];
  for (int column = own / VALUE_QUADS; column < keys.end - keys.begin; column += TEAMS) {
    if (shared.slots[column] < 0) continue;
    const device Value* value = cached_row<Value, VALUE_DIM>(p, p.value, work, shared.slots[column]);
    const float4 x = load_columns<VALUE_DIM>(value, own % VALUE_QUADS * 4);
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float weight = shared.weights[row * STEP + column];
      if (!(weight < 0.0f)) sums.at[row] += weight * x;
    }
  }
}

// Adds up the teams' sums.
DEVICE void store_sums(const thread Sums& sums, const thread Params& p, Work work, Shared shared, int own) {
  UNROLL for (int row = 0; row < ROWS; ++row) {
    shared.sums[own] = sums.at[row];
    sync_threadgroup();  // The sums are written.
    if (own < VALUE_QUADS && row < work.rows) {
      float4 sum = float4(0.0f);
      for (int team = 0; team < TEAMS; ++team) sum += shared.sums[team * VALUE_QUADS + own];
      const i64 part = pair_of(p, work, row).number * p.splits + work.split;
      store_columns<VALUE_DIM>(p.parts + part * VALUE_DIM, 4 * own, sum);
    }
    sync_threadgroup();  // The sums are read.
  }
}

DEVICE void run(const thread Params& p, Place place) {
  const int own = place.simd_group * LANES + place.lane;
  const Work work = work_of(p, place.group);
  const Span keys = keys_of(p, work);
  const Shared shared = carve(place.shared);
  stage_queries(p, work, shared, own);
  sync_threadgroup();  // The queries are written.

  Running running[ROWS_PER_SIMD_GROUP];
  UNROLL for (int i = 0; i < ROWS_PER_SIMD_GROUP; ++i) running[i] = Running{minus_infinity(), 0.0f};
  Sums sums;
  UNROLL for (int row = 0; row < ROWS; ++row) sums.at[row] = float4(0.0f);
  for (int first = keys.begin; first < keys.end; first += STEP) {
    const Span step = {first, metal::min(first + STEP, keys.end)};
    multiply_keys(p, work, step, shared, own);
    sync_threadgroup();  // The products are written.
    UNROLL for (int i = 0; i < ROWS_PER_SIMD_GROUP; ++i) {
      const int row = i * SIMD_GROUPS + place.simd_group;
      if (row < ROWS) running[i] = weigh(p, work, step, row, running[i], shared, place.lane);
    }
    sync_threadgroup();  // The weights are written.
    mix_values(sums, p, work, step, shared, own);
    sync_threadgroup();  // The weights are read.
  }

  store_sums(sums, p, work, shared, own);
  UNROLL for (int i = 0; i < ROWS_PER_SIMD_GROUP; ++i) {
    const int row = i * SIMD_GROUPS + place.simd_group;
    if (row < work.rows && place.lane == 0) {
      device float* to = p.statistics + 2 * (pair_of(p, work, row).number * p.splits + work.split);
      to[0] = running[i].peak;
      to[1] = running[i].total;
    }
  }
}
