// The flag with which a flash kernel asks for its results to be repaired.
//
// A hidden pair enters the tensor cores with a probability of zero, and zero times NaN or infinity is NaN. So in a call
// with a pre-pass, a kernel that writes a non-finite result raises the flag, and the kernels in this directory
// recompute those rows without the hidden pairs. The pre-pass clears the flag.
//
// Only a thread's first row and first column are tested. That is enough, because a bad element of a GEMM's right
// operand spoils a whole column of the result, and one of its left operand a whole row.
//
// Constants: HAS_PREPASS.
#pragma once

#include "constants.cuh"

// `probe` is a sum of values that were each multiplied by zero, so it is 0 if all were finite and otherwise NaN.
DEVICE void request_repair_unless_zero(u32* flag, float probe) {
  if (probe != 0.f) *flag = 1;
  sync_warp();
}

// Checks a fragment of one accumulator, whose two rows are yet to be multiplied by `factors`.
template <int N>
DEVICE void check_for_repair(u32* flag, const float (&x)[N], const float (&factors)[2] = {1.f, 1.f}) {
  if constexpr (HAS_PREPASS) {
    float even = x[2] * factors[1] * 0.f, odd = factors[0] * 0.f;
#pragma unroll
    for (int i = 0; i < N; i += 4) even = fmaf(x[i], 0.f, even), odd = fmaf(x[i + 1], 0.f, odd);
    request_repair_unless_zero(flag, even + odd);
  }
}

// Checks accumulators whose `for_each` calls fn(element, row, column) on each of a thread's elements.
template <typename Accumulators>
DEVICE void check_each_for_repair(u32* flag, Accumulators& x) {
  if constexpr (HAS_PREPASS) {
    float probe = 0.f;
    x.for_each([&](float element, int r, int c) { probe = r == 0 || c == 0 ? fmaf(element, 0.f, probe) : probe; });
    request_repair_unless_zero(flag, probe);
  }
}
