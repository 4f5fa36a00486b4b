// Masks a fragment by votes of the warp. Each lane loads what decides one column in 32, and a vote hands every lane the
// results for all of them. That takes far fewer loads and registers than a test of each pair. All lanes must take part.
#pragma once

#include "attention/fragment.cuh"
#include "modifiers/scalar.cuh"
#include "ptx/scatter.cuh"

// One bit for each of the 2 N columns of a fragment.
template <int N>
struct ColumnBits {
  static constexpr int WORDS = ceil_div(2 * N, 32);

  u32 words[WORDS];

  // `keeps(w)` is the lane's vote for column 32 w + lane.
  template <typename Keeps>
  static DEVICE ColumnBits vote(Keeps keeps) {
    ColumnBits bits;
#pragma unroll
    for (int w = 0; w < WORDS; ++w) bits.words[w] = warp_votes(keeps(w));
    return bits;
  }

  // Sets the scores of the thread's row r to minus infinity in the columns whose bit is clear.
  DEVICE void hide(float (&s)[N], int r) const {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const u32 own = words[i / 8] >> lane_index() % 4 * 2;
      if (!(own & 1u << (i / 2 % 4 * 8 + i % 2))) s[i / 2 * 4 + 2 * r + i % 2] = minus_infinity();
    }
  }
};

// Applies a mask that is the same for all queries.
template <int N, bool TRANSPOSED>
DEVICE void hide_keys(float (&s)[N], const HeadMatrix<u8>& mask, FragmentOrigin<TRANSPOSED> origin) {
  if constexpr (TRANSPOSED) {
    const bool kept[2] = {mask.at(0, origin.key(0)) != 0, mask.at(0, origin.key(2)) != 0};
#pragma unroll
    for (int i = 0; i < N; ++i) s[i] = kept[i / 2 % 2] ? s[i] : minus_infinity();
  } else {
    u8 columns[ColumnBits<N>::WORDS];
#pragma unroll
    for (int w = 0; w < ColumnBits<N>::WORDS; ++w) columns[w] = mask.at(0, origin.warp_column + 32 * w + lane_index());
    const auto kept = ColumnBits<N>::vote([&](int w) { return columns[w] != 0; });
    kept.hide(s, 0);
    kept.hide(s, 1);
  }
}

// Hides the pairs whose segment ids differ. It votes once for each distinct id of the 16 rows, so usually just once.
template <int N, bool TRANSPOSED, typename RowId, typename ColumnId>
DEVICE void hide_other_segments(float (&s)[N], FragmentOrigin<TRANSPOSED> origin, RowId row_id, ColumnId column_id) {
  using Id = decltype(row_id(0));
  const Id rows[2] = {row_id(origin.row(0)), row_id(origin.row(2))};
  Id columns[ColumnBits<N>::WORDS];
#pragma unroll
  for (int w = 0; w < ColumnBits<N>::WORDS; ++w) columns[w] = column_id(origin.warp_column + 32 * w + lane_index());

  ColumnBits<N> kept[2];
  Id id = row_id(origin.warp_row);
  kept[0] = kept[1] = ColumnBits<N>::vote([&](int w) { return columns[w] == id; });
  bool is_left[2] = {rows[0] != id, rows[1] != id};
#pragma unroll 1
  while (any_in_warp(is_left[0] || is_left[1])) {
    id = is_left[0] ? rows[0] : is_left[1] ? rows[1] : scalar::highest<Id>;
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) id = min(id, shuffle_xor(id, distance));
    const auto same = ColumnBits<N>::vote([&](int w) { return columns[w] == id; });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int w = 0; w < ColumnBits<N>::WORDS; ++w)
        kept[r].words[w] = rows[r] == id ? same.words[w] : kept[r].words[w];
      is_left[r] &= rows[r] != id;
    }
  }
  kept[0].hide(s, 0);
  kept[1].hide(s, 1);
}
