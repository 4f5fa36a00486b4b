// Split-KV attention (flash-decoding) for a few queries, over a KV cache or dense keys. It uses no simdgroup_matrix.
//
// A row is one query in one query head. A threadgroup takes up to ROWS rows of one GQA group and one split of their
// keys, so it reads each key and value once for all those rows. It works through the split in blocks of 128 keys:
//
//   1. QK: four lanes share a key, and multiply it by each row.              Barrier: the raw scores are written.
//   2. Online softmax: each SIMD group takes one row at a time.              Barrier: P is written.
//   3. PV: a thread takes four columns of some of the values, for all rows.  Barrier: P is read.
//
// decode/combine.metal merges the splits.
//
// Constants: Element, Key, Value, HEAD_DIM, ROTARY_DIM, VALUE_DIM, ROWS, and those of attention/scores.h.
#include "attention/scores.h"

constant constexpr int BLOCK_KV = THREADS;
constant constexpr int SIMD_GROUPS = THREADS / LANES;
constant constexpr int ROWS_PER_SIMD_GROUP = ceil_div(ROWS, SIMD_GROUPS);
// These are row lengths in float4 vectors. In a staged query, the rotary columns follow the others.
constant constexpr int HEAD_VECS = ceil_div(HEAD_DIM, 4), QUERY_VECS = HEAD_VECS + ceil_div(ROTARY_DIM, 4);
constant constexpr int VALUE_VECS = ceil_div(VALUE_DIM, 4);
// For PV, the threads form groups that each span one value's columns. A group takes every VALUE_GROUPS-th value.
constant constexpr int VALUE_GROUPS = THREADS / VALUE_VECS;

static_assert(VALUE_GROUPS >= 1, "VALUE_DIM is too large for one threadgroup");

struct Params {
  ScoreParams scores;
  const device Element* query;      // [batch, q_len, heads, HEAD_DIM]
  const device Element* query_pe;   // [batch, q_len, heads, ROTARY_DIM], or null.
  BatchedArray key, key_pe, value;  // The KV cache. Each batch slice is [slots, kv_heads, dim].
  const device float* key_scale;    // [batch, kv_heads], or null.
  const device int* page_table;     // [batch, table_size], or null. Its entries may be out of range.
  const device int* first_key;      // [batch], or null. Keys before this one are hidden.
  device float* partial_out;        // [batch, q_len, heads, splits, VALUE_DIM]: unnormalised outputs.
  device float* partial_stats;      // [batch, q_len, heads, splits, 2]: row_max and row_sum.
  int kv_heads, heads_per_kv, splits;
  int pages, page_size, table_size;
};

struct SharedMemory {
  threadgroup float4* queries;  // [ROWS, QUERY_VECS]
  threadgroup float4* acc;      // [THREADS]: each thread's accumulator for one row, in the epilogue.
  threadgroup float* probs;     // [ROWS, BLOCK_KV]: raw scores, and then P, which is -1 for a hidden key.
  threadgroup int* slots;       // [BLOCK_KV]: each key's slot in the KV cache, or -1.
  threadgroup float* rescales;  // [ROWS]: the online softmax's factor for the accumulator.
};

static_assert(16 * (ROWS * QUERY_VECS + THREADS) + 4 * (ROWS * BLOCK_KV + BLOCK_KV + ROWS) <= SHARED_BYTES,
              "the host gives too little threadgroup memory");

DEVICE SharedMemory partition_shared(threadgroup float* memory) {
  threadgroup float4* queries = reinterpret_cast<threadgroup float4*>(memory);
  threadgroup float* probs = memory + 4 * (ROWS * QUERY_VECS + THREADS);
  threadgroup int* slots = reinterpret_cast<threadgroup int*>(probs + ROWS * BLOCK_KV);
  return SharedMemory{queries, queries + ROWS * QUERY_VECS, probs, slots, probs + ROWS * BLOCK_KV + BLOCK_KV};
}

// The threadgroup's rows and split. If it has fewer than ROWS rows, the spare ones repeat the last and are not stored.
struct WorkTile {
  int batch, kv_head, split;
  int first_row, rows;
};

struct QueryRow {
  int query, head;
  i64 flat_index;  // The row's index in [batch, q_len, heads].
};

DEVICE WorkTile work_of(const thread Params& p, u32 index) {
  const int all_rows = p.scores.mask.q_len * p.heads_per_kv;
  const int first_row = pop_coordinate(index, ceil_div(all_rows, ROWS)) * ROWS;
  const int kv_head = pop_coordinate(index, p.kv_heads);
  const int split = pop_coordinate(index, p.splits);
  return WorkTile{int(index), kv_head, split, first_row, metal::min(all_rows - first_row, ROWS)};
}

DEVICE QueryRow query_row_of(const thread Params& p, WorkTile work, int row) {
  const int flat = work.first_row + metal::min(row, work.rows - 1);
  const int query = flat / p.heads_per_kv, head = work.kv_head * p.heads_per_kv + flat % p.heads_per_kv;
  return QueryRow{query, head, (i64(work.batch) * p.scores.mask.q_len + query) * p.scores.heads + head};
}

// This split's share of the keys that any of the rows sees. It does not depend on the other sequences in the batch.
DEVICE Range split_keys(const thread Params& p, WorkTile work) {
  const QueryRow first = query_row_of(p, work, 0), last = query_row_of(p, work, ROWS - 1);
  const Range seen = Scores(p.scores, work.batch, first.head).keys_seen_by(first.query, last.query - first.query + 1);
  const Range all = range_of(metal::max(seen.begin, p.first_key != nullptr ? p.first_key[work.batch] : 0), seen.end);
  const int keys_per_split = ceil_div(ceil_div(all.end - all.begin, BLOCK_KV), p.splits) * BLOCK_KV;
  return range_of(all.begin + work.split * keys_per_split,
                  metal::min(all.begin + (work.split + 1) * keys_per_split, all.end));
}

// A key's slot in the KV cache. A key whose page is not in the pool gets -1, and is hidden.
DEVICE int slot_of(const thread Params& p, int batch, int key) {
  if (p.page_table == nullptr) return key;
  const int page = p.page_table[i64(batch) * p.table_size + key / p.page_size];
  return page >= 0 && page < p.pages ? page * p.page_size + key % p.page_size : -1;
}

template <typename T, int WIDTH>
DEVICE const device T* cached_row(const thread Params& p, BatchedArray cache, WorkTile work, int slot) {
  return batch_slice_of<T>(cache, work.batch) + (i64(slot) * p.kv_heads + work.kv_head) * WIDTH;
}

// Copies the rows' queries to threadgroup memory, with the scale of a quantised key cache folded in.
DEVICE void stage_queries(const thread Params& p, WorkTile work, SharedMemory shared, int tid) {
  const float key_scale = p.key_scale != nullptr ? p.key_scale[i64(work.batch) * p.kv_heads + work.kv_head] : 1.0f;
  for (int i = tid; i < ROWS * QUERY_VECS; i += THREADS) {
    const i64 flat_index = query_row_of(p, work, i / QUERY_VECS).flat_index;
    const int vec = i % QUERY_VECS;
    const float4 x = vec < HEAD_VECS
                         ? load_columns<HEAD_DIM>(p.query + flat_index * HEAD_DIM, 4 * vec)
                         : load_columns<ROTARY_DIM>(p.query_pe + flat_index * ROTARY_DIM, 4 * (vec - HEAD_VECS));
    shared.queries[i] = x * key_scale;
  }
}

struct PerRow {
  float at[ROWS];
};

// Adds this lane's quarter of the dot product of `key` with each row.
template <int WIDTH, typename T>
DEVICE void add_qk(thread PerRow& qk, const device T* key, const threadgroup float4* queries, int quad_lane) {
  for (int vec = quad_lane; 4 * vec < WIDTH; vec += 4) {
    const float4 x = load_columns<WIDTH>(key, 4 * vec);
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float4 query = queries[row * QUERY_VECS + vec];
      qk.at[row] += metal::dot(query, x);
    }
  }
}

// Step 1 writes the block's raw scores and slots. Lanes past the block's end repeat its last key.
DEVICE void compute_qk(const thread Params& p, WorkTile work, Range keys, SharedMemory shared, int tid) {
  const int quad_lane = tid % 4;
  for (int start = 0; start < keys.end - keys.begin; start += THREADS / 4) {
    const int column = start + tid / 4;
    const int slot = slot_of(p, work.batch, metal::min(keys.begin + column, keys.end - 1));
    PerRow qk;
    UNROLL for (int row = 0; row < ROWS; ++row) qk.at[row] = 0.0f;
    if (slot >= 0) add_qk<HEAD_DIM>(qk, cached_row<Key, HEAD_DIM>(p, p.key, work, slot), shared.queries, quad_lane);
    if (ROTARY_DIM > 0 && slot >= 0) {
      const device Element* rotary = cached_row<Element, ROTARY_DIM>(p, p.key_pe, work, slot);
      add_qk<ROTARY_DIM>(qk, rotary, shared.queries + HEAD_VECS, quad_lane);
    }
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float two = qk.at[row] + shuffle_xor(qk.at[row], 1), four = two + shuffle_xor(two, 2);
      if (quad_lane == row % 4) shared.probs[row * BLOCK_KV + column] = four;
    }
    if (quad_lane == 0) shared.slots[column] = slot;
  }
}

// Step 2 turns one row's raw scores into P, and returns the row's new state. A whole SIMD group calls it together.
DEVICE SoftmaxState online_softmax(const thread Params& p, WorkTile work, Range keys, int row, SoftmaxState before,
                                   SharedMemory shared, int lane) {
  const QueryRow query_row = query_row_of(p, work, row);
  const Scores scores(p.scores, work.batch, query_row.head);
  const Range row_keys = scores.keys_seen_by(query_row.query, 1);
  threadgroup float* probs = shared.probs + row * BLOCK_KV + lane;
  float s[BLOCK_KV / LANES];
  bool visible[BLOCK_KV / LANES];
  float row_max = before.row_max;
  UNROLL for (int i = 0; i < BLOCK_KV / LANES; ++i) {
    const int key = keys.begin + i * LANES + lane;
    visible[i] = key < keys.end && contains(row_keys, key) && shared.slots[i * LANES + lane] >= 0 &&
                 scores.keeps_pair(query_row.query, key) && scores.bias_keeps(query_row.query, key);
    s[i] = visible[i] ? scores.evaluate(probs[i * LANES], query_row.query, key).score : minus_infinity();
    row_max = metal::fmax(row_max, s[i]);
  }
  row_max = metal::simd_max(row_max);
  float block_sum = 0.0f;
  UNROLL for (int i = 0; i < BLOCK_KV / LANES; ++i) {
    const float prob = shifted_exp(s[i], row_max);
    block_sum += prob;
    probs[i * LANES] = visible[i] ? scores.apply_dropout(prob, query_row.query, keys.begin + i * LANES + lane) : -1.0f;
  }
  const float rescale = shifted_exp(before.row_max, row_max);
  if (lane == 0) shared.rescales[row] = rescale;
  return SoftmaxState{row_max, before.row_sum * rescale + metal::simd_sum(block_sum)};
}

struct Accumulator {
  float4 at[ROWS];
};

// Step 3 rescales the accumulator and adds P V. It skips hidden keys, whose values may hold NaN.
DEVICE void accumulate_pv(thread Accumulator& acc, const thread Params& p, WorkTile work, Range keys,
                          SharedMemory shared, int tid) {
  if (tid >= VALUE_GROUPS * VALUE_VECS) return;
  UNROLL for (int row = 0; row < ROWS; ++row) acc.at[row] *= shared.rescales[row];
  for (int column = tid / VALUE_VECS; column < keys.end - keys.begin; column += VALUE_GROUPS) {
    if (shared.slots[column] < 0) continue;
    const device Value* value = cached_row<Value, VALUE_DIM>(p, p.value, work, shared.slots[column]);
    const float4 x = load_columns<VALUE_DIM>(value, tid % VALUE_VECS * 4);
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float prob = shared.probs[row * BLOCK_KV + column];
      if (!(prob < 0.0f)) acc.at[row] += prob * x;
    }
  }
}

// The epilogue adds up the value groups' accumulators, one row at a time, and stores the split's output.
DEVICE void store_partial_out(const thread Accumulator& acc, const thread Params& p, WorkTile work, SharedMemory shared,
                              int tid) {
  UNROLL for (int row = 0; row < ROWS; ++row) {
    shared.acc[tid] = acc.at[row];
    sync_threadgroup();  // The accumulators are written.
    if (tid < VALUE_VECS && row < work.rows) {
      float4 sum = float4(0.0f);
      for (int group = 0; group < VALUE_GROUPS; ++group) sum += shared.acc[group * VALUE_VECS + tid];
      const i64 at = query_row_of(p, work, row).flat_index * p.splits + work.split;
      store_columns<VALUE_DIM>(p.partial_out + at * VALUE_DIM, 4 * tid, sum);
    }
    sync_threadgroup();  // The accumulators are read.
  }
}

DEVICE void run(const thread Params& p, ThreadContext context) {
  const int tid = context.simd_group * LANES + context.lane;
  const WorkTile work = work_of(p, context.threadgroup_index);
  const Range keys = split_keys(p, work);
  const SharedMemory shared = partition_shared(context.shared);
  stage_queries(p, work, shared, tid);
  sync_threadgroup();  // The queries are written.

  SoftmaxState softmax[ROWS_PER_SIMD_GROUP];
  UNROLL for (int i = 0; i < ROWS_PER_SIMD_GROUP; ++i) softmax[i] = SoftmaxState{minus_infinity(), 0.0f};
  Accumulator acc;
  UNROLL for (int row = 0; row < ROWS; ++row) acc.at[row] = float4(0.0f);
  for (int first = keys.begin; first < keys.end; first += BLOCK_KV) {
    const Range block = {first, metal::min(first + BLOCK_KV, keys.end)};
    compute_qk(p, work, block, shared, tid);
    sync_threadgroup();  // The raw scores are written.
    UNROLL for (int i = 0; i < ROWS_PER_SIMD_GROUP; ++i) {
      const int row = i * SIMD_GROUPS + context.simd_group;
      if (row < ROWS) softmax[i] = online_softmax(p, work, block, row, softmax[i], shared, context.lane);
    }
    sync_threadgroup();  // P is written.
    accumulate_pv(acc, p, work, block, shared, tid);
    sync_threadgroup();  // P is read.
  }

  store_partial_out(acc, p, work, shared, tid);
  UNROLL for (int i = 0; i < ROWS_PER_SIMD_GROUP; ++i) {
    const int row = i * SIMD_GROUPS + context.simd_group;
    if (row < work.rows && context.lane == 0) {
      device float* to = p.partial_stats + 2 * (query_row_of(p, work, row).flat_index * p.splits + work.split);
      to[0] = softmax[i].row_max;
      to[1] = softmax[i].row_sum;
    }
  }
}
