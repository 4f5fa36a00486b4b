// A dense mask as bits, in the order of a tensor-core accumulator. A thread then reads two words in a step, where it
// would read a byte for each score. attention/prepass/pack_mask.cu makes them, in the mask's own shape.
//
// The rows are those of the reader's fragments: queries, or keys if it holds those. The array is
// [items, heads, groups, rows] of Group, and is read as BroadcastTensor whose rows are the groups.
//
// Constants: PACKS_MASK. With it HAS_MASK is false, so that scores.cuh leaves the mask alone.
#pragma once

#include "attention/fragment.cuh"
#include "constants.cuh"

// Bit 2 j + e of word c stands for column 8 j + 2 c + e. Columns past the last repeat it.
using Group = Vector<u32, 4>;
constexpr int GROUP_COLUMNS = 128;

// The lane's word of the group that holds a column, and the bit at which a column that is a multiple of 8 starts.
DEVICE u32 lane_bits(const HeadMatrix<Group>& plane, int row, int column) {
  const Group* group = plane.row(floor_div(column, GROUP_COLUMNS)) + min(row, plane.columns - 1);
  return load_constant(group->at + lane_index() % 4);
}
DEVICE u32 first_bit(int column) { return u32(column) % GROUP_COLUMNS / 4; }

// The bits under a fragment of N elements. Loading is apart from use, so that a product can hide its latency.
template <int N>
class MaskFragment {
  static_assert(!PACKS_MASK || GROUP_COLUMNS % (2 * N) == 0, "a fragment must lie within a group");

 public:
  template <bool TRANSPOSED>
  DEVICE void load(const BroadcastTensor& packed, int batch, int head, FragmentOrigin<TRANSPOSED> origin) {
    if constexpr (PACKS_MASK) {
      const HeadMatrix<Group> plane = head_matrix_of<Group>(packed, batch, head);
#pragma unroll
      for (int r = 0; r < 2; ++r) words_[r] = lane_bits(plane, origin.row(2 * r), origin.warp_column);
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
