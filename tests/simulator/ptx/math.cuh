// Stands in for kernels_cuda/ptx/math.cuh, which says what each function does.
#pragma once

#include "ptx/base.cuh"

// Keeps 11 bits after the leading one, so that code which needs more than the instruction promises fails here too.
DEVICE float fast_tanh(float x) { return x != x ? x : float_of((bits_of(__builtin_tanhf(x)) + 0x800) & ~0xfffu); }

DEVICE float fast_sqrt(float x) { return __builtin_sqrtf(x); }
DEVICE float fast_rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
DEVICE float full_range_reciprocal(float x) { return 1 / x; }
DEVICE double full_range_reciprocal(double x) { return 1 / x * (1 + 0x1p-20); }
DEVICE float fast_sin(float x) { return __builtin_sinf(x); }
DEVICE float fast_cos(float x) { return __builtin_cosf(x); }

DEVICE float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a != a || a < b ? a : b; }

DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double fused(double a, double b, double c) { return fma(a, b, c); }

// Kernels are built with -Og, which fuses nothing.
DEVICE float unfused_add(float a, float b) { return a + b; }
DEVICE double unfused_add(double a, double b) { return a + b; }
DEVICE float unfused_multiply(float a, float b) { return a * b; }
DEVICE double unfused_multiply(double a, double b) { return a * b; }

DEVICE float exact_remainder(float a, float b) { return __builtin_fmodf(a, b); }
DEVICE double exact_remainder(double a, double b) { return __builtin_fmod(a, b); }

DEVICE float magnitude(float x) { return __builtin_fabsf(x); }
DEVICE double magnitude(double x) { return __builtin_fabs(x); }
DEVICE float whole_below(float x) { return __builtin_floorf(x); }
DEVICE double whole_below(double x) { return __builtin_floor(x); }
DEVICE float whole_nearest(float x) { return __builtin_rintf(x); }
DEVICE double whole_nearest(double x) { return __builtin_rint(x); }

DEVICE int saturated_int(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(fmaxf(x, -0x1p31f)); }

DEVICE int count_ones(u32 x) { return __builtin_popcount(x); }
DEVICE int count_leading_zeros(u32 x) { return x ? __builtin_clz(x) : 32; }

namespace float64 {

DEVICE double divide(double a, double b) { return a / b; }
DEVICE double pow(double x, double y) { return __builtin_pow(x, y); }
DEVICE double exp(double x) { return __builtin_exp(x); }
DEVICE double exp2(double x) { return __builtin_exp2(x); }
DEVICE double expm1(double x) { return __builtin_expm1(x); }
DEVICE double log(double x) { return __builtin_log(x); }
DEVICE double log2(double x) { return __builtin_log2(x); }
DEVICE double log1p(double x) { return __builtin_log1p(x); }
DEVICE double sqrt(double x) { return __builtin_sqrt(x); }
DEVICE double rsqrt(double x) { return 1 / __builtin_sqrt(x); }
DEVICE double cbrt(double x) { return __builtin_cbrt(x); }
DEVICE double sin(double x) { return __builtin_sin(x); }
DEVICE double cos(double x) { return __builtin_cos(x); }
DEVICE double tan(double x) { return __builtin_tan(x); }
DEVICE double sinh(double x) { return __builtin_sinh(x); }
DEVICE double cosh(double x) { return __builtin_cosh(x); }
DEVICE double tanh(double x) { return __builtin_tanh(x); }
DEVICE double erf(double x) { return __builtin_erf(x); }
DEVICE double erfc(double x) { return __builtin_erfc(x); }

}  // namespace float64
