// A strip's product with up to 8 rows of x, which are the columns of B. Where x has fewer, its last repeats.
#pragma once

#include "quant_matmul/mma.cuh"

// The minimums' part of a step is the product of the minimums and each group's sum of x. Tensor cores make both.
struct GroupSums {
  Sums eights[GROUPS / 8];

  // Takes 32 columns of x, as the A operand, times a matrix whose ones send each column to its group.
  DEVICE void add_columns(const u32 (&x)[4], int first) {
    const auto selector = [](int column) { return lane_index() / 4 == column / GROUP % 8 ? PAIR_OF_ONES : 0; };
    mma_m16n8k16<Operand>(eights[first / GROUP / 8].at, x, selector(first), selector(first + 16));
  }

  DEVICE Sums times_minimums(const Header (&headers)[2]) const {
    Sums product;
#pragma unroll
    for (int eight = 0; eight < GROUPS / 8; ++eight) {
      u32 minimums[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) minimums[i] = bits_of(headers[i % 2].two_groups(8 * eight).minimum(i / 2));
      // The lane has row g's sums for groups 2t and 2t + 1, each in two parts. That is a B operand as it stands.
      u32 leading[2], trailing[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // TF32 holds any minimum exactly, but a sum needs two terms.
        const float sum = eights[eight].at[i] + eights[eight].at[i + 2];
        leading[i] = bits_of(sum) & 0xffffe000;
        trailing[i] = bits_of(sum - float_of(leading[i]));
      }
      mma_m16n8k8_tf32(product.at, minimums, trailing[0], trailing[1]);
      mma_m16n8k8_tf32(product.at, minimums, leading[0], leading[1]);
    }
    return product;
  }
};

// Q2_K's scales go into the A operand, which holds such a product of 6 bits exactly. That spares scaling each group.
constexpr bool FOLDS_SCALES = HAS_FACTORS && GROUP == 16 && GROUP_BITS == 8 && QUANT_BITS + SCALE_BITS <= MANTISSA_BITS;

class SeveralRows {
  using Layout = Swizzled<STEP / 8>;
  using Numbers = GroupNumbers<Header::GROUP_WORDS>;

  Sums totals_;

  static DEVICE u32 scaled_pair(const Quants& quants, const Numbers& numbers, int row, int octet) {
    // The scales of two groups, a half-word apart, are converted at once.
    const int group = octet / 2, half = group / 2 % 2;
    constexpr u32 POWER = in_both_halves(power_with_unit_at(0));
    const u32 fields = and_xor(numbers.words[group / 4] >> group % 2 * 8, in_both_halves(ones(SCALE_BITS)), POWER);
    const u32 scales = subtract_pairs(fields, POWER);
    const u32 offsets = multiply_add_pairs<Operand>(scales, Quants::offsets(octet) ^ PAIR_OF_SIGNS, PAIR_OF_SIGNS);
    return multiply_add_pairs<Operand>(quants.offset_pair(row, octet), repeat_half(scales, half),
                                       repeat_half(offsets, half));
  }

 public:
  // Which chunk of a row's step lies at this place in its buffer.
  static DEVICE u32 x_chunk(u32 row, u32 place) { return Layout::column(row, place); }

  DEVICE void add_step(const Strip& strip, u32 x_buffer, int rows) {
    const u32 lane = lane_index(), own_row = x_buffer + Layout::offset(min(lane % 8, rows - 1), lane / 8);
    const Numbers numbers[2] = {strip.headers[0].all_groups(), strip.headers[1].all_groups()};
    Sums scaled;
    GroupSums x_sums;
#pragma unroll
    for (int first = 0; first < STEP; first += 32) {
      Columns x;
#pragma unroll
      for (int term = 0; term < TERMS; ++term) {
        load_matrices(x[term], Layout::advanced(own_row, first / 8) + term * MAX_ROWS * X_STEP_BYTES);
        if constexpr (HAS_MINIMUMS) x_sums.add_columns(x[term], first);
      }
#pragma unroll
      for (int half = 0; half < 32 / GROUP; ++half) {
        const int group = first / GROUP + half;
        if constexpr (FOLDS_SCALES) {
          u32 a[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) a[i] = scaled_pair(strip.quants, numbers[i % 2], i % 2, 2 * group + i / 2);
          scaled.add_product(a, x, half);
        } else {
          scaled.add_scaled(group_product(strip.quants, group, x, half), numbers[0].scale(group),
                            numbers[1].scale(group));
        }
      }
    }
    const Factors upper = strip.headers[0].factors(), lower = strip.headers[1].factors();
    totals_.add_scaled(scaled, upper.scale, lower.scale);
    if constexpr (HAS_MINIMUMS) totals_.add_scaled(x_sums.times_minimums(strip.headers), upper.minimum, lower.minimum);
  }

  // Its columns are the rows of x.
  DEVICE Sums result() const { return totals_; }
};
