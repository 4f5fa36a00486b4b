// What one_row.cuh and several_rows.cuh share. A step's quants, as exact 16-bit floats, are the A operand of a
// tensor-core product, and x is B. float32 rows come as TERMS bfloat16 rows that add up to them.
#pragma once

#include "quant_matmul/staging.cuh"

// Two B operands for each term: 32 columns of x.
using Columns = u32[TERMS][4];

// 16 features by 8 columns: a lane holds features g and g + 8 of columns 2t and 2t + 1.
struct Sums {
  float at[4] = {};

  DEVICE void add_product(const u32 (&a)[4], const Columns& x, int half) {
#pragma unroll
    for (int term = 0; term < TERMS; ++term) mma_m16n8k16<Operand>(at, a, x[term][2 * half], x[term][2 * half + 1]);
  }

  DEVICE void add_scaled(const Sums& x, float upper, float lower) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = fmaf(x.at[i], i < 2 ? upper : lower, at[i]);
  }
};

// A group's quants times all of `x`, or for groups of 16 times one half of it.
DEVICE Sums group_product(const Quants& quants, int group, const Columns& x, int half) {
  Sums sums;
#pragma unroll
  for (int i = 0; i < GROUP / 16; ++i) {
    const int octet = group * GROUP / 8 + 2 * i;
    const u32 a[4] = {quants.pair(0, octet), quants.pair(1, octet), quants.pair(0, octet + 1),
                      quants.pair(1, octet + 1)};
    sums.add_product(a, x, half + i);
  }
  return sums;
}
