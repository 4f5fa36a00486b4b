// Multiplies a row tile by one row of x.
//
// Column n of the B operand is the n-th of eight groups of x, so only column n of group n's MMA is wanted. That leaves
// each lane of a quad with two of the groups, and it decodes only their scales and minimums.
#pragma once

#include "quant_matmul/mma.cuh"

class OneRow {
  static constexpr int GROUP_CHUNKS = GROUP / 8;
  using Layout = Swizzled<GROUP_CHUNKS>;  // Each group of x is one row of this layout.

  float totals_[2] = {};  // The sums for features g and g + 8, over this lane's groups.

  // Returns each group's sum of x, which the group's minimum multiplies.
  static DEVICE Sums group_sums(const XOperands& x, int half) {
    const u32 all_ones[4] = {PAIR_OF_ONES, PAIR_OF_ONES, PAIR_OF_ONES, PAIR_OF_ONES};
    Sums sums;
#pragma unroll
    for (int i = 0; i < GROUP / 16; ++i) sums.add_mma(all_ones, x, half + i);
    return sums;
  }

 public:
  // Returns which chunk of a row's step belongs at this position of its buffer.
  static DEVICE u32 x_chunk(u32 row, u32 position) { return Layout::column(position / GROUP_CHUNKS, position); }

  DEVICE void add_step(const RowTile& row_tile, u32 x_buffer) {
    const u32 lane = lane_index(), matrix = lane / 8;
    const u32 offset = Layout::offset(lane % 8 + matrix / GROUP_CHUNKS * 8, matrix % GROUP_CHUNKS);
    XOperands x;
#pragma unroll
    for (int addend = 0; addend < X_ADDENDS; ++addend)
      load_matrices(x[addend], x_buffer + offset + addend * X_STEP_BYTES);

    float scaled[2] = {}, minimums[2] = {};
#pragma unroll
    for (int group_set = 0; group_set < GROUPS / 8; ++group_set) {
      const GroupNumbers<2> numbers[2] = {row_tile.headers[0].two_groups(8 * group_set),
                                          row_tile.headers[1].two_groups(8 * group_set)};
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const Sums dots = group_mma(row_tile.quants, 8 * group_set + n, x, group_set);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          add_product_if(lane % 4 == n / 2, scaled[i], dots.at[2 * i + n % 2], numbers[i].scale(n % 2));
        }
      }
      if constexpr (HAS_MINIMUMS) {
        const Sums sums = group_sums(x, group_set);
#pragma unroll
        for (int i = 0; i < 4; ++i) minimums[i / 2] = fmaf(numbers[i / 2].minimum(i % 2), sums.at[i], minimums[i / 2]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Factors factors = row_tile.headers[i].factors();
      totals_[i] = fmaf(scaled[i], factors.scale, totals_[i]);
      if constexpr (HAS_MINIMUMS) totals_[i] = fmaf(minimums[i], factors.minimum, totals_[i]);
    }
  }

  // The result's columns correspond to the rows of x.
  DEVICE Sums result() const { return {quad_sum(totals_[0]), 0.f, quad_sum(totals_[1]), 0.f}; }
};
