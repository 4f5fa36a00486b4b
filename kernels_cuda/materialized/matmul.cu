// result = the sum over its terms of scale * coefficients vectors, where the coefficients are [q_len, kv_len].
//
// With the weights or the scores' gradient as coefficients, this gives the output and the gradients of query, key and
// value. A block owns BLOCK_ROWS x BLOCK_COLUMNS of one result, WARP_ROWS for each warp, and adds up all its terms in
// order. It skips coefficients that causality makes zero.
//
// A hidden pair's coefficient is zero, which lets NaN and infinity through the tensor cores. So with a mask or a bias,
// a thread redoes each of its results that is not finite, slowly, from the visible pairs alone.
//
// Constants: PER_KEY (the result has a row for each key, so the coefficients are transposed), HAS_BIAS, Bias, HAS_MASK.
#include "materialized/score_options.cuh"
#include "materialized/warp_tile.cuh"

struct Params {
  Array coefficients, vectors, result, bias, mask;
  Terms terms;
  ScoreOptions scoring;
};

using Coefficients = Operand<BLOCK_ROWS, BLOCK_COLUMNS, PER_KEY>;
using Vectors = Operand<BLOCK_COLUMNS, BLOCK_COLUMNS, true>;
static_assert(Coefficients::Storage::BYTES + Vectors::Storage::BYTES == SHARED_BYTES && STAGES_BYTES <= SHARED_BYTES,
              "the planner counts shared memory differently");

DEVICE Real from_visible_pairs(const Params& p, int number, int row, int column) {
  Real total = 0;
#pragma unroll 1
  for (int term = 0; term < p.terms.count; ++term) {
    const int pair = pair_of(p.terms, number, term);
    const auto coefficients = Matrix<Element>::of(p.coefficients, pair), vectors = Matrix<Element>::of(p.vectors, pair);
    const Mask mask = mask_of(p.scoring, pair);
    const Span others = PER_KEY ? mask.queries_seeing({row, row + 1}) : mask.keys_seen_by({row, row + 1});
    Real sum = 0;
#pragma unroll 1
    for (int other = others.begin; other < others.end && sum == sum; ++other) {
      const int query = PER_KEY ? other : row, key = PER_KEY ? row : other;
      if (HAS_MASK && !Matrix<u8>::of(p.mask, pair).nearest(query, key)) continue;
      if (HAS_BIAS && convert<Real>(Matrix<Bias>::of(p.bias, pair).nearest(query, key)) == minus_infinity()) continue;
      sum += convert<Real>(*coefficients.at(query, key)) * convert<Real>(*vectors.at(other, column));
    }
    total += scale_of(p.scoring, pair) * sum;
  }
  return total;
}

KERNEL(THREADS, 2) jaxattn_materialized_matmul(PARAMS(Params) p) {
  // Neighbouring blocks take the same coefficients, so that only one of them reads those from DRAM.
  const u32 across = ceil_div(p.result.columns, BLOCK_COLUMNS), down = ceil_div(p.result.rows, BLOCK_ROWS);
  const int column = block_index() % across * BLOCK_COLUMNS;
  const int row = block_index() / across % down * BLOCK_ROWS;
  const int number = block_index() / across / down;
  const Span rows{row, row + BLOCK_ROWS};
  const Coefficients a{{shared_base()}};
  const Vectors b{{a.tile.end()}};

  Patch total{};
  for (int term = 0; term < p.terms.count; ++term) {
    const int pair = pair_of(p.terms, number, term);
    const auto coefficients = Matrix<Element>::of(p.coefficients, pair), vectors = Matrix<Element>::of(p.vectors, pair);
    const Mask mask = mask_of(p.scoring, pair);
    const Span blocks = (PER_KEY ? mask.queries_seeing(rows) : mask.keys_seen_by(rows)).blocks(BLOCK_COLUMNS);
    Patch sum{};
    for (int block = blocks.begin; block < blocks.end; ++block) {
      a.start_load(coefficients, row, block * BLOCK_COLUMNS);
      b.start_load(vectors, column, block * BLOCK_COLUMNS);
      finish_loads();
      sync_block();
      sum.mma(a, b);
      sync_block();
    }
    const Real scale = scale_of(p.scoring, pair);
    total.for_each([&](Real& x, int i) { x += scale * sum.at[i]; });
  }
  const auto result = Matrix<Element>::numbered(p.result, number).from(row + warp_row(), column);
  total.store(own_stage(shared_base()), result);

  if constexpr (HAS_MASK || HAS_BIAS) {
    u32 spoilt = 0;
    total.for_each([&](Real x, int i) { spoilt |= u32(x * 0 != 0) << i; });
    sync_warp();  // Other lanes have stored this one's results.
#pragma unroll 1
    for (int i = 0; spoilt; ++i, spoilt >>= 1) {
      const int r = Patch::row_of(i), c = Patch::column_of(i);
      if (!(spoilt & 1) || !result.has(r, c)) continue;
      *result.at(r, c) = convert<Element>(from_visible_pairs(p, number, row + warp_row() + r, column + c));
    }
  }
}
