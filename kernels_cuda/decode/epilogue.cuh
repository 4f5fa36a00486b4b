// Where the results of a piece go. A piece that is its item's only one writes `out` and `lse`. The others write
// partial results to their slots, and combine.cu finishes those.
//
// A row is a query and a head, numbered query * heads + head.
//
// Partial sums are float32 or, where a kernel's own time goes into writing them, float16 times a power of two for each
// half of a row. That is only for an output in bfloat16, whose own rounding is eight times as coarse.
//
// Constants: Out, PartialSum, VALUE_DIM, and those of split_kv_scheduler.cuh.
#pragma once

#include "decode/split_kv_scheduler.cuh"
#include "ptx/math.cuh"

constexpr int PARTIAL_COLUMNS = VALUE_DIM ? round_up(VALUE_DIM, 4) : 4;

// A softmax over some keys. The two stay apart, because beside a huge bias a logarithm of the sum would be lost.
struct alignas(8) Totals {
  float reference;  // A score in natural units, at or near the greatest. Minus infinity if there is none.
  float sum;        // Of exp(score - reference).
};

// The workers that continue an item, with its pieces after the first, share the work of combining it.
struct alignas(16) Duty {
  int item, first_slot;
  int number, count;  // As in a Piece. The number is 0 if the worker continues no item.
};

struct Results {
  Out* out;                   // [items, rows, VALUE_DIM]
  float* lse;                 // [items, rows]
  PartialSum* partial_out;    // [slots, rows, PARTIAL_COLUMNS]: sums of values, weighted as in `Totals::sum`.
  float* partial_scales;      // [slots, rows, 2], for float16.
  Totals* totals;             // [slots, rows]
  Duty* duties;               // [workers]
  BatchedArray sinks;         // float [heads]
  BatchedArray value_scales;  // float [kv_heads]
  int rows;
  FastDivmod heads, heads_per_kv;
};

// One thread of each worker calls this with the worker's first piece, or with `Piece{}` if it has none.
DEVICE void write_duty(const Results& r, int worker, const Piece& first) {
  r.duties[worker] = {first.item, first.slot - first.number, first.number, first.count};
}

// exp(score - reference), which is 0 for a score of minus infinity, whatever the reference.
DEVICE float relative_weight(float score, float reference) {
  return fast_exp2((score - (reference == minus_infinity() ? 0 : reference)) * LOG2_E);
}

struct Ending {
  float factor;  // Turns the row's sums of values into its output.
  float lse;
};

// `totals` are over all of the row's keys.
DEVICE Ending ending_of(const Results& r, int item, int row, Totals totals) {
  const int head = remainder_of(row, r.heads);
  const float logit = r.sinks.data ? batch_slice_of<float>(r.sinks, item)[head] : minus_infinity();
  const float sink = min_or_nan(logit, LARGEST_FLOAT);
  const float scale =
      r.value_scales.data ? batch_slice_of<float>(r.value_scales, item)[floor_div(head, r.heads_per_kv)] : 1;
  const float reference = fmaxf(totals.reference, sink), share = relative_weight(totals.reference, reference);
  const float sum = totals.sum * share + relative_weight(sink, reference);
  if (sum == 0) return {0, minus_infinity()};
  return {share * fast_reciprocal(sum) * scale, max_or_nan(fmaf(fast_log2(sum), LN_2, reference), logit)};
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

// Where one row of a piece goes. Several threads may make the same one, and each write some of its columns.
class RowWriter {
 public:
  // `totals` are over the piece's keys.
  DEVICE RowWriter(const Results& r, const Piece& piece, int row, Totals totals)
      : r_(r), totals_(totals), is_final_(piece.count == 1) {
    at_ = i64(is_final_ ? piece.item : piece.slot) * r.rows + row;
    if (is_final_) ending_ = ending_of(r, piece.item, row, totals);
  }

  // One thread calls this.
  DEVICE void write_totals() const {
    if (is_final_) {
      r_.lse[at_] = ending_.lse;
    } else {
      r_.totals[at_] = totals_;
    }
  }

  // `sums(i, x)` sets x to N weighted sums of values, which belong in the columns from first + i * stride on. Columns
  // past VALUE_DIM must be given too, up to PARTIAL_COLUMNS; any beyond are dropped.
  template <int RUNS, int N, typename Sums>
  DEVICE void write_columns(int first, int stride, Sums sums) const {
    float x[N];
    if (is_final_) {
#pragma unroll
      for (int i = 0; i < RUNS; ++i) {
        sums(i, x);
#pragma unroll
        for (float& each : x) each *= ending_.factor;
        store_columns<VALUE_DIM>(r_.out + at_ * VALUE_DIM, first + i * stride, x);
      }
    } else {
#pragma unroll
      for (int i = 0; i < RUNS; ++i) {
        sums(i, x);
        store_columns<PARTIAL_COLUMNS>(r_.partial_out + at_ * PARTIAL_COLUMNS, first + i * stride, x);
      }
    }
  }

 private:
  const Results& r_;
  Totals totals_;
  bool is_final_;
  i64 at_;
  Ending ending_ = {};
};
