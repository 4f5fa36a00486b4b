// The dot products of arch/mma_simdgroup.h as plain loops. Lanes keep the same scores, but nothing here depends on
// simdgroup_matrix or on its layout.
#pragma once

#include "arch/tile.h"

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
