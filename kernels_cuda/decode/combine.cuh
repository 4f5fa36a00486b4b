// Merges the partial results of split-KV decoding, for combine.cu and ragged/combine.cu.
//
// The unit of work is a vector of four columns of one row. Several threads may share a vector: each merges some of the
// splits, and the first then merges their results through shared memory. The order of the sums depends only on the
// number of splits.
//
// Constants: those of epilogue.cuh.
#pragma once

#include "decode/epilogue.cuh"

using Float4 = Vector<float, 4>;
constexpr int VECTORS_PER_ROW = PARTIAL_COLUMNS / 4;
constexpr int MAX_THREADS_PER_VECTOR = 32;  // With this many, a CTA's vectors still cover 64 contiguous bytes.
constexpr int LOADS = 8;                    // Loads in flight per thread. One round then covers a split from each SM.
static_assert(SHARED_BYTES == THREADS * (sizeof(Float4) + sizeof(SoftmaxStats)),
              "the planner counts shared memory differently");

struct Partial {
  SoftmaxStats stats = {minus_infinity(), 0};
  Float4 out = {};
};

template <int N>
DEVICE Partial merge(const Partial (&partials)[N]) {
  Partial merged;
#pragma unroll
  for (const Partial& partial : partials) merged.stats.row_max = fmaxf(merged.stats.row_max, partial.stats.row_max);
#pragma unroll
  for (const Partial& partial : partials) {
    const float rescale = exp_relative(partial.stats.row_max, merged.stats.row_max);
    merged.stats.sum = fmaf(partial.stats.sum, rescale, merged.stats.sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) merged.out.at[i] = fmaf(partial.out.at[i], rescale, merged.out.at[i]);
  }
  return merged;
}

// Merges fetch(i) for every `stride`-th i from `first` up to `end`, fetching LOADS at a time.
template <typename Fetch>
DEVICE Partial reduce(int first, int end, int stride, Fetch fetch) {
  Partial merged;
#pragma unroll 1
  for (; first < end; first += LOADS * stride) {
    Partial partials[LOADS + 1] = {merged};
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const bool exists = first + i * stride < end;  // A branch here would keep the loads from overlapping.
      const Partial partial = fetch(exists ? first + i * stride : first);
      if (exists) partials[i + 1] = partial;
    }
    merged = merge(partials);
  }
  return merged;
}

// Merges the results of the threads that share a vector. All threads must call it; only each vector's first thread gets
// the result.
DEVICE Partial reduce_across_threads(const Partial& own, int vectors_per_cta) {
  const auto out_at = [](int thread) { return shared_base() + thread * sizeof(Float4); };
  const auto stats_at = [&](int thread) { return out_at(THREADS) + thread * sizeof(SoftmaxStats); };
  sync_block();
  store_shared(out_at(thread_index()), own.out);
  store_shared(stats_at(thread_index()), own.stats);
  sync_block();
  return reduce(thread_index(), thread_index() < vectors_per_cta ? THREADS : 0, vectors_per_cta, [&](int thread) {
    return Partial{load_shared<SoftmaxStats>(stats_at(thread)), load_shared<Float4>(out_at(thread))};
  });
}

// Four columns of one row of a Combination.
struct OutputVector {
  const Results& r;
  const Combination& task;
  int row, column;

  DEVICE OutputVector(const Results& r, const Combination& task, u64 vector)
      : r(r), task(task), row(vector / VECTORS_PER_ROW), column(vector % VECTORS_PER_ROW * 4) {}

  DEVICE bool exists() const { return row < r.rows; }

  DEVICE Partial fetch(int split) const {
    const i64 at = i64(task.first_slot + split) * r.rows + min(row, r.rows - 1);
    const PartialSum* sums = r.partial_out + at * PARTIAL_COLUMNS + column;
    Partial partial = {load_constant(r.partial_stats + at)};
    if constexpr (is_same<PartialSum, float>) {
      partial.out = load_constant(reinterpret_cast<const Float4*>(sums));
    } else {
      const auto pairs = load_constant(reinterpret_cast<const Vector<u32, 2>*>(sums));
      const float scale = load_constant(r.partial_scales + 2 * at + (2 * column >= PARTIAL_COLUMNS));
#pragma unroll
      for (int i = 0; i < 4; ++i) partial.out.at[i] = unpack<f16>(pairs.at[i / 2], i % 2) * scale;
    }
    return partial;
  }

  DEVICE void finish(Partial merged) const {
    if (!exists()) return;
    const FinalRow final_row = finalize_row(r, task.batch, row, merged.stats);
    const i64 at = i64(task.result) * r.rows + row;
#pragma unroll
    for (float& x : merged.out.at) x *= final_row.factor;
    store_columns<VALUE_DIM>(r.out + at * VALUE_DIM, column, merged.out.at);
    if (column == 0) r.lse[at] = final_row.lse;
  }
};

// Combines two splits, the usual case in a large batch. A thread takes several vectors, so that it
// still has LOADS loads in flight.
DEVICE void combine_two(const Results& r, const Combination& task, int cta, int ctas) {
  constexpr int VECTORS = LOADS / 2;
  const i64 stride = i64(ctas) * THREADS;
#pragma unroll 1
  for (i64 vector = i64(cta) * THREADS + thread_index(); vector < i64(r.rows) * VECTORS_PER_ROW;
       vector += VECTORS * stride) {
    Partial partials[VECTORS][2];
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      partials[i / 2][i % 2] = OutputVector(r, task, vector + i / 2 * stride).fetch(i % 2);
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) OutputVector(r, task, vector + i * stride).finish(merge(partials[i]));
  }
}

DEVICE void combine_many(const Results& r, const Combination& task, int cta, i64 ctas) {
  int threads_per_vector = 1, vectors_per_cta = THREADS, rank = 0;
  while (threads_per_vector < MAX_THREADS_PER_VECTOR && threads_per_vector * LOADS < task.split_count) {
    threads_per_vector *= 2, vectors_per_cta /= 2;
    rank = 2 * rank + bool(thread_index() & vectors_per_cta);
  }
#pragma unroll 1
  for (i64 first = i64(cta) * vectors_per_cta; first < i64(r.rows) * VECTORS_PER_ROW; first += ctas * vectors_per_cta) {
    const OutputVector output(r, task, first + (thread_index() & (vectors_per_cta - 1)));
    Partial merged = reduce(rank, task.split_count, threads_per_vector, [&](int split) { return output.fetch(split); });
    if (threads_per_vector > 1) merged = reduce_across_threads(merged, vectors_per_cta);
    if (rank == 0) output.finish(merged);
  }
}

// Does the share of one of `ctas` CTAs. All its threads must call it.
DEVICE void combine(const Results& r, const Combination& task, int cta, i64 ctas) {
  if (task.split_count == 2) return combine_two(r, task, cta, ctas);
  combine_many(r, task, cta, ctas);
}
