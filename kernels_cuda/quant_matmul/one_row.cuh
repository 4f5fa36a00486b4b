// A strip's product with one row of x.
//
// Column n of B is the n-th of eight groups of x, so only column n of group n's product is wanted. That gives each lane
// of a quad two of the groups, and it decodes only their scales and minimums.
#pragma once

#include "quant_matmul/mma.cuh"

class OneRow {
  static constexpr int GROUP_CHUNKS = GROUP / 8;
  using Layout = Swizzled<GROUP_CHUNKS>;  // Each group is a row.

  float totals_[2] = {};  // Of features g and g + 8, over the lane's groups.

  static DEVICE Sums group_sums(const Columns& x, int half) {
    const u32 all_ones[4] = {PAIR_OF_ONES, PAIR_OF_ONES, PAIR_OF_ONES, PAIR_OF_ONES};
    Sums sums;
#pragma unroll
    for (int i = 0; i < GROUP / 16; ++i) sums.add_product(all_ones, x, half + i);
    return sums;
  }

 public:
  // Which chunk of a row's step lies at this place in its buffer.
  static DEVICE u32 x_chunk(u32 row, u32 place) { return Layout::column(place / GROUP_CHUNKS, place); }

  DEVICE void add_step(const Strip& strip, u32 x_buffer) {
    const u32 lane = lane_index(), matrix = lane / 8;
    const u32 offset = Layout::offset(lane % 8 + matrix / GROUP_CHUNKS * 8, matrix % GROUP_CHUNKS);
    Columns x;
#pragma unroll
    for (int term = 0; term < TERMS; ++term) load_matrices(x[term], x_buffer + offset + term * X_STEP_BYTES);

    float scaled[2] = {}, minimums[2] = {};
#pragma unroll
    for (int eight = 0; eight < GROUPS / 8; ++eight) {
      const GroupNumbers<2> numbers[2] = {strip.headers[0].two_groups(8 * eight),
                                          strip.headers[1].two_groups(8 * eight)};
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const Sums product = group_product(strip.quants, 8 * eight + n, x, eight);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          add_product_if(lane % 4 == n / 2, scaled[i], product.at[2 * i + n % 2], numbers[i].scale(n % 2));
        }
      }
      if constexpr (HAS_MINIMUMS) {
        const Sums sums = group_sums(x, eight);
#pragma unroll
        for (int i = 0; i < 4; ++i) minimums[i / 2] = fmaf(numbers[i / 2].minimum(i % 2), sums.at[i], minimums[i / 2]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Factors factors = strip.headers[i].factors();
      totals_[i] = fmaf(scaled[i], factors.scale, totals_[i]);
      if constexpr (HAS_MINIMUMS) totals_[i] = fmaf(minimums[i], factors.minimum, totals_[i]);
    }
  }

  // Its columns are the rows of x.
  DEVICE Sums result() const { return {quad_sum(totals_[0]), 0.f, quad_sum(totals_[1]), 0.f}; }
};
