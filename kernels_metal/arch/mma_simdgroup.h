// The two products of a step, on 8x8 simdgroup_matrix: `dots` of held and streamed rows, and the weighted sum of
// streamed rows.
//
// The order of a sum's terms is free, and so is the order of a result's columns. Both are chosen so that a lane loads
// four neighbouring elements at once.
#pragma once

#include "arch/tile.h"

// a b + c, given each lane's two elements.
DEVICE float2 multiply_add(float2 a, float2 b, float2 c) {
  metal::simdgroup_float8x8 left, right, sum, result;
  left.thread_elements()[0] = a[0];
  left.thread_elements()[1] = a[1];
  right.thread_elements()[0] = b[0];
  right.thread_elements()[1] = b[1];
  sum.thread_elements()[0] = c[0];
  sum.thread_elements()[1] = c[1];
  metal::simdgroup_multiply_accumulate(result, left, right, sum);
  return float2{result.thread_elements()[0], result.thread_elements()[1]};
}

// A slice of the held rows, in chunks of 32 columns. Term t of a chunk's m-th product is its column 4 t + m.
template <int WIDTH>
struct Held {
  enum { CHUNKS = ceil_div(WIDTH, 32 * SLICES) };
  float4 even[CHUNKS], odd[CHUNKS];  // The lane's two terms.
};

DEVICE int chunk_column(Seat seat, int chunk, int term) { return (chunk * SLICES + seat.slice) * 32 + 4 * term; }

template <int WIDTH>
DEVICE Held<WIDTH> hold(Row<WIDTH> row, Seat seat) {
  Held<WIDTH> held;
  UNROLL for (int chunk = 0; chunk < Held<WIDTH>::CHUNKS; ++chunk) {
    held.even[chunk] = columns_of(row, chunk_column(seat, chunk, seat.column));
    held.odd[chunk] = columns_of(row, chunk_column(seat, chunk, seat.column + 1));
  }
  return held;
}

// The slice's part of the dot products with the step's rows from `first` on. Here the right operand is transposed.
template <int WIDTH>
DEVICE Strip partial_dots(const thread Held<WIDTH>& held, Rows<WIDTH> streamed, int first, Seat seat) {
  Strip strip;
  UNROLL for (int i = 0; i < PER_LANE; i += 2) {
    const Row<WIDTH> left = row_of(streamed, first + strip_column(seat, i));
    const Row<WIDTH> right = row_of(streamed, first + strip_column(seat, i + 1));
    float2 sum = float2(0.0f);
    UNROLL for (int chunk = 0; chunk < Held<WIDTH>::CHUNKS; ++chunk) {
      const int column = chunk_column(seat, chunk, seat.row);
      const float4 even = held.even[chunk], odd = held.odd[chunk];
      const float4 a = columns_of(left, column), b = columns_of(right, column);
      UNROLL for (int m = 0; m < 4; ++m) sum = multiply_add(float2{even[m], odd[m]}, float2{a[m], b[m]}, sum);
    }
    strip.at[i] = sum[0];
    strip.at[i + 1] = sum[1];
  }
  return strip;
}

// One piece of the sum of the step's rows, each times its weight.
template <int WIDTH>
DEVICE float4 mix_all(Strip weights, Rows<WIDTH> streamed, int first, Seat seat, int piece) {
  float2 low = float2{0.0f, 0.0f}, high = low;
  UNROLL for (int i = 0; i < PER_LANE; i += 2) {
    const float2 pair = float2{weights.at[i], weights.at[i + 1]};
    const Row<WIDTH> row = row_of(streamed, first + i / 2 * 8 + seat.row);
    const float4 x = columns_of(row, piece_column(seat, piece));
    low = multiply_add(pair, float2{x[0], x[1]}, low);
    high = multiply_add(pair, float2{x[2], x[3]}, high);
  }
  return float4{low[0], low[1], high[0], high[1]};
}
