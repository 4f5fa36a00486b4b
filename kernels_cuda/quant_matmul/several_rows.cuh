// Multiplies a row tile by up to 8 rows of x, which are the columns of the B operand. If x has fewer, its last repeats.
#pragma once

#include "quant_matmul/mma.cuh"

// The minimums contribute to a step their matmul with each group's sum of x. The tensor cores compute both the sums and
// the matmul.
struct GroupSums {
  Sums group_sets[GROUPS / 8];  // Each accumulator covers a set of eight groups.

  // Adds 32 columns of x to their groups' sums. Here x is the A operand, and the ones in B select each column's group.
  DEVICE void add_columns(const u32 (&x)[4], int first) {
    const auto selector = [](int column) { return lane_index() / 4 == column / GROUP % 8 ? PAIR_OF_ONES : 0; };
    mma_m16n8k16<MmaType>(group_sets[first / GROUP / 8].at, x, selector(first), selector(first + 16));
  }

  DEVICE Sums times_minimums(const Header (&headers)[2]) const {
    Sums result;
#pragma unroll
    for (int group_set = 0; group_set < GROUPS / 8; ++group_set) {
      u32 minimums[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) minimums[i] = bits_of(headers[i % 2].two_groups(8 * group_set).minimum(i / 2));
      // The lane has row g's sums for groups 2t and 2t + 1, each in two parts. That is already a B operand's layout.
      u32 leading[2], trailing[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // TF32 holds any minimum exactly, but a sum must be split into two TF32 addends.
        const float sum = group_sets[group_set].at[i] + group_sets[group_set].at[i + 2];
        leading[i] = bits_of(sum) & 0xffffe000;
        trailing[i] = bits_of(sum - float_of(leading[i]));
      }
      mma_m16n8k8_tf32(result.at, minimums, trailing[0], trailing[1]);
      mma_m16n8k8_tf32(result.at, minimums, leading[0], leading[1]);
    }
    return result;
  }
};

// For Q2_K, a scale times a quant has 6 bits, which the A operand holds exactly. Folding the scales into it saves
// scaling each group's sums.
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
    const u32 offsets = multiply_add_pairs<MmaType>(scales, Quants::offsets(octet) ^ PAIR_OF_SIGNS, PAIR_OF_SIGNS);
    return multiply_add_pairs<MmaType>(quants.offset_pair(row, octet), repeat_half(scales, half),
                                       repeat_half(offsets, half));
  }

 public:
  // Returns which chunk of a row's step belongs at this position of its buffer.
  static DEVICE u32 x_chunk(u32 row, u32 position) { return Layout::column(row, position); }

  DEVICE void add_step(const RowTile& row_tile, u32 x_buffer, int rows) {
    const u32 lane = lane_index(), own_row = x_buffer + Layout::offset(min(lane % 8, rows - 1), lane / 8);
    const Numbers numbers[2] = {row_tile.headers[0].all_groups(), row_tile.headers[1].all_groups()};
    Sums scaled;
    GroupSums x_sums;
#pragma unroll
    for (int first = 0; first < STEP; first += 32) {
      XOperands x;
#pragma unroll
      for (int addend = 0; addend < X_ADDENDS; ++addend) {
        load_matrices(x[addend], Layout::advanced(own_row, first / 8) + addend * MAX_ROWS * X_STEP_BYTES);
        if constexpr (HAS_MINIMUMS) x_sums.add_columns(x[addend], first);
      }
#pragma unroll
      for (int half = 0; half < 32 / GROUP; ++half) {
        const int group = first / GROUP + half;
        if constexpr (FOLDS_SCALES) {
          u32 a[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) a[i] = scaled_pair(row_tile.quants, numbers[i % 2], i % 2, 2 * group + i / 2);
          scaled.add_mma(a, x, half);
        } else {
          scaled.add_scaled(group_mma(row_tile.quants, group, x, half), numbers[0].scale(group),
                            numbers[1].scale(group));
        }
      }
    }
    const Factors upper = row_tile.headers[0].factors(), lower = row_tile.headers[1].factors();
    totals_.add_scaled(scaled, upper.scale, lower.scale);
    if constexpr (HAS_MINIMUMS)
      totals_.add_scaled(x_sums.times_minimums(row_tile.headers), upper.minimum, lower.minimum);
  }

  // The result's columns correspond to the rows of x.
  DEVICE Sums result() const { return totals_; }
};
