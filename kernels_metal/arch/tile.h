// How the flash kernels divide their work.
//
// A SIMD group holds 8 rows, of queries or of keys, and streams the other kind past them, 32 rows at a step. The 8 by
// 32 scores of a step are a strip. Streamed rows come straight from device memory, so threadgroup memory limits no
// width.
//
// Wide rows would not fit in registers, so SLICES SIMD groups share the same 8 rows and each takes some of the columns.
// They add their parts of a strip up through threadgroup memory, and then each has the same bits.
//
// Constants: Element, SLICES, THREADS.
#pragma once

#include "common/base.h"

constant constexpr int STEP = 32;
constant constexpr int TILE_ROWS = 8 * (THREADS / LANES / SLICES);  // Held by a threadgroup.
constant constexpr int PER_LANE = 8 * STEP / LANES;                 // A lane's share of a strip.

// In an 8x8 simdgroup_matrix a lane has two neighbours in one row. Apple does not promise which; arch/probe.metal
// checks.
struct Seat {
  int row, column;  // Of the first of the two.
  int slice;
  int tile_row;  // `row` among the threadgroup's.
};

DEVICE Seat seat_of(Place place) {
  const int lane = place.lane;
  const int row = (lane >> 4) * 4 + (lane >> 1 & 3), column = (lane >> 3 & 1) * 4 + (lane & 1) * 2;
  return Seat{row, column, place.simd_group % SLICES, place.simd_group / SLICES * 8 + row};
}

// Four 8x8 matrices side by side.
struct Strip {
  float at[PER_LANE];
};

// Which of a step's streamed rows a lane's i-th score belongs to.
DEVICE int strip_column(Seat seat, int i) { return i / 2 * 8 + seat.column + i % 2; }

// Over the four lanes that share a row.
DEVICE float row_max(float x) {
  x = metal::fmax(x, shuffle_xor(x, 1));
  return metal::fmax(x, shuffle_xor(x, 8));
}
DEVICE float row_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 8);
}

// The whole threadgroup must call it together.
DEVICE Strip sum_over_slices(Strip strip, Place place) {
  if (SLICES == 1) return strip;
  threadgroup float* own = place.shared + place.simd_group * PER_LANE * LANES + place.lane;
  const threadgroup float* first = own - place.simd_group % SLICES * PER_LANE * LANES;
  UNROLL for (int i = 0; i < PER_LANE; ++i) own[i * LANES] = strip.at[i];
  sync_threadgroup();  // All parts are written.
  UNROLL for (int i = 0; i < PER_LANE; ++i) {
    strip.at[i] = 0.0f;
    for (int slice = 0; slice < SLICES; ++slice) strip.at[i] += first[(slice * PER_LANE + i) * LANES];
  }
  sync_threadgroup();  // All parts are read.
  return strip;
}

// A row that is not real reads as zeros.
template <int WIDTH>
struct Row {
  const device Element* data;
  bool is_real;
};

template <int WIDTH>
DEVICE float4 columns_of(Row<WIDTH> row, int column) {
  return row.is_real ? load_columns<WIDTH>(row.data, column) : float4(0.0f);
}

// One head of one batch item of an array [batch, length, heads, WIDTH].
template <int WIDTH>
struct Rows {
  const device Element* first;
  i64 stride;
  int count;                // Later rows are padding.
  const device float* lse;  // Unless this is null, rows where it is minus infinity are not real either.
};

template <int WIDTH>
DEVICE Row<WIDTH> row_of(Rows<WIDTH> rows, int row) {
  const bool is_real = row < rows.count && (rows.lse == nullptr || rows.lse[row] != minus_infinity());
  return Row<WIDTH>{rows.first + (is_real ? row : 0) * rows.stride, is_real};
}

// Weighted sums of streamed rows, for a lane's held row: 4 of every 16 columns of its slice.
template <int WIDTH>
struct Sums {
  enum { PIECES = ceil_div(WIDTH, 16 * SLICES) };
  float4 at[PIECES];
};

DEVICE int piece_column(Seat seat, int piece) { return (piece * SLICES + seat.slice) * 16 + 2 * seat.column; }

// One piece of the sum of the step's rows from `first` on, each times its weight, without those that `hidden` has a bit
// for. The whole SIMD group must call it together.
template <int WIDTH>
DEVICE float4 mix_visible(Strip weights, u32 hidden, Rows<WIDTH> streamed, int first, Seat seat, int piece) {
  float4 sum = float4(0.0f);
  for (int other = 0; other < 4; ++other) {  // Each of the lanes that share the row.
    const int lane_mask = (other & 1) + (other & 2) * 4;
    const u32 theirs = u32(shuffle_xor(float(hidden), lane_mask));
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      const float weight = shuffle_xor(weights.at[i], lane_mask);
      const Row<WIDTH> row = row_of(streamed, first + (strip_column(seat, i) ^ 2 * other));
      if ((theirs >> i & 1) == 0) sum += weight * columns_of(row, piece_column(seat, piece));
    }
  }
  return sum;
}

template <int WIDTH>
DEVICE void clear(thread Sums<WIDTH>& sums) {
  UNROLL for (int i = 0; i < Sums<WIDTH>::PIECES; ++i) sums.at[i] = float4(0.0f);
}

template <int WIDTH>
DEVICE void multiply(thread Sums<WIDTH>& sums, float factor) {
  UNROLL for (int i = 0; i < Sums<WIDTH>::PIECES; ++i) sums.at[i] *= factor;
}

template <int WIDTH>
DEVICE void store_row(device Element* row, const thread Sums<WIDTH>& sums, Seat seat) {
  UNROLL for (int i = 0; i < Sums<WIDTH>::PIECES; ++i) store_columns<WIDTH>(row, piece_column(seat, i), sums.at[i]);
}
