// Elementary functions and exact arithmetic beyond those of base.cuh. No float32 function here has a slow path, because
// a call would make ptxas serialise a kernel's wgmma instructions.
#pragma once

#include "ptx/base.cuh"

// ---------------------------------------------------------------- approximate

// The relative error is up to 2^-11.
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// These two are accurate to an ulp or two.
DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Unlike fast_reciprocal, it does not take a number above 2^126 for infinity.
DEVICE float full_range_reciprocal(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
// Only the first 20 bits are right.
DEVICE double full_range_reciprocal(double x) {
  asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

// The absolute error is below 2^-20 between -pi and pi.
DEVICE float fast_sin(float x) { return __sinf(x); }
DEVICE float fast_cos(float x) { return __cosf(x); }

// ---------------------------------------------------------------- exact

// These two return NaN if either argument is NaN.
DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Returns a * b + c, rounded once.
DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double fused(double a, double b, double c) { return fma(a, b, c); }

// The compiler never contracts these into an FMA, as it may a plain + or *.
DEVICE float unfused_add(float a, float b) { return __fadd_rn(a, b); }
DEVICE double unfused_add(double a, double b) { return __dadd_rn(a, b); }
DEVICE float unfused_multiply(float a, float b) { return __fmul_rn(a, b); }
DEVICE double unfused_multiply(double a, double b) { return __dmul_rn(a, b); }

// The remainder has the sign of `a`.
DEVICE float exact_remainder(float a, float b) { return fmodf(a, b); }
DEVICE double exact_remainder(double a, double b) { return fmod(a, b); }

DEVICE float magnitude(float x) { return fabsf(x); }
DEVICE double magnitude(double x) { return fabs(x); }
DEVICE float whole_below(float x) { return floorf(x); }
DEVICE double whole_below(double x) { return floor(x); }
// Ties go to the even number.
DEVICE float whole_nearest(float x) { return rintf(x); }
DEVICE double whole_nearest(double x) { return rint(x); }

// Rounds toward zero and saturates. NaN gives 0.
DEVICE int saturated_int(float x) { return __float2int_rz(x); }

DEVICE int count_ones(u32 x) { return __popc(x); }
DEVICE int count_leading_zeros(u32 x) { return __clz(x); }

// ---------------------------------------------------------------- float64

// These are CUDA's own functions, which XLA calls too.
namespace float64 {

DEVICE double divide(double a, double b) { return __ddiv_rn(a, b); }
// CUDA's pow may be 2 ulps off, so a result that must be a whole number is rounded to one.
DEVICE double pow(double x, double y) {
  const double power = ::pow(x, y);
  return (x == rint(x)) & (y == rint(y)) & (y >= 0) ? rint(power) : power;
}
DEVICE double exp(double x) { return ::exp(x); }
DEVICE double exp2(double x) { return ::exp2(x); }
DEVICE double expm1(double x) { return ::expm1(x); }
DEVICE double log(double x) { return ::log(x); }
DEVICE double log2(double x) { return ::log2(x); }
DEVICE double log1p(double x) { return ::log1p(x); }
DEVICE double sqrt(double x) { return ::sqrt(x); }
DEVICE double rsqrt(double x) { return ::rsqrt(x); }
DEVICE double cbrt(double x) { return ::cbrt(x); }
DEVICE double sin(double x) { return ::sin(x); }
DEVICE double cos(double x) { return ::cos(x); }
DEVICE double tan(double x) { return ::tan(x); }
DEVICE double sinh(double x) { return ::sinh(x); }
DEVICE double cosh(double x) { return ::cosh(x); }
DEVICE double tanh(double x) { return ::tanh(x); }
DEVICE double erf(double x) { return ::erf(x); }
DEVICE double erfc(double x) { return ::erfc(x); }

}  // namespace float64
