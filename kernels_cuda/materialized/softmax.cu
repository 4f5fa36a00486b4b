// weights = softmax(scale * query key^T + bias), over the keys that no mask hides. See rows.cuh for who does what.
//
// Constants: HAS_BIAS, Bias (its type), HAS_MASK.
#include "materialized/rows.cuh"

struct Params {
  Array query, key, bias, mask, weights;
  ScoreOptions scoring;
};

static_assert(OPERANDS_BYTES + STAGES_BYTES == SHARED_BYTES, "the planner counts shared memory differently");

// The lowest finite value. As a row's first maximum, it gives a hidden score the weight 0 and not NaN.
constexpr Real LOWEST = IS_FLOAT64 ? -1.7976931348623157e308 : -3.4028234663852886e38;

DEVICE Real larger(Real a, Real b) { return IS_FLOAT64 ? fmax(double(a), double(b)) : fmaxf(a, b); }

// Subtracts first: a score near LOWEST would overflow if it were scaled by LOG2_E.
DEVICE Real exp_relative(Real score, Real maximum) {
  return IS_FLOAT64 ? exp(double(score - maximum)) : fast_exp2((score - maximum) * LOG2_E);
}

// Always rounds once. Left to itself, the compiler might fuse the scaling with a later subtraction in one pass only.
DEVICE Real multiply_add(Real a, Real b, Real c) {
  return IS_FLOAT64 ? fma(double(a), double(b), double(c)) : fmaf(a, b, c);
}

class Scores {
 public:
  DEVICE Scores(const Params& p, const Band& band)
      : p_(p), band_(band), products_(band, p.query, p.key), scale_(scale_of(p.scoring, band.pair)) {}

  DEVICE Patch with(int block) {
    const int query = band_.warp_query(), key = block * BLOCK_COLUMNS;
    const u32 kept = HAS_MASK ? kept_bits(query, key) : 0;
    Patch scores = products_.with(block);
    if constexpr (HAS_BIAS) {
      const auto bias = Matrix<Bias>::of(p_.bias, band_.pair);
      scores.for_each([&](Real& x, int i) {
        const Real added = convert<Real>(bias.nearest(query + Patch::row_of(i), key + Patch::column_of(i)));
        x = added == minus_infinity() ? added : multiply_add(x, scale_, added);
      });
    } else {
      scores.for_each([&](Real& x, int) { x = multiply_add(x, scale_, 0); });
    }
    if constexpr (HAS_MASK) scores.for_each([&](Real& x, int i) { x = kept >> i & 1 ? x : minus_infinity(); });
    if (band_.mask.is_partial({query, query + WARP_ROWS}, {key, key + BLOCK_COLUMNS})) {
      float marks[Patch::SIZE] = {};  // `apply` takes only floats.
      band_.mask.apply(marks, query + lane_row(), key + lane_column());
      scores.for_each([&](Real& x, int i) { x = marks[i] < 0 ? minus_infinity() : x; });
    }
    return scores;
  }

 private:
  // A bit for each element of a patch, so that the mask can be read ahead of the product in one register.
  DEVICE u32 kept_bits(int query, int key) const {
    const auto mask = Matrix<u8>::of(p_.mask, band_.pair);
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < Patch::SIZE; ++i)
      bits |= u32(mask.nearest(query + Patch::row_of(i), key + Patch::column_of(i)) != 0) << i;
    return bits;
  }

  const Params& p_;
  const Band& band_;
  DotProducts products_;
  Real scale_;
};

KERNEL(THREADS, 2) jaxattn_materialized_softmax(PARAMS(Params) p) {
  const Band band = Band::of_block(p.scoring);
  Scores scores(p, band);

  // Each lane keeps these for its own columns, so the loop needs no shuffles.
  Real maximum[2] = {LOWEST, LOWEST}, sum[2] = {};
  for (int block = band.blocks.begin; block < band.blocks.end; ++block) {
    Patch patch = scores.with(block);
    const Real before[2] = {maximum[0], maximum[1]};
    patch.for_each([&](Real x, int i) { maximum[Patch::lane_row_of(i)] = larger(maximum[Patch::lane_row_of(i)], x); });
    Real added[2] = {};
    patch.for_each(
        [&](Real x, int i) { added[Patch::lane_row_of(i)] += exp_relative(x, maximum[Patch::lane_row_of(i)]); });
#pragma unroll
    for (int r = 0; r < 2; ++r) sum[r] = sum[r] * exp_relative(before[r], maximum[r]) + added[r];
  }

  Real factor[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Real own = maximum[r];
    maximum[r] = across_row(own, [](Real a, Real b) { return larger(a, b); });
    const Real total = row_sum(sum[r] * exp_relative(own, maximum[r]));
    factor[r] = total == 0 ? 0 : 1 / total;
  }

  const auto weights = Matrix<Element>::of(p.weights, band.pair);
  const Stage stage = own_stage(shared_base() + OPERANDS_BYTES);
  for (int block = band.blocks.begin; block < band.blocks.end; ++block) {
    Patch patch = scores.with(block);
    patch.for_each([&](Real& x, int i) {
      const int r = Patch::lane_row_of(i);
      x = x == minus_infinity() ? 0 : exp_relative(x, maximum[r]) * factor[r];  // The factor may be NaN.
    });
    patch.store(stage, band.patch_in(weights, block));
  }
  band.clear_unseen(stage, weights);
}
