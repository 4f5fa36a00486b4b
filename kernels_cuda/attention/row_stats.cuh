// What the backward pass needs to know of a query.
#pragma once

#include "common/math.cuh"
#include "ptx/math.cuh"

// The reference of a row that has seen no key. It is finite, so that a hidden score's weight is 0 and not NaN.
constexpr float NO_MAX = -LARGEST_FLOAT;

// The lse to subtract from scores that are made again, where no low part was saved with it. Its own rounding and the
// scores' stay within 2^-17 of its size. Past 2^19 that could overflow a weight, so the lse is raised by the excess,
// and the row's weights fade to zero.
DEVICE float without_overflow(float lse) { return lse + fmaxf(fmaf(magnitude(lse), 0x1p-17f, -4.f), 0.f); }

struct alignas(16) RowStats {
  float lse, lse_lo;  // Together the lse, in the form that Scores::weigh wants.
  float delta;        // d_out.out - d_lse

  // A row that is padding or saw no key must come with an lse of minus infinity, and gets weights and gradients of 0.
  static DEVICE RowStats of(float lse, float lse_lo, float delta, bool has_unbounded_scores) {
    if (lse == minus_infinity()) return {-minus_infinity(), 0.f, 0.f};
    return {has_unbounded_scores ? lse : max_or_nan(without_overflow(lse) * LOG2_E, NO_MAX), lse_lo * LOG2_E, delta};
  }
};
