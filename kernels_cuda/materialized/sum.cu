// Reduces to the gradient of the bias or of the scale, by summing over the flat heads, and perhaps the rows, that share
// an element of it.
//
// A thread computes one element of the result. If those are too few to fill the GPU, the addends are divided into
// splits: the first launch writes a partial sum for each split, and a second launch adds those up.
//
// Constants: the types Addend, Real (the accumulator's) and Result.
#include "constants.cuh"
#include "materialized/array.cuh"

struct Params {
  const Addend* addends;  // [flat heads, rows * summed_rows, columns]; either rows or summed_rows is 1.
  Result* result;         // [splits, matrices, rows, columns]
  AddendHeads addend_heads;
  i64 matrices, rows, summed_rows, columns;
  i64 splits, addends_per_split;
};

KERNEL(THREADS, 1) jaxattn_materialized_sum(PARAMS(Params) p) {
  const i64 index = i64(block_index()) * THREADS + thread_index(), size = p.rows * p.columns;
  if (index >= p.splits * p.matrices * size) return;
  const i64 within = index % size, matrix = index / size % p.matrices, split = index / size / p.matrices;

  Real total = 0;
  i64 left = p.addends_per_split, row = split * left % p.summed_rows;
  for (i64 addend = split * left / p.summed_rows; addend < p.addend_heads.count && left > 0; ++addend, row = 0) {
    const Addend* column = p.addends + flat_head_of(p.addend_heads, matrix, addend) * p.summed_rows * size + within;
    Real sum = 0;
    for (; row < p.summed_rows && left > 0; ++row, --left) sum += convert<Real>(column[row * p.columns]);
    total += sum;
  }
  p.result[index] = convert<Result>(total);
}
