// Writes the probabilities, softmax(scale * Q K^T + bias) over the visible keys, to `weights`. rows.cuh says how the
// work is divided.
//
// Constants: HAS_BIAS, Bias (its type), HAS_MASK.
#include "materialized/rows.cuh"

struct Params {
  Array query, key, bias, mask, weights;
  ScoreOptions options;
};

static_assert(OPERANDS_BYTES + STAGING_BYTES == SHARED_BYTES, "the planner counts shared memory differently");

// The lowest finite value. As the initial row maximum, it gives a hidden score the probability 0 and not NaN.
constexpr Real LOWEST = IS_FLOAT64 ? -1.7976931348623157e308 : -3.4028234663852886e38;

DEVICE Real larger(Real a, Real b) { return IS_FLOAT64 ? fmax(double(a), double(b)) : fmaxf(a, b); }

// Returns exp(score - maximum). It subtracts first, because a score near LOWEST would overflow if scaled by LOG2_E.
DEVICE Real exp_relative(Real score, Real maximum) {
  return IS_FLOAT64 ? exp(double(score - maximum)) : fast_exp2((score - maximum) * LOG2_E);
}

// Returns a * b + c with one rounding, so that both passes get the same scores. Otherwise the compiler might fuse the
// scaling with a later subtraction in only one of them.
DEVICE Real multiply_add(Real a, Real b, Real c) {
  return IS_FLOAT64 ? fma(double(a), double(b), double(c)) : fmaf(a, b, c);
}

// Computes warp tiles of scores: scaled, with the bias added, and with hidden ones set to minus infinity.
class Scores {
 public:
  DEVICE Scores(const Params& p, const QueryBlock& own)
      : p_(p), own_(own), gemm_(own, p.query, p.key), scale_(scale_of(p.options, own.flat_head)) {}

  DEVICE WarpTile tile_at(int block) {
    const int query = own_.warp_query(), key = block * BLOCK_COLUMNS;
    const u32 kept = HAS_MASK ? kept_bits(query, key) : 0;
    WarpTile scores = gemm_.tile_at(block);
    if constexpr (HAS_BIAS) {
      const auto bias = Matrix<Bias>::of(p_.bias, own_.flat_head);
      scores.for_each([&](Real& x, int i) {
        const Real added = convert<Real>(bias.nearest(query + WarpTile::row_of(i), key + WarpTile::column_of(i)));
        x = added == minus_infinity() ? added : multiply_add(x, scale_, added);
      });
    } else {
      scores.for_each([&](Real& x, int) { x = multiply_add(x, scale_, 0); });
    }
    if constexpr (HAS_MASK) scores.for_each([&](Real& x, int i) { x = kept >> i & 1 ? x : minus_infinity(); });
    if (own_.mask.is_partial({query, query + WARP_ROWS}, {key, key + BLOCK_COLUMNS})) {
      float marks[WarpTile::SIZE] = {};  // `apply` takes only floats.
      own_.mask.apply(marks, query + lane_row(), key + lane_column());
      scores.for_each([&](Real& x, int i) { x = marks[i] < 0 ? minus_infinity() : x; });
    }
    return scores;
  }

 private:
  // Returns the dense mask as one bit for each of the lane's elements, so that it can be read ahead of the GEMM and
  // kept in one register.
  DEVICE u32 kept_bits(int query, int key) const {
    const auto mask = Matrix<u8>::of(p_.mask, own_.flat_head);
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < WarpTile::SIZE; ++i)
      bits |= u32(mask.nearest(query + WarpTile::row_of(i), key + WarpTile::column_of(i)) != 0) << i;
    return bits;
  }

  const Params& p_;
  const QueryBlock& own_;
  BlockGemm gemm_;
  Real scale_;
};

KERNEL(THREADS, 2) jaxattn_materialized_softmax(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::of_cta(p.options);
  Scores scores(p, own);

  // The first pass is an online softmax. Each lane tracks only its own columns, so the loop needs no shuffles.
  Real maximum[2] = {LOWEST, LOWEST}, sum[2] = {};
  for (int block = own.blocks.begin; block < own.blocks.end; ++block) {
    WarpTile tile = scores.tile_at(block);
    const Real before[2] = {maximum[0], maximum[1]};
    tile.for_each(
        [&](Real x, int i) { maximum[WarpTile::lane_row_of(i)] = larger(maximum[WarpTile::lane_row_of(i)], x); });
    Real added[2] = {};
    tile.for_each(
        [&](Real x, int i) { added[WarpTile::lane_row_of(i)] += exp_relative(x, maximum[WarpTile::lane_row_of(i)]); });
#pragma unroll
    for (int r = 0; r < 2; ++r) sum[r] = sum[r] * exp_relative(before[r], maximum[r]) + added[r];
  }

  Real factor[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Real lane_max = maximum[r];
    maximum[r] = across_row(lane_max, [](Real a, Real b) { return larger(a, b); });
    const Real total = row_sum(sum[r] * exp_relative(lane_max, maximum[r]));
    factor[r] = total == 0 ? 0 : 1 / total;
  }

  const auto weights = Matrix<Element>::of(p.weights, own.flat_head);
  const StagingTile staging = own_staging(shared_base() + OPERANDS_BYTES);
  for (int block = own.blocks.begin; block < own.blocks.end; ++block) {
    WarpTile tile = scores.tile_at(block);
    tile.for_each([&](Real& x, int i) {
      const int r = WarpTile::lane_row_of(i);
      x = x == minus_infinity() ? 0 : exp_relative(x, maximum[r]) * factor[r];  // The factor may be NaN.
    });
    tile.store(staging, own.warp_tile_in(weights, block));
  }
  own.clear_unseen(staging, weights);
}
