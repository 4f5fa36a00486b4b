// The products of products_matrix.h as plain loops. Lanes keep the same scores and sums, but nothing here depends on
// simdgroup_matrix or on its layout.
#pragma once

#include "strips.h"

template <int WIDTH>
struct Held {
  Row<WIDTH> row;
};

template <int WIDTH>
DEVICE Held<WIDTH> hold(Row<WIDTH> row, Seat) {
  return Held<WIDTH>{row};
}

template <int WIDTH>
DEVICE Strip partial_dots(const thread Held<WIDTH>& held, Rows<WIDTH> streamed, int first, Seat seat) {
  Strip strip;
  UNROLL for (int i = 0; i < PER_LANE; ++i) strip.at[i] = 0.0f;
  for (int column = 4 * seat.slice; column < WIDTH; column += 4 * SLICES) {
    const float4 ours = columns_of(held.row, column);
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      strip.at[i] += metal::dot(ours, columns_of(row_of(streamed, first + strip_column(seat, i)), column));
    }
  }
  return strip;
}

template <int WIDTH>
DEVICE void mix(thread Sums<WIDTH>& sums, Strip weights, Rows<WIDTH> streamed, int first, Seat seat) {
  for (int other = 0; other < 4; ++other) {  // Each of the lanes that share the row.
    const int lane_mask = (other & 1) + (other & 2) * 4;
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      const float weight = shuffle_xor(weights.at[i], lane_mask);
      const Row<WIDTH> row = row_of(streamed, first + (strip_column(seat, i) ^ 2 * other));
      UNROLL for (int piece = 0; piece < Sums<WIDTH>::PIECES; ++piece) {
        sums.at[piece] += weight * columns_of(row, piece_column(seat, piece));
      }
    }
  }
}
