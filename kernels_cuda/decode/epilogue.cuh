// The epilogue of the decoding kernels. A split that is its sequence's only one writes `out` and `lse`. Any other
// writes a partial result to its slot, and combine.cu merges those.
//
// A row is a pair of a query and a head, numbered query * heads + head. In a ragged batch each token has a result and
// slots of its own, so its rows are just the heads.
//
// Partial outputs are float32. A kernel that spends much of its time writing them may use float16, with a power-of-two
// scale for each half of a row. That is allowed only for a bfloat16 output, whose own rounding is eight times as
// coarse.
//
// Constants: Out, PartialSum, VALUE_DIM, and those of split_kv_scheduler.cuh.
#pragma once

#include "decode/combination.cuh"
#include "decode/split_kv_scheduler.cuh"
#include "ptx/math.cuh"

constexpr int PARTIAL_COLUMNS = VALUE_DIM ? round_up(VALUE_DIM, 4) : 4;

// A row's online softmax state over some keys. It is not folded into a log-sum-exp, because log(sum) would be lost
// beside a very large bias.
struct alignas(8) SoftmaxStats {
  float row_max;  // A score in natural units, which may lag the true maximum. Minus infinity if no key was seen.
  float sum;      // The sum of exp(score - row_max).
};

// What a CTA group does in combine.cu. The groups that had a sequence's splits after the first share the work of
// combining that sequence.
struct alignas(16) CombineTask {
  int batch, first_slot;
  int split_index, split_count;  // As in Split. An index of 0 means that the group has nothing to combine.
};

struct Results {
  Out* out;                     // [batch, rows, VALUE_DIM]
  float* lse;                   // [batch, rows]
  PartialSum* partial_out;      // [slots, rows, PARTIAL_COLUMNS]: unnormalised P V, relative to `row_max`.
  float* partial_scales;        // [slots, rows, 2]; used only with float16 partials.
  SoftmaxStats* partial_stats;  // [slots, rows]
  CombineTask* combine_tasks;   // [cta_groups]
  BatchedArray sinks;           // float [heads]
  BatchedArray value_scales;    // float [kv_heads]
  int rows;
  FastDivmod heads, heads_per_kv;
};

// One thread of each CTA group calls this with the group's first split, or with `Split{}` if it has none.
DEVICE void write_combine_task(const Results& r, int cta_group, const Split& first) {
  r.combine_tasks[cta_group] = {first.batch, first.slot - first.index, first.index, first.count};
}

// Returns exp(score - row_max). A score of minus infinity gives 0 even if `row_max` is minus infinity too.
DEVICE float exp_relative(float score, float row_max) {
  return fast_exp2((score - (row_max == minus_infinity() ? 0 : row_max)) * LOG2_E);
}

struct FinalRow {
  float factor;  // This factor turns the row's accumulated P V into its output.
  float lse;
};

// Applies the attention sink and the value scale. `stats` must cover all of the row's keys.
DEVICE FinalRow finalize_row(const Results& r, int batch, int row, SoftmaxStats stats) {
  const int head = remainder_of(row, r.heads);
  const float logit = r.sinks.data ? batch_slice_of<float>(r.sinks, batch)[head] : minus_infinity();
  const float sink = min_or_nan(logit, LARGEST_FLOAT);
  const float scale =
      r.value_scales.data ? batch_slice_of<float>(r.value_scales, batch)[floor_div(head, r.heads_per_kv)] : 1;
  const float row_max = fmaxf(stats.row_max, sink), rescale = exp_relative(stats.row_max, row_max);
  const float sum = stats.sum * rescale + exp_relative(sink, row_max);
  if (sum == 0) return {0, minus_infinity()};
  return {rescale * fast_reciprocal(sum) * scale, max_or_nan(fmaf(fast_log2(sum), LN_2, row_max), logit)};
}

// Writes N neighbouring columns of a row of WIDTH, from `column` on, which is a multiple of N.
template <int WIDTH, typename T, int N>
DEVICE void store_columns(T* row, int column, const float (&x)[N]) {
  if constexpr (WIDTH % N != 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) store_columns<WIDTH, T, 1>(row, column + i, {x[i]});
  } else if (column < WIDTH) {
    if constexpr (is_same<T, float>) {
      Vector<float, N> floats;
#pragma unroll
      for (int i = 0; i < N; ++i) floats.at[i] = x[i];
      *reinterpret_cast<Vector<float, N>*>(row + column) = floats;
    } else if constexpr (N == 1) {
      row[column] = {u16(pack<T>(x[0], 0))};
    } else {
      Vector<u32, N / 2> pairs;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pairs.at[i] = pack<T>(x[2 * i], x[2 * i + 1]);
      *reinterpret_cast<Vector<u32, N / 2>*>(row + column) = pairs;
    }
  }
}

// Writes one row of a split's result, final or partial. Several threads may construct a writer for the same row, and
// each write some of its columns.
class RowWriter {
 public:
  // `stats` cover the split's keys.
  DEVICE RowWriter(const Results& r, const Destination& to, int row, SoftmaxStats stats)
      : r_(r), stats_(stats), is_final_(to.is_final), flat_row_(i64(to.index) * r.rows + row) {
    if (is_final_) final_row_ = finalize_row(r, to.batch, row, stats);
  }

  // For a kernel that stores a final row by itself: where it goes, and what multiplies the accumulated columns.
  DEVICE Out* final_row() const { return r_.out + flat_row_ * VALUE_DIM; }
  DEVICE float final_factor() const { return final_row_.factor; }

  // Writes the log-sum-exp or the partial statistics. Only one of the row's threads calls this.
  DEVICE void write_stats() const {
    if (is_final_) {
      r_.lse[flat_row_] = final_row_.lse;
    } else {
      r_.partial_stats[flat_row_] = stats_;
    }
  }

  // `sums(i, x)` sets x to the N accumulated columns that start at first + i * stride. The padding columns from
  // VALUE_DIM up to PARTIAL_COLUMNS must be given too; any beyond those are dropped.
  template <int RUNS, int N, typename Sums>
  DEVICE void write_columns(int first, int stride, Sums sums) const {
    float x[N];
    if (is_final_) {
#pragma unroll
      for (int i = 0; i < RUNS; ++i) {
        sums(i, x);
#pragma unroll
        for (float& each : x) each *= final_row_.factor;
        store_columns<VALUE_DIM>(r_.out + flat_row_ * VALUE_DIM, first + i * stride, x);
      }
    } else {
#pragma unroll
      for (int i = 0; i < RUNS; ++i) {
        sums(i, x);
        store_columns<PARTIAL_COLUMNS>(r_.partial_out + flat_row_ * PARTIAL_COLUMNS, first + i * stride, x);
      }
    }
  }

 private:
  const Results& r_;
  SoftmaxStats stats_;
  bool is_final_;
  i64 flat_row_;
  FinalRow final_row_ = {};
};
