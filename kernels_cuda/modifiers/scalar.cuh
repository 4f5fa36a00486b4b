// The functions that the generated code of a `score_mod` or `mask_mod` calls, with XLA's semantics for every input.
// Metal compiles this file too.
//
// They run for each score, so none branches or calls: a choice computes both sides and selects. The transcendental ones
// have a relative error of about 1e-6, and flush subnormals to zero. Where that could change a decision, the generated
// code calls strict.cuh instead.
#pragma once

#include "common/math.cuh"
#include "ptx/math.cuh"

// A tanh that is also accurate near zero, where a large soft cap puts every score.
DEVICE float precise_tanh(float x) {
  const float s = x * x;
  const float series = fmaf(x * s, -1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))), x);
  const float far = fmaf(-2.f, fast_reciprocal(1 + fast_exp2(2 * LOG2_E * x)), 1.f);
  return s < 0.125f ? series : far;
}

namespace scalar {

template <typename T>
DEVICE T select(bool condition, T if_true, T if_false) {
  return condition ? if_true : if_false;
}

// ---------------------------------------------------------------- integers

template <typename T>
constexpr bool is_signed = T(-1) < T(0);
template <typename T>
constexpr int width = 8 * sizeof(T);
template <typename T>
constexpr T highest = T(~0ull >> (64 - width<T> + is_signed<T>));
template <typename T>
constexpr T lowest = T(~highest<T>);

// The bits of x, extended with zeros, in a type whose arithmetic wraps.
template <typename T>
DEVICE auto bits(T x) {
  if constexpr (width<T> == 64) {
    return u64(x);
  } else {
    return u32(x) & (~0u >> (32 - width<T>));
  }
}

template <typename T>
DEVICE T add(T a, T b) {
  return T(bits(a) + bits(b));
}
template <typename T>
DEVICE T subtract(T a, T b) {
  return T(bits(a) - bits(b));
}
template <typename T>
DEVICE T multiply(T a, T b) {
  return T(bits(a) * bits(b));
}
template <typename T>
DEVICE T negate(T x) {
  return subtract(T(0), x);
}
template <typename T>
DEVICE T abs(T x) {
  return select(x < 0, negate(x), x);
}

// Divides without the call that the compiler's own 64-bit division makes. Each estimate is slightly too low, and
// settles 19 more bits.
DEVICE u64 long_quotient(u64 a, u64 b) {
  const float reciprocal = fast_reciprocal(float(b)) * (1 - 0x1p-20f);
  u64 q = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) q += u64(float(a - q * b) * reciprocal);
  return q + (a - q * b >= b);
}

// Rounds toward zero. Division by zero sets all bits, and lowest / -1 wraps.
template <typename T>
DEVICE T quotient(T a, T b) {
  const bool overflows = is_signed<T> & (a == lowest<T>)&(b == T(-1));
  const T divisor = select((b == 0) | overflows, T(1), b);
  T q;
  if constexpr (width<T> == 64) {
    q = T(long_quotient(abs(a), abs(divisor)));
    q = select((a < 0) != (divisor < 0), negate(q), q);
  } else {
    q = a / divisor;
  }
  return select(b == 0, T(-1), q);
}
template <typename T>
DEVICE T remainder(T a, T b) {
  return subtract(a, multiply(quotient(a, b), b));
}

// A shift count that is negative, or at least the type's width, shifts every bit out.
template <typename T>
DEVICE T shift_left(T x, T count) {
  return select(bits(count) < width<T>, T(bits(x) << (count & (width<T> - 1))), T(0));
}
template <typename T>
DEVICE T shift_right_logical(T x, T count) {
  return select(bits(count) < width<T>, T(bits(x) >> (count & (width<T> - 1))), T(0));
}
template <typename T>
DEVICE T shift_right_arithmetic(T x, T count) {
  const int limited = select(bits(count) < width<T>, int(count), width<T> - 1);
  if constexpr (is_signed<T>) {
    return T(x >> limited);
  } else {
    const T fill = negate(T(x >> (width<T> - 1)));
    return T((T(x ^ fill) >> limited) ^ fill);
  }
}

template <typename T>
DEVICE T population_count(T x) {
  const u64 all = bits(x);
  return T(count_ones(u32(all)) + count_ones(u32(all >> 32)));
}
template <typename T>
DEVICE T leading_zeros(T x) {
  const u64 all = bits(x);
  const int of_64 = select(all >> 32 == 0, 32 + count_leading_zeros(u32(all)), count_leading_zeros(u32(all >> 32)));
  return T(of_64 - (64 - width<T>));
}

// ---------------------------------------------------------------- any number

template <typename T>
DEVICE T max(T a, T b) {
  return select((a > b) | (a != a), a, b);
}
template <typename T>
DEVICE T min(T a, T b) {
  return select((a < b) | (a != a), a, b);
}
DEVICE float max(float a, float b) { return max_or_nan(a, b); }
DEVICE float min(float a, float b) { return min_or_nan(a, b); }

template <typename T>
DEVICE T sign(T x) {
  return select(x > 0, T(1), select(x < 0, T(-1), x));
}

// ---------------------------------------------------------------- conversions

// Arithmetic on a 16-bit float is done in float32, and rounded after each step.
DEVICE float widen(bf16 x) { return unpack<bf16>(x.bits, 0); }
DEVICE float widen(f16 x) { return unpack<f16>(x.bits, 0); }
template <typename T>
DEVICE float round_to(float x) {
  return unpack<T>(pack<T>(0.f, x), 1);
}

// Rounds toward zero and saturates. NaN gives 0.
template <typename T, typename Float>
DEVICE T to_integer(Float x) {
  if constexpr (is_same<Float, float> && highest<T> <= highest<int>) {
    return T(min(max(saturated_int(x), int(lowest<T>)), int(highest<T>)));
  } else {
    const bool low = x <= Float(lowest<T>), high = x >= Float(highest<T>);
    const T inside = T(select(low | high | (x != x), Float(0), x));
    return select(low, lowest<T>, select(high, highest<T>, inside));
  }
}

// ---------------------------------------------------------------- floats

DEVICE float infinity() { return -minus_infinity(); }
DEVICE float nan() { return float_of(0x7fc00000); }

template <typename T>
DEVICE bool is_finite(T x) {
  return magnitude(x) < T(infinity());
}
template <typename T>
DEVICE T ceil(T x) {
  return -whole_below(-x);
}
// Ties go away from zero.
template <typename T>
DEVICE T round_away(T x) {
  const T below = whole_below(magnitude(x));
  return sign(x) * (below + T(magnitude(x) - below >= T(0.5f)));
}

// Divides by the approximate reciprocal, then corrects the quotient, so that it is exact if it can be.
template <typename T>
DEVICE T divide(T a, T b) {
  const T reciprocal = full_range_reciprocal(b), rough = a * reciprocal;
  T q = rough;
#pragma unroll
  for (int i = 0; i < (is_same<T, float> ? 1 : 3); ++i) q = fused(fused(-q, b, a), reciprocal, q);
  return select(q == q, q, rough);
}

// The approximate root gets the same kind of correction.
DEVICE float sqrt(float x) {
  const float rough = fast_sqrt(x), root = fmaf(fmaf(-rough, rough, x), 0.5f * fast_reciprocal(rough), rough);
  return select(root == root, root, rough);
}

DEVICE float exp(float x) { return fast_exp2(x * LOG2_E); }
DEVICE float expm1(float x) {
  const float series = x + x * x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120 + x * (1.f / 720)))));
  return select(magnitude(x) < 0.25f, series, exp(x) - 1);
}
DEVICE float logistic(float x) { return fast_reciprocal(1 + exp(-x)); }

// Near 1 the log2 instruction bounds only its absolute error, so a series in `excess`, which is x - 1, takes over.
DEVICE float log2_given_excess(float x, float excess) {
  const float r = excess * fast_reciprocal(2 + excess), s = r * r;
  const float series = 2 * LOG2_E * r * (1 + s * (1.f / 3 + s * (1.f / 5 + s * (1.f / 7))));
  return select(magnitude(excess) < 0.25f, series, fast_log2(x));
}
DEVICE float log2(float x) { return log2_given_excess(x, x - 1); }
DEVICE float log(float x) { return LN_2 * log2(x); }
DEVICE float log1p(float x) { return LN_2 * log2_given_excess(1 + x, x); }

// x to the power of y, given exp(y log |x|).
DEVICE float signed_power(float x, float y, float exponential) {
  const float size = select((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1.f, exponential);
  const float halved = unfused_multiply(y, 0.5f);
  const bool whole = whole_below(y) == y, odd = whole & (whole_below(halved) != halved);
  return select((x < 0) & is_finite(x) & !whole, nan(), select(odd & (int(bits_of(x)) < 0), -size, size));
}
DEVICE float pow(float x, float y) { return signed_power(x, y, fast_exp2(y * log2(magnitude(x)))); }

// Reduces an angle to between -pi and pi. Three floats add up to 2 pi, which is enough for arguments up to about 1e7.
DEVICE float reduced_angle(float x) {
  const float turns = whole_nearest(x * 0.15915494f);
  return fmaf(turns, 6.860498e-15f, fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x)));
}
DEVICE float sin(float x) {
  const float r = reduced_angle(x), s = r * r;
  return select(s < 0.25f, r + r * s * (-1.f / 6 + s * (1.f / 120 + s * (-1.f / 5040))), fast_sin(r));
}
DEVICE float cos(float x) { return fast_cos(reduced_angle(x)); }

// Away from zero this uses formula 7.1.26 of Abramowitz and Stegun.
DEVICE float erf(float x) {
  const float s = x * x, t = fast_reciprocal(1 + 0.3275911f * magnitude(x));
  const float series = 1.1283792f * x * (1 + s * (-1.f / 3 + s * (1.f / 10 + s * (-1.f / 42 + s * (1.f / 216)))));
  const float tail = t * (0.2548296f + t * (-0.28449672f + t * (1.4214138f + t * (-1.4531521f + t * 1.0614054f))));
  return select(s < 0.16f, series, sign(x) * (1 - tail * exp(-s)));
}

// erfc(x) exp(x^2), for x from 0 to ERFC_UNDERFLOWS. The polynomial is a least-squares fit, accurate to 3e-8.
constexpr float ERFC_UNDERFLOWS = 10.1f;
DEVICE float scaled_erfc(float x) {
  const float t = fmaf(-4.f, fast_reciprocal(unfused_add(x, 2.f)), 1.f), r = fast_reciprocal(fmaf(2.f, x, 1.f));
  float p = fmaf(fmaf(fmaf(-0.00040917489f, t, -0.0012407575f), t, 0.0013207344f), t, 0.008642415f);
  p = fmaf(fmaf(fmaf(p, t, -0.008061876f), t, -0.054207683f), t, 0.16405559f);
  p = fmaf(fmaf(fmaf(p, t, -0.16603108f), t, -0.09276399f), t, 0.27697837f);
  return fmaf(p, r, r);
}
DEVICE float erfc(float x) {
  const float size = min(magnitude(x), ERFC_UNDERFLOWS), tail = scaled_erfc(size) * exp(-size * size);
  return select(x < 0, 2 - tail, tail);
}

}  // namespace scalar
