// Arithmetic beyond base.cuh's, for soft caps and for the code of modifiers. Nothing here has a slow path: a call would
// make ptxas serialise a kernel's wgmma instructions.
#pragma once

#include "ptx/base.cuh"

// ---------------------------------------------------------------- approximate

// The relative error is up to 2^-11.
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Right to an ulp or two.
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

// The absolute error is below 2^-20 between -pi and pi.
DEVICE float fast_sin(float x) { return __sinf(x); }
DEVICE float fast_cos(float x) { return __cosf(x); }

// ---------------------------------------------------------------- exact

// NaN if either is.
DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// a * b + c, rounded once.
DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double fused(double a, double b, double c) { return fma(a, b, c); }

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
