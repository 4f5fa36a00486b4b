// A bias that many sequences share, rearranged once into the order of a tensor-core accumulator. A thread then reads 16
// bytes at a time, with no exchange between lanes, whatever the lengths are and whether its rows are queries or keys.
// prepass/pack_bias.cu does the rearranging.
//
// A row of the packed matrix holds 16 rows of scores. It is made of chunks of 16 bytes: one for each lane with its
// first elements in the order of fragment.cuh, then one for each lane with its next elements, and so on.
#pragma once

#include "attention/fragment.cuh"

// Takes the place of a MatrixFragment. Its origin must be a multiple of 16 both ways.
template <typename T, int N, bool TRANSPOSED>
class PackedFragment {
  using Chunk = Vector<u32, 4>;
  static constexpr int PER_CHUNK = sizeof(Chunk) / sizeof(T);
  static_assert(N % 8 == 0, "a fragment must be made of 16 columns at a time");

 public:
  DEVICE void load(const HeadMatrix<T>& packed, FragmentOrigin<TRANSPOSED> origin) {
    const Chunk* row = reinterpret_cast<const Chunk*>(packed.row(floor_div(origin.warp_row, 16))) + lane_index();
    // Columns past the end are hidden, so they may read any chunk.
    const u32 first = u32(origin.warp_column) * (16 / PER_CHUNK), last = u32(packed.columns) / PER_CHUNK - 32;
#pragma unroll
    for (int j = 0; j < N / PER_CHUNK; ++j) chunks_[j] = load_constant(row + min(first + 32 * j, last));
  }

  DEVICE void arrange() {}

  DEVICE float at(int i) const {
    const Chunk& chunk = chunks_[i / PER_CHUNK];
    if constexpr (is_same<T, float>) {
      return float_of(chunk.at[i % 4]);
    } else {
      return unpack<T>(chunk.at[i / 2 % 4], i % 2);
    }
  }

 private:
  Chunk chunks_[N / PER_CHUNK];
};
