// Adds up the matrices, and perhaps the rows, that share an element of the bias or of the scale.
//
// A thread makes one element of the result. Where those are too few to fill the GPU, the result has several parts, each
// the sum of a slice of the addends, and a second launch adds up the parts.
//
// Constants: the types Addend, Real (of the sum) and Result.
#include "constants.cuh"
#include "materialized/array.cuh"

struct Params {
  const Addend* addends;  // [pairs, rows * summed_rows, columns], where one of the two counts of rows is 1.
  Result* result;         // [parts, matrices, rows, columns]
  Terms terms;
  i64 matrices, rows, summed_rows, columns;
  i64 parts, addends_per_part;
};

KERNEL(THREADS, 1) jaxattn_materialized_sum(PARAMS(Params) p) {
  const i64 index = i64(block_index()) * THREADS + thread_index(), size = p.rows * p.columns;
  if (index >= p.parts * p.matrices * size) return;
  const i64 within = index % size, number = index / size % p.matrices, part = index / size / p.matrices;

  Real total = 0;
  i64 left = p.addends_per_part, row = part * left % p.summed_rows;
  for (i64 term = part * left / p.summed_rows; term < p.terms.count && left > 0; ++term, row = 0) {
    const Addend* column = p.addends + pair_of(p.terms, number, term) * p.summed_rows * size + within;
    Real sum = 0;
    for (; row < p.summed_rows && left > 0; ++row, --left) sum += convert<Real>(column[row * p.columns]);
    total += sum;
  }
  p.result[index] = convert<Result>(total);
}
