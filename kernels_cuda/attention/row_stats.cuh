// Row statistics: the log-sum-exp (lse) and the delta that the backward pass needs for each query.
#pragma once

#include "common/math.cuh"
#include "ptx/math.cuh"

// The row_max of a row that has seen no key. It is finite, so that a hidden score's probability is 0 and not NaN.
constexpr float NO_MAX = -LARGEST_FLOAT;

// Returns the lse to subtract from recomputed scores when no lse_lo was saved. The rounding errors of the lse and of
// the scores stay within 2^-17 of its size. Past 2^19 that could overflow a probability, so the lse is raised by the
// excess, and the row's probabilities fade to zero.
DEVICE float without_overflow(float lse) { return lse + fmaxf(fmaf(magnitude(lse), 0x1p-17f, -4.f), 0.f); }

struct alignas(16) RowStats {
  float lse, lse_lo;  // The lse and its rounding error, scaled as Scores::exponent expects.
  float delta;        // dot(dO, O) - d_lse

  // A row that is padding or saw no key must come with an lse of minus infinity. Its P and dS are then 0.
  static DEVICE RowStats of(float lse, float lse_lo, float delta, bool has_unbounded_scores) {
    if (lse == minus_infinity()) return {-minus_infinity(), 0.f, 0.f};
    return {has_unbounded_scores ? lse : max_or_nan(without_overflow(lse) * LOG2_E, NO_MAX), lse_lo * LOG2_E, delta};
  }
};
