// Dequantises 16 rows of the matrix into the A operands of a warp's MMAs. x is the B operand, so few rows of it cost
// few cycles.
//
// There are two forms.
//   Rounded (W_ADDENDS is 1):  a weight is one FMA in MmaType, from a rounded scale and offset.
//   Precise:                   a weight is computed in float32, as GGML does, and split into bfloat16 addends.
// Each lane of a quad decodes the scales of a quarter of a row's groups, and shuffles share them.
//
// Constants: those of stages.cuh; W_ADDENDS.
#pragma once

#include "ptx/math.cuh"
#include "quant_matmul/gemm/stages.cuh"

constexpr bool IS_PRECISE = W_ADDENDS > 1;

// A panel of a row tile: for each addend, the A operands of four MMAs.
using Fragments = u32[W_ADDENDS][4][4];

// A row tile's accumulator. Of each eight rows of x, a lane has 2t and 2t + 1 in MMA row g, then the same in g + 8.
using Sums = float[X_ROWS / 2];

// Returns which of a row tile's rows is in MMA row g + 8 * half. Giving a lane two neighbours lets it store their
// results at once. Swapping them from g = 4 on keeps each ldmatrix free of bank conflicts.
DEVICE u32 row_in_tile(u32 g, u32 half) { return 2 * g + (half ^ g / 4); }

// Weights may lie outside float16's range, so each row is multiplied by a power of two, its `unit`. That starts large,
// and falls whenever the row's weights would overflow.
class Float16Range {
  static constexpr float LIMIT = 0x1p15f;
  static constexpr int FITTED_EXPONENT = 11;  // The headroom makes further changes rare.

  float units_[2] = {0x1p24f, 0x1p24f};

  static DEVICE float reciprocal(float power_of_two) { return float_of((254u << 23) - bits_of(power_of_two)); }

 public:
  DEVICE float unit(int half) const { return units_[half]; }

  // Makes room for weights up to each lane's `bounds`, and converts the sums so far.
  DEVICE void admit(const float (&bounds)[2], Sums& sums) {
    if (!any_in_warp(fmaxf(bounds[0] * units_[0], bounds[1] * units_[1]) > LIMIT)) return;
    float ratios[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float bound = quad_max(bounds[half]);
      const float fitted = float_of(((254u + FITTED_EXPONENT) << 23) - (bits_of(bound) & 0x7f800000));
      const float unit = bound * units_[half] > LIMIT ? fitted : units_[half];
      ratios[half] = unit * reciprocal(units_[half]);
      units_[half] = unit;
    }
#pragma unroll
    for (int i = 0; i < X_ROWS / 2; ++i) sums[i] *= ratios[i / 2 % 2];
  }

  DEVICE void restore(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < X_ROWS / 2; ++i) sums[i] *= reciprocal(units_[i / 2 % 2]);
  }
};

class RowTile {
  static constexpr bool IS_FLOAT16 = is_same<MmaType, f16>;
  // Centring the quants keeps the error from a rounded scale proportional to the weight.
  static constexpr int CENTRE = HAS_MINIMUMS && !IS_PRECISE ? 1 << (QUANT_BITS - 1) : 0;
  static constexpr int LARGEST_QUANT = HAS_CODEBOOK ? 127 : 1 << (QUANT_BITS - 1);
  static constexpr int SETS = GROUPS / 8;

  // A number for each of two neighbouring groups. In the rounded form both are in the first word.
  struct Numbers {
    u32 words[2];

    static DEVICE Numbers of(const float (&x)[2], float unit) {
      if constexpr (IS_PRECISE) return {{bits_of(x[0]), bits_of(x[1])}};
      return {{pack<MmaType>(x[0] * unit, x[1] * unit)}};
    }
    DEVICE Numbers from_lane(int t) const {
      Numbers theirs = {};
#pragma unroll
      for (int i = 0; i < (IS_PRECISE ? 2 : 1); ++i) theirs.words[i] = shuffle_within<4>(words[i], t);
      return theirs;
    }
  };

  Quants quants_;
  u32 quant_offset_, header_offset_;  // These are the lane's places in any stage.
  u32 first_chunks_;
  Numbers scales_[2][SETS], offsets_[2][SETS];  // Those of groups 2t and 2t + 1 of each set of eight.
  Float16Range range_;

  DEVICE void dequantize_octet(Fragments& fragments, int half, int octet, Numbers scales, Numbers offsets) const {
    const int group = octet * 8 / GROUP % 2, mma = octet % 8 / 2, index = octet % 2 * 2 + half;
    const u32 quants = quants_.pair(half, octet, CENTRE);
    if constexpr (IS_PRECISE) {
      const float scale = float_of(scales.words[group]), offset = HAS_MINIMUMS ? float_of(offsets.words[group]) : 0.f;
      float rest[2] = {fmaf(unpack<bf16>(quants, 0), scale, offset), fmaf(unpack<bf16>(quants, 1), scale, offset)};
#pragma unroll
      for (int addend = 0; addend < W_ADDENDS; ++addend) {
        const u32 pair = fragments[addend][mma][index] = pack<bf16>(rest[0], rest[1]);
        rest[0] -= unpack<bf16>(pair, 0);
        rest[1] -= unpack<bf16>(pair, 1);
      }
    } else {
      const u32 offset = HAS_MINIMUMS ? repeat_half(offsets.words[0], group) : PAIR_OF_SIGNS;
      fragments[0][mma][index] = multiply_add_pairs<MmaType>(quants, repeat_half(scales.words[0], group), offset);
    }
  }

 public:
  RowTile() = default;
  // The offsets are opaque, or the compiler would compute them again in every step.
  DEVICE explicit RowTile(u32 first_row) {
    const u32 lane = lane_index();
    quant_offset_ = opaque(WeightStage{0}.quants(first_row + row_in_tile(lane % 8, lane / 8 % 2), lane / 16));
    header_offset_ = opaque(WeightStage{0}.header_chunks(first_row + row_in_tile(lane / 4, 0)));
  }

  // Decodes the step's headers. In float16 it may rescale `sums`.
  DEVICE void begin_step(const WeightStage& stage, u32 step, Sums& sums) {
    first_chunks_ = stage.address + quant_offset_;
    float scales[2][SETS][2], offsets[2][SETS][2], bounds[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Header header = stage.header(header_offset_ ^ half * 16 * WeightStage::HEADER_CHUNKS, step);
      const Factors factors = header.factors();
#pragma unroll
      for (int set = 0; set < SETS; ++set) {
        const GroupNumbers<2> numbers = header.two_groups(8 * set);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float scale = scales[half][set][i] = numbers.scale(i) * factors.scale;
          float offset = HAS_MINIMUMS ? numbers.minimum(i) * factors.minimum : 0.f;
          if constexpr (CENTRE > 0) offset = fmaf(scale, CENTRE, offset);
          offsets[half][set][i] = offset;
          bounds[half] = fmaxf(bounds[half], fmaf(magnitude(scale), LARGEST_QUANT, magnitude(offset)));
        }
      }
    }
    if constexpr (IS_FLOAT16) range_.admit(bounds, sums);
#pragma unroll
    for (int i = 0; i < 2 * SETS; ++i) {
      const int half = i % 2, set = i / 2;
      const float unit = IS_FLOAT16 ? range_.unit(half) : 1.f;
      scales_[half][set] = Numbers::of(scales[half][set], unit);
      offsets_[half][set] = Numbers::of(offsets[half][set], unit);
    }
  }

  // The step's panels must come in order, because a chunk is loaded for the first that needs it.
  DEVICE void dequantize(Fragments& fragments, int panel) {
#pragma unroll
    for (int i = ceil_div(panel * QUANT_BITS, 4); i < ceil_div((panel + 1) * QUANT_BITS, 4); ++i) {
      load_matrices(quants_.words[i], WeightStage::advanced(first_chunks_, 2 * i));
    }
    constexpr int LANE_OCTETS = 2 * GROUP / 8;  // One lane has the numbers of this many consecutive octets.
#pragma unroll
    for (int first = 8 * panel; first < 8 * panel + 8; first += LANE_OCTETS) {
      const int t = first / LANE_OCTETS % 4, set = first / LANE_OCTETS / 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Numbers scales = scales_[half][set].from_lane(t);
        const Numbers offsets = HAS_MINIMUMS ? offsets_[half][set].from_lane(t) : Numbers{};
#pragma unroll
        for (int i = 0; i < LANE_OCTETS; ++i) dequantize_octet(fragments, half, first + i, scales, offsets);
      }
    }
  }

  // Call this after the last step.
  DEVICE void finish(Sums& sums) const {
    if constexpr (IS_FLOAT16) range_.restore(sums);
  }
};

// Tensor cores truncate as they add. So in the precise form each panel has sums of its own, which are added here.
DEVICE void add_to(Sums& sums, const Sums& more) {
#pragma unroll
  for (int i = 0; i < X_ROWS / 2; ++i) sums[i] += more[i];
}
