// The MMAs that one_row.cuh and several_rows.cuh share. A step's quants, as exact 16-bit floats, are the A operand, and
// x is the B operand. A float32 row of x arrives as X_ADDENDS bfloat16 rows that add up to it.
#pragma once

#include "quant_matmul/staging.cuh"

// 32 columns of x, as two B operands for each addend.
using XOperands = u32[X_ADDENDS][4];

// An accumulator of 16 output features by 8 columns. A lane has features g and g + 8 of columns 2t and 2t + 1.
struct Sums {
  float at[4] = {};

  DEVICE void add_mma(const u32 (&a)[4], const XOperands& x, int half) {
#pragma unroll
    for (int addend = 0; addend < X_ADDENDS; ++addend)
      mma_m16n8k16<MmaType>(at, a, x[addend][2 * half], x[addend][2 * half + 1]);
  }

  DEVICE void add_scaled(const Sums& x, float upper, float lower) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = fmaf(x.at[i], i < 2 ? upper : lower, at[i]);
  }
};

// Multiplies a group's quants by all of `x` or, for groups of 16, by one half of it.
DEVICE Sums group_mma(const Quants& quants, int group, const XOperands& x, int half) {
  Sums sums;
#pragma unroll
  for (int i = 0; i < GROUP / 16; ++i) {
    const int octet = group * GROUP / 8 + 2 * i;
    const u32 a[4] = {quants.pair(0, octet), quants.pair(1, octet), quants.pair(0, octet + 1),
                      quants.pair(1, octet + 1)};
    sums.add_mma(a, x, half + i);
  }
  return sums;
}
