// The online softmax's running maximum of one row. scores.cuh defines the transformed score x and its unit.
//
// Constants: Element, HAS_UNBOUNDED_SCORES, HAS_SOFT_CAP, WRITES_MAX_LOGIT.
#pragma once

#include "attention/row_stats.cuh"
#include "attention/score_params.cuh"

// The score that the forward pass subtracts from a row before exp2. It is one of the row's scores, but may lag the true
// maximum, since a kernel need raise it only to keep P from overflowing.
//
// An exponent is one multiply-add, x * unit - offset. The offset is a rounded product, so the maximum's own exponent is
// that rounding error instead of 0. Up to 2^28 the error is at most 8, and all of the row's probabilities share it. A
// larger maximum gets a power of two as its unit instead, which makes the product exact. The wrong unit does no harm
// there, since unequal scores of that size are so far apart that the lower one has a probability of 0.
class RowMax {
 public:
  DEVICE bool has_seen_key() const { return offset_ != NO_MAX; }

  DEVICE float exponent(float x) const {
    return HAS_UNBOUNDED_SCORES ? (x - offset_) * LOG2_E : fmaf(x, unit_, -offset_);
  }

  // Whether the exponent of x is above `headroom`, give or take that rounding error.
  DEVICE bool is_below(float x, float headroom) const {
    return HAS_UNBOUNDED_SCORES ? exponent(x) > headroom : x * unit_ > offset_ + headroom;
  }

  // Notes a score for `max_logit`, which unlike `row_max` must not lag.
  DEVICE void observe(float x) {
    if constexpr (WRITES_MAX_LOGIT) largest_ = fmaxf(largest_, x);
  }
  // The largest true score that this lane has observed.
  DEVICE float max_logit(const ScoreParams& p) const { return largest_ * p.unit; }

  // Raises the maximum to x if that is higher. Returns the factor that rescales what the row has accumulated so far.
  DEVICE float raise_to(float x, const ScoreParams& p) {
    observe(x);
    const float before = offset_;
    if constexpr (HAS_UNBOUNDED_SCORES) {
      offset_ = fmaxf(before, x);
      return fast_exp2((before - offset_) * LOG2_E);
    }
    if constexpr (HAS_SOFT_CAP) {  // The cap keeps the offset small.
      offset_ = fmaxf(before, x * p.unit_log2);
      unit_ = p.unit_log2;
      return fast_exp2(before - offset_);
    }
    const float unit = unit_for(x, p);
    const bool rises = x * unit_ > before, changes_unit = rises && unit != unit_;
    offset_ = rises ? x * unit : before;
    unit_ = rises ? unit : unit_;
    return changes_unit ? 0.f : fast_exp2(before - offset_);
  }

  // What turns the row's probabilities into ones that are relative to `score`.
  DEVICE float correction() const { return 1.f; }

  // The maximum as a true score, in the units of the lse.
  DEVICE float score(const ScoreParams& p) const {
    if (HAS_UNBOUNDED_SCORES || HAS_SOFT_CAP) return HAS_UNBOUNDED_SCORES ? offset_ : offset_ * LN_2;
    const float ratio = float_of((2u * 127 << 23) - bits_of(unit_)) * p.unit_log2;  // Valid if unit_ is a power of two.
    return offset_ * ((unit_ == p.unit_log2 ? 1.f : ratio) * LN_2);
  }

 private:
  // The lesser of `unit_log2` and 2^27 over the largest power of two that is at most |x|.
  static DEVICE float unit_for(float x, const ScoreParams& p) {
    const u32 inverse = ~bits_of(x) & 0x7f800000;
    // Both lines give the same number. With the other one, ptxas makes that dtype's portable kernel 2 to 4% slower.
    if (sizeof(Element) == 4) return float_of(min(bits_of(p.unit_log2), inverse + (26u << 23)));
    return fminf(p.unit_log2, float_of(inverse) * 0x1p26f);
  }

  float offset_ = NO_MAX;
  float unit_ = 0x1p-100f;  // It starts so small that any score rises above the offset.
  float largest_ = minus_infinity();
};

// A RowMax for unbounded scores whose exponent is one multiply-add too, at the price of two more registers. It keeps
// the maximum beside the rounded offset, and so can take that rounding error out again, which the lse must not have.
class FusedRowMax {
 public:
  DEVICE bool has_seen_key() const { return max_ != NO_MAX; }
  DEVICE float exponent(float x) const { return fmaf(x, unit_, -offset_); }
  DEVICE float max_logit(const ScoreParams&) const { return largest_; }

  DEVICE float raise_to(float x, const ScoreParams&) {
    if constexpr (WRITES_MAX_LOGIT) largest_ = fmaxf(largest_, x);
    const float before = max_, error_before = exponent(before);
    max_ = fmaxf(before, x);
    // From 2^27 on, a lower score has a probability of 0 in any of these units, and the product is exact.
    unit_ = magnitude(max_) < 0x1p27f ? LOG2_E : magnitude(max_) < 0x1p100f ? 4.f : 1.f;
    offset_ = max_ * unit_;
    return fast_exp2(exponent(before) - error_before);
  }

  DEVICE float correction() const { return fast_exp2(-exponent(max_)); }
  DEVICE float score(const ScoreParams&) const { return max_; }

 private:
  float max_ = NO_MAX, unit_ = 1.f, offset_ = NO_MAX;
  float largest_ = minus_infinity();
};
