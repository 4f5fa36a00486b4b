// Accurate float functions for the steps of a modifier that decide something: a comparison, an index or a rounding.
// Metal compiles this file too.
//
// Division and square root round as IEEE 754 does. The other functions, except erf and erfc, are computed to over 30
// bits in pairs of floats (double-float arithmetic) and then rounded. So they are accurate to 0.52 ulp, and exact
// wherever the true value is a float, as 25^0.5 and 10^3 are. Subnormals are not flushed.
//
// A value must be the same in every kernel of a call, so each sum and product is explicitly fused or unfused, and never
// left to the compiler. CUDA's own functions would not do: their powers are not exact, and their slow paths are calls,
// which make ptxas serialise a kernel's wgmma instructions.
#pragma once

#include "modifiers/scalar.cuh"

namespace strict {

DEVICE float add(float a, float b) { return unfused_add(a, b); }
DEVICE float subtract(float a, float b) { return unfused_add(a, -b); }
DEVICE float multiply(float a, float b) { return unfused_multiply(a, b); }
DEVICE float select(bool condition, float if_true, float if_false) { return condition ? if_true : if_false; }

// ---------------------------------------------------------------- quotients and square roots

DEVICE float divide(float dividend, float divisor) {
  // The common factor keeps the reciprocal and the residuals in the normal range.
  const float factor = select(scalar::max(magnitude(dividend), magnitude(divisor)) > 0x1p64f, 0x1p-8f, 0x1p50f);
  const float a = multiply(dividend, factor), b = multiply(divisor, factor), seed = fast_reciprocal(b);
  const float reciprocal = fmaf(fmaf(-b, seed, 1.f), seed, seed);
  float q = multiply(a, reciprocal);
  q = fmaf(fmaf(-q, b, a), reciprocal, q);
  q = fmaf(fmaf(-q, b, a), reciprocal, q);
  // The corrections make NaN of zeros and infinities among the operands, and lose the sign of a zero.
  return select(magnitude(q) > 0, q, multiply(a, seed));
}

DEVICE float sqrt(float x) {
  const bool tiny = x < 0x1p-64f;
  const float a = multiply(x, select(tiny, 0x1p64f, 1.f)), seed = fast_rsqrt(a);
  float root = multiply(a, seed), slope = multiply(0.5f, seed);
  const float error = fmaf(-root, slope, 0.5f);
  root = fmaf(root, error, root), slope = fmaf(slope, error, slope);
  root = fmaf(fmaf(-root, root, a), slope, root);
  return select((x == 0) | (x == scalar::infinity()), x, multiply(root, select(tiny, 0x1p-32f, 1.f)));
}

DEVICE float rsqrt(float x) {
  const bool tiny = x < 0x1p-64f;
  const float a = multiply(x, select(tiny, 0x1p64f, 1.f)), seed = fast_rsqrt(a), root = multiply(a, seed);
  const float error = fmaf(-fmaf(a, seed, -root), seed, fmaf(-root, seed, 1.f));
  const float corrected = fmaf(multiply(0.5f, seed), error, seed);
  return multiply(select(error == error, corrected, seed), select(tiny, 0x1p32f, 1.f));
}

// ---------------------------------------------------------------- pairs of floats

// The number high + low, where `low` is no more than a few ulps of `high`.
struct Pair {
  float high, low;
};

DEVICE Pair pair(float x) { return {x, 0.f}; }
DEVICE float nearest(Pair x) { return add(x.high, x.low); }
DEVICE Pair select(bool condition, Pair a, Pair b) {
  return {select(condition, a.high, b.high), select(condition, a.low, b.low)};
}

// These three are exact: Fast2Sum, 2Sum and 2Product. An ordered sum needs a first operand that is zero or has the
// larger exponent.
DEVICE Pair ordered_sum(float a, float b) {
  const float high = add(a, b);
  return {high, add(subtract(a, high), b)};
}
DEVICE Pair sum(float a, float b) {
  const float high = add(a, b), from_b = subtract(high, a);
  return {high, add(subtract(a, subtract(high, from_b)), subtract(b, from_b))};
}
DEVICE Pair product(float a, float b) {
  const float high = multiply(a, b);
  return {high, fmaf(a, b, -high)};
}

DEVICE Pair ordered_sum(Pair a, Pair b) {
  const Pair x = ordered_sum(a.high, b.high);
  return {x.high, add(x.low, add(a.low, b.low))};
}
DEVICE Pair sum(float a, Pair b) {
  const Pair x = sum(a, b.high);
  return {x.high, add(x.low, b.low)};
}
DEVICE Pair product(float a, Pair b) {
  const Pair x = product(a, b.high);
  return {x.high, fmaf(a, b.low, x.low)};
}
DEVICE Pair product(Pair a, Pair b) {
  const Pair x = product(a.high, b);
  return {x.high, fmaf(a.low, b.high, x.low)};
}
DEVICE Pair quotient(Pair a, Pair b) {
  const float reciprocal = fast_reciprocal(b.high), q = multiply(a.high, reciprocal);
  return ordered_sum(q, multiply(fmaf(-q, b.low, add(fmaf(-q, b.high, a.high), a.low)), reciprocal));
}

// One step of Horner's rule, in a series whose terms shrink.
DEVICE Pair horner(Pair coefficient, Pair x, Pair rest) { return ordered_sum(coefficient, product(x, rest)); }

DEVICE Pair ln_2() { return {0.6931472f, -1.9046542e-9f}; }
DEVICE Pair one_third() { return {0.33333334f, -9.934108e-9f}; }
DEVICE Pair one_sixth() { return {0.16666667f, -4.967054e-9f}; }

// 2^n, for n from -126 to 127.
DEVICE float two_to_the(int n) { return float_of(u32(n + 127) << 23); }
DEVICE float with_sign_of(float x, float size) { return select(int(bits_of(x)) < 0, -size, size); }

// ---------------------------------------------------------------- exponentials

// The number 2^exponent (1 + excess).
struct Exponential {
  int exponent;
  Pair excess;
};

DEVICE Exponential exponential(Pair x) {
  // Past the limit every result is zero or infinite, and `x.low` may be NaN.
  const float high = scalar::min(scalar::max(x.high, -128.f), 128.f), low = select(high == x.high, x.low, 0.f);
  const float n = whole_nearest(multiply(high, LOG2_E));
  const Pair r = sum(fmaf(-n, ln_2().high, high), fmaf(-n, ln_2().low, low));
  float tail = fmaf(fmaf(fmaf(1.f / 3628800, r.high, 1.f / 362880), r.high, 1.f / 40320), r.high, 1.f / 5040);
  tail = fmaf(fmaf(fmaf(tail, r.high, 1.f / 720), r.high, 1.f / 120), r.high, 1.f / 24);
  const Pair series = horner(pair(1.f), r, horner(pair(0.5f), r, ordered_sum(one_sixth(), product(tail, r))));
  return {saturated_int(n), product(r, series)};
}

// x times 2^n, for n from -252 to 254.
DEVICE float scaled(float x, int n) { return multiply(multiply(x, two_to_the(n >> 1)), two_to_the(n - (n >> 1))); }

DEVICE float exp(Pair x, int exponent = 0) {
  const Exponential e = exponential(x);
  return scaled(nearest(ordered_sum(pair(1.f), e.excess)), e.exponent + exponent);
}
DEVICE float exp(float x) { return exp(pair(x)); }
DEVICE float exp2(float x) { return exp(product(x, ln_2())); }

// Above LARGE, exp(x) - 1 rounds as exp(x) does. Below SMALL, expm1, log1p and the odd functions round to x.
constexpr float LARGE = 32.f;
constexpr float SMALL = 0x1p-26f;

// exp(x) - 1, with x clamped to LARGE on either side.
DEVICE Pair exp_excess(float x) {
  const Exponential e = exponential(pair(scalar::min(scalar::max(x, -LARGE), LARGE)));
  const float power = two_to_the(e.exponent);
  return ordered_sum(sum(power, -1.f), Pair{multiply(power, e.excess.high), multiply(power, e.excess.low)});
}
DEVICE float expm1(float x) {
  return select(magnitude(x) < SMALL, x, select(x > LARGE, exp(x), nearest(exp_excess(x))));
}

DEVICE float tanh(float x) {
  const Pair t = exp_excess(multiply(2.f, magnitude(x)));
  return select(magnitude(x) < SMALL, x, with_sign_of(x, quotient(t, sum(2.f, t)).high));
}
DEVICE float sinh(float x) {
  const Pair t = exp_excess(magnitude(x));
  const float near = multiply(0.5f, nearest(ordered_sum(t, quotient(t, sum(1.f, t)))));
  return select(magnitude(x) < SMALL, x,
                with_sign_of(x, select(magnitude(x) > LARGE, exp(pair(magnitude(x)), -1), near)));
}
DEVICE float cosh(float x) {
  const Pair e = sum(1.f, exp_excess(magnitude(x)));
  const float near = multiply(0.5f, nearest(ordered_sum(e, quotient(pair(1.f), e))));
  return select(magnitude(x) > LARGE, exp(pair(magnitude(x)), -1), near);
}

// ---------------------------------------------------------------- logarithms

// The logarithm of 2^exponent (1 + excess), where 1 + excess lies between sqrt(1/2) and sqrt(2).
DEVICE Pair reduced_logarithm(int exponent, Pair excess) {
  const Pair s = quotient(excess, ordered_sum(pair(2.f), excess)), z = product(s, s);  // The log is 2 atanh(s).
  float tail = fmaf(fmaf(1.f / 15, z.high, 1.f / 13), z.high, 1.f / 11);
  tail = fmaf(fmaf(fmaf(tail, z.high, 1.f / 9), z.high, 1.f / 7), z.high, 1.f / 5);
  const Pair series = horner(pair(1.f), z, ordered_sum(one_third(), product(tail, z)));
  const Pair near_one = product(Pair{add(s.high, s.high), add(s.low, s.low)}, series);
  const Pair total = ordered_sum(product(float(exponent), ln_2()), near_one);
  return ordered_sum(total.high, total.low);
}

// The exponent of the power of two that is nearest to a positive normal number, on a logarithmic scale.
DEVICE int nearest_exponent(float x) { return int(bits_of(x) - bits_of(0.70710677f)) >> 23; }
DEVICE float without_exponent(float x, int exponent) { return float_of(bits_of(x) - (u32(exponent) << 23)); }

DEVICE bool has_finite_log(float x) { return (x > 0) & (x < scalar::infinity()); }
DEVICE float special_log(float x) { return select(x == 0, minus_infinity(), select(x < 0, scalar::nan(), x)); }

DEVICE Pair logarithm(float x) {
  const bool tiny = x < 0x1p-64f;
  const float normal = multiply(x, select(tiny, 0x1p64f, 1.f));
  const int exponent = nearest_exponent(normal);
  const float excess = subtract(without_exponent(normal, exponent), 1.f);
  return select(has_finite_log(x), reduced_logarithm(exponent - 64 * tiny, pair(excess)), pair(special_log(x)));
}
DEVICE float log(float x) { return logarithm(x).high; }
DEVICE float log2(float x) {
  return select(has_finite_log(x), nearest(product(logarithm(x), Pair{LOG2_E, 1.925963e-8f})), special_log(x));
}
DEVICE float log1p(float x) {
  const Pair u = sum(1.f, x);
  const int exponent = nearest_exponent(u.high);
  const Pair excess = sum(subtract(without_exponent(u.high, exponent), 1.f), scaled(u.low, -exponent));
  const float finite = select(magnitude(x) < SMALL, x, reduced_logarithm(exponent, excess).high);
  return select(has_finite_log(u.high), finite, special_log(u.high));
}

DEVICE float pow(float x, float y) { return scalar::signed_power(x, y, exp(product(y, logarithm(magnitude(x))))); }
DEVICE float cbrt(float x) { return with_sign_of(x, exp(product(logarithm(magnitude(x)), one_third()))); }

// ---------------------------------------------------------------- angles

// The angle `quarters` * pi / 2 + `rest`, where `rest` is within pi / 4 of zero.
struct Angle {
  int quarters;
  Pair rest;
};

// Reduces |x| by Payne and Hanek's method. It multiplies the mantissa by those 96 bits of 2 / pi that give neither
// whole turns nor too little to count.
DEVICE Angle reduced_angle(float x) {
  const u64 w0 = 0x00000000a2f9836e, w1 = 0x4e441529fc2757d1;  // The point follows the first 32 bits.
  const u64 w2 = 0xf534ddc0db629599, w3 = 0x3c439041fe5163ab;
  const u32 bits = bits_of(magnitude(x)), start = (bits >> 23) - 120u, shift = start & 63u;
  const u64 first = scalar::select(start < 64u, w0, scalar::select(start < 128u, w1, w2));
  const u64 second = scalar::select(start < 64u, w1, scalar::select(start < 128u, w2, w3));
  const u64 third = scalar::select(start < 64u, w2, w3);
  const u64 upper = first << shift | second >> 1 >> (63u - shift),
            lower = second << shift | third >> 1 >> (63u - shift);
  const u64 mantissa = (bits & 0x7fffffu) | 0x800000u;
  const u64 turns = upper * mantissa + ((lower >> 32) * mantissa >> 32);  // In units of 2^-64.
  const u64 quarters = (turns + (1ull << 61)) >> 62;
  const i64 left = i64(turns - (quarters << 62));
  const Pair fraction = {multiply(float(left), 0x1p-62f), multiply(float(left - i64(float(left))), 0x1p-62f)};
  const bool is_reduced = magnitude(x) < 0.78f;
  const Pair rest = select(is_reduced, pair(magnitude(x)), product(fraction, Pair{1.5707964f, -4.371139e-8f}));
  return {scalar::select(is_reduced, 0, int(quarters)), select(scalar::is_finite(x), rest, pair(scalar::nan()))};
}

// The sine of `angle` plus `turned` quarter turns.
DEVICE Pair sine(Angle angle, int turned) {
  const int quarters = angle.quarters + turned;
  const bool is_cos = (quarters & 1) != 0;
  const Pair square = product(angle.rest, angle.rest), z = {-square.high, -square.low};
  float tail =
      fmaf(select(is_cos, 1.f / 479001600, 1.6059044e-10f), z.high, select(is_cos, 1.f / 3628800, 1.f / 39916800));
  tail = fmaf(tail, z.high, select(is_cos, 1.f / 40320, 1.f / 362880));
  tail = fmaf(tail, z.high, select(is_cos, 1.f / 720, 1.f / 5040));
  const Pair second = select(is_cos, Pair{0.041666668f, -1.2417635e-9f}, Pair{0.008333334f, -4.346172e-10f});
  const Pair series = horner(select(is_cos, pair(0.5f), one_sixth()), z, ordered_sum(second, product(tail, z)));
  const Pair y = product(select(is_cos, pair(1.f), angle.rest), horner(pair(1.f), z, series));
  return select((quarters & 2) != 0, Pair{-y.high, -y.low}, y);
}

DEVICE float sin(float x) { return with_sign_of(x, nearest(sine(reduced_angle(x), 0))); }
DEVICE float cos(float x) { return nearest(sine(reduced_angle(x), 1)); }
DEVICE float tan(float x) {
  const Angle angle = reduced_angle(x);
  return select(magnitude(x) < SMALL, x, with_sign_of(x, quotient(sine(angle, 0), sine(angle, 1)).high));
}

// ---------------------------------------------------------------- the error function, to a few ulps

// The polynomial is a least-squares fit up to |x| = 1, accurate to 1e-8.
DEVICE float erf_near_zero(float x) {
  const float z = multiply(x, x);
  const float p = fmaf(fmaf(fmaf(7.8825e-5f, z, -0.0008018859f), z, 0.0051893126f), z, -0.026854329f);
  return fmaf(fmaf(fmaf(fmaf(p, z, 0.11283597f), z, -0.37612626f), z, 0.12837917f), x, x);
}
// erfc(|x|).
DEVICE float erf_tail(float x) {
  const float size = scalar::min(magnitude(x), scalar::ERFC_UNDERFLOWS);
  return multiply(scalar::scaled_erfc(size), exp(product(-size, size)));
}
DEVICE float erf(float x) {
  return select(magnitude(x) < 1, erf_near_zero(x), with_sign_of(x, subtract(1.f, erf_tail(x))));
}
DEVICE float erfc(float x) {
  const float tail = erf_tail(x);
  return select(magnitude(x) < 0.5f, subtract(1.f, erf_near_zero(x)), select(x < 0, subtract(2.f, tail), tail));
}

}  // namespace strict
