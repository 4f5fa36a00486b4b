// A dense mask packed into bits, in the order of a tensor-core accumulator. A thread then reads two words for a block,
// instead of a byte for each score. prepass/pack_mask.cu packs the mask in its own shape, without broadcasting it.
//
// The rows are those of the reading kernel's fragments: queries, or keys if those are resident. The array is [batch,
// heads, groups, rows] of MaskGroup, and is read as a BroadcastTensor whose rows are the groups.
//
// Constants: PACKS_MASK. With it HAS_MASK is false, so that scores.cuh leaves the mask alone.
#pragma once

#include "attention/fragment.cuh"
#include "constants.cuh"

// The bits of 128 columns of one row. Bit 2 j + e of word c stands for column 8 j + 2 c + e. Columns past the mask's
// last one repeat it.
using MaskGroup = Vector<u32, 4>;
constexpr int GROUP_COLUMNS = 128;

// Loads this lane's word of the group that holds `column`.
DEVICE u32 lane_bits(const HeadMatrix<MaskGroup>& matrix, int row, int column) {
  const MaskGroup* group = matrix.row(floor_div(column, GROUP_COLUMNS)) + min(row, matrix.columns - 1);
  return load_constant(group->at + lane_index() % 4);
}
// The bit of a word at which `column`, a multiple of 8, starts.
DEVICE u32 first_bit(int column) { return u32(column) % GROUP_COLUMNS / 4; }

// The mask bits that match a fragment of N scores. `load` is separate from `hide`, so that a GEMM between them can hide
// the latency.
template <int N>
class MaskFragment {
  static_assert(!PACKS_MASK || GROUP_COLUMNS % (2 * N) == 0, "a fragment must lie within a group");

 public:
  template <bool TRANSPOSED>
  DEVICE void load(const BroadcastTensor& packed, int batch, int head, FragmentOrigin<TRANSPOSED> origin) {
    if constexpr (PACKS_MASK) {
      const HeadMatrix<MaskGroup> matrix = head_matrix_of<MaskGroup>(packed, batch, head);
#pragma unroll
      for (int r = 0; r < 2; ++r) words_[r] = lane_bits(matrix, origin.row(2 * r), origin.warp_column);
    }
  }

  template <bool TRANSPOSED>
  DEVICE void hide(float (&s)[N], FragmentOrigin<TRANSPOSED> origin) const {
    const u32 shift = 2 * N < GROUP_COLUMNS ? first_bit(origin.warp_column) : 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 bits = words_[r] >> shift;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        if (!(bits & 1u << i)) s[i / 2 * 4 + 2 * r + i % 2] = minus_infinity();
      }
    }
  }

 private:
  u32 words_[2];
};
