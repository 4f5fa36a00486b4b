// Computes result = scale * coefficients @ vectors, summed over the flat heads that share the result. The coefficients
// are a matrix [q_len, kv_len].
//
// With P or dS as the coefficients, this gives the output, dV, dQ and dK. A CTA owns BLOCK_ROWS x BLOCK_COLUMNS of one
// result matrix, WARP_ROWS rows for each warp, and adds up its flat heads in a fixed order. It skips the blocks of
// coefficients that causality makes zero.
//
// A hidden score's coefficient is zero, but zero times NaN or infinity is NaN. So with a mask or a bias, a thread
// recomputes each of its results that is not finite, slowly, from the visible query-key pairs alone.
//
// Constants: PER_KEY (the result has a row for each key, so the coefficients are transposed), HAS_BIAS, Bias, HAS_MASK.
#include "materialized/score_options.cuh"
#include "materialized/warp_tile.cuh"

struct Params {
  Array coefficients, vectors, result, bias, mask;
  AddendHeads addend_heads;
  ScoreOptions options;
};

using Coefficients = Operand<BLOCK_ROWS, BLOCK_COLUMNS, PER_KEY>;
using Vectors = Operand<BLOCK_COLUMNS, BLOCK_COLUMNS, true>;
static_assert(Coefficients::Storage::BYTES + Vectors::Storage::BYTES == SHARED_BYTES && STAGING_BYTES <= SHARED_BYTES,
              "the planner counts shared memory differently");

// Recomputes one element of the result without the tensor cores, skipping hidden query-key pairs.
DEVICE Real from_visible_pairs(const Params& p, int matrix, int row, int column) {
  Real total = 0;
#pragma unroll 1
  for (int addend = 0; addend < p.addend_heads.count; ++addend) {
    const int flat_head = flat_head_of(p.addend_heads, matrix, addend);
    const auto coefficients = Matrix<Element>::of(p.coefficients, flat_head),
               vectors = Matrix<Element>::of(p.vectors, flat_head);
    const Mask mask = mask_of(p.options, flat_head);
    const Span others = PER_KEY ? mask.queries_seeing({row, row + 1}) : mask.keys_seen_by({row, row + 1});
    Real sum = 0;
#pragma unroll 1
    for (int other = others.begin; other < others.end && sum == sum; ++other) {
      const int query = PER_KEY ? other : row, key = PER_KEY ? row : other;
      if (HAS_MASK && !Matrix<u8>::of(p.mask, flat_head).nearest(query, key)) continue;
      if (HAS_BIAS && convert<Real>(Matrix<Bias>::of(p.bias, flat_head).nearest(query, key)) == minus_infinity())
        continue;
      sum += convert<Real>(*coefficients.at(query, key)) * convert<Real>(*vectors.at(other, column));
    }
    total += scale_of(p.options, flat_head) * sum;
  }
  return total;
}

KERNEL(THREADS, 2) jaxattn_materialized_matmul(PARAMS(Params) p) {
  // Neighbouring CTAs take the same coefficients, so that only one of them reads those from DRAM.
  const u32 across = ceil_div(p.result.columns, BLOCK_COLUMNS), down = ceil_div(p.result.rows, BLOCK_ROWS);
  const int column = block_index() % across * BLOCK_COLUMNS;
  const int row = block_index() / across % down * BLOCK_ROWS;
  const int matrix = block_index() / across / down;
  const Span rows{row, row + BLOCK_ROWS};
  const Coefficients a{{shared_base()}};
  const Vectors b{{a.tile.end()}};

  WarpTile total{};
  for (int addend = 0; addend < p.addend_heads.count; ++addend) {
    const int flat_head = flat_head_of(p.addend_heads, matrix, addend);
    const auto coefficients = Matrix<Element>::of(p.coefficients, flat_head),
               vectors = Matrix<Element>::of(p.vectors, flat_head);
    const Mask mask = mask_of(p.options, flat_head);
    const Span blocks = (PER_KEY ? mask.queries_seeing(rows) : mask.keys_seen_by(rows)).blocks(BLOCK_COLUMNS);
    WarpTile sum{};
    for (int block = blocks.begin; block < blocks.end; ++block) {
      a.start_load(coefficients, row, block * BLOCK_COLUMNS);
      b.start_load(vectors, column, block * BLOCK_COLUMNS);
      finish_loads();
      sync_block();
      sum.mma(a, b);
      sync_block();
    }
    const Real scale = scale_of(p.options, flat_head);
    total.for_each([&](Real& x, int i) { x += scale * sum.at[i]; });
  }
  const auto result = Matrix<Element>::at_index(p.result, matrix).from(row + warp_row(), column);
  total.store(own_staging(shared_base()), result);

  if constexpr (HAS_MASK || HAS_BIAS) {
    u32 non_finite = 0;
    total.for_each([&](Real x, int i) { non_finite |= u32(x * 0 != 0) << i; });
    sync_warp();  // Other lanes stored this lane's results, and those stores must come first.
#pragma unroll 1
    for (int i = 0; non_finite; ++i, non_finite >>= 1) {
      const int r = WarpTile::row_of(i), c = WarpTile::column_of(i);
      if (!(non_finite & 1) || !result.has(r, c)) continue;
      *result.at(r, c) = convert<Element>(from_visible_pairs(p, matrix, row + warp_row() + r, column + c));
    }
  }
}
