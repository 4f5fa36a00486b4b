// What the backward pass needs to know of a query.
#pragma once

#include "common/math.cuh"

// The reference of a row that has seen no key. It is finite, so that a hidden score's weight is 0 and not NaN.
constexpr float NO_REFERENCE = -3.4028234663852886e38f;

struct alignas(16) RowTerms {
  float reference, rest;  // Together the lse, in the form that Scores::weigh wants.
  float delta;            // d_out.out - d_lse

  // A row that is padding or saw no key must come with an lse of minus infinity, and gets weights and gradients of 0.
  static DEVICE RowTerms of(float lse, float lse_rest, float delta, bool may_be_huge) {
    if (lse == minus_infinity()) return {-minus_infinity(), 0.f, 0.f};
    return {may_be_huge ? lse : fmaxf(lse * LOG2_E, NO_REFERENCE), lse_rest, delta};
  }
};
