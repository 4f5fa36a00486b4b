// Interval arithmetic, with which the pre-pass classifies most blocks of a `mask_mod` without testing any pair.
//
// Operands are bounds on bools or on integers of up to 32 bits. A result bounds the exact value, before any overflow.
#pragma once

#include "modifiers/scalar.cuh"

// The closed interval [low, high].
struct Bounds {
  i64 low, high;

  DEVICE bool is_single() const { return low == high; }
};

namespace bounds {

constexpr i64 BEYOND_ANY_TYPE = 1ll << 40;
DEVICE Bounds unknown() { return {-BEYOND_ANY_TYPE, BEYOND_ANY_TYPE}; }

// Fits bounds to a type's range. A value that may have left the range may have wrapped to anywhere in it.
DEVICE Bounds within(Bounds x, Bounds type) { return x.low < type.low || x.high > type.high ? type : x; }

DEVICE Bounds min(Bounds a, Bounds b) { return {::min(a.low, b.low), ::min(a.high, b.high)}; }
DEVICE Bounds max(Bounds a, Bounds b) { return {::max(a.low, b.low), ::max(a.high, b.high)}; }
DEVICE Bounds either(Bounds a, Bounds b) { return {::min(a.low, b.low), ::max(a.high, b.high)}; }
DEVICE Bounds select(Bounds condition, Bounds a, Bounds b) {
  return condition.low ? a : condition.high ? either(a, b) : b;
}

DEVICE Bounds negation(Bounds x) { return {!x.high, !x.low}; }
DEVICE Bounds lt(Bounds a, Bounds b) { return {a.high < b.low, a.low < b.high}; }
DEVICE Bounds eq(Bounds a, Bounds b) {
  return {a.low == b.high && a.high == b.low, a.low <= b.high && b.low <= a.high};
}

DEVICE Bounds neg(Bounds x) { return {-x.high, -x.low}; }
DEVICE Bounds abs(Bounds x) { return max(max(x, neg(x)), {0, 0}); }
DEVICE Bounds sign(Bounds x) { return min(max(x, {-1, -1}), {1, 1}); }
DEVICE Bounds add(Bounds a, Bounds b) { return {a.low + b.low, a.high + b.high}; }
DEVICE Bounds sub(Bounds a, Bounds b) { return add(a, neg(b)); }

DEVICE bool is_int(Bounds x) { return x.high == int(x.high); }
DEVICE Bounds mul(Bounds a, Bounds b) {
  const auto times = [&](i64 x) { return Bounds{::min(a.low * x, a.high * x), ::max(a.low * x, a.high * x)}; };
  return is_int(a) && is_int(b) ? either(times(b.low), times(b.high)) : unknown();
}

// div, rem and shift_right give useful bounds only for a single positive divisor or shift count.
DEVICE bool is_simple_division(Bounds a, Bounds b) { return is_int(a) && is_int(b) && b.is_single() && b.low > 0; }
DEVICE Bounds div(Bounds a, Bounds b) {
  return is_simple_division(a, b) ? Bounds{int(a.low) / int(b.low), int(a.high) / int(b.low)} : unknown();
}
DEVICE Bounds rem(Bounds a, Bounds b) {
  if (!is_simple_division(a, b)) return unknown();
  const Bounds quotient = div(a, b);
  if (quotient.is_single()) return sub(a, mul(quotient, b));
  return {a.low < 0 ? 1 - b.low : 0, a.high > 0 ? b.low - 1 : 0};
}
DEVICE Bounds shift_right(Bounds a, Bounds b) {
  return is_simple_division(a, b) && b.low < 32 ? Bounds{a.low >> b.low, a.high >> b.low} : unknown();
}

// Bounds the elements that `index` can select from a captured array of `size` elements. All lanes of a warp take part,
// and each run of LANES lanes has its own index.
template <typename T, int LANES, typename Captured>
DEVICE Bounds read(const Captured& captured, int slot, i64 size, Bounds index) {
  constexpr int MAX_RUN = 1024;
  const Bounds run = min(max(index, {0, 0}), {size - 1, size - 1});
  const bool is_too_long = run.high - run.low >= MAX_RUN;
  using Word = decltype(+T());
  const int last = is_too_long ? -1 : run.high - run.low;
  const auto at = [&](int i) -> Word {
    return captured.template read<T>(slot, run.low + ::min(i + lane_index() % LANES, last));
  };
  Word low = scalar::highest<Word>, high = scalar::lowest<Word>;
#pragma unroll 1
  for (int first = 0; first <= last; first += 128) {
#pragma unroll
    for (int i = 0; i < 128; i += LANES) low = ::min(low, at(first + i)), high = ::max(high, at(first + i));
  }
#pragma unroll
  for (int mask = LANES / 2; mask > 0; mask /= 2) {
    low = ::min(low, shuffle_xor(low, mask)), high = ::max(high, shuffle_xor(high, mask));
  }
  return is_too_long ? unknown() : Bounds{low, high};
}

}  // namespace bounds
