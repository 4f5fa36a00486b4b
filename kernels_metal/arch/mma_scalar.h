// The NT GEMM of arch/gemm.h in plain loops. Each lane gets the same elements of the row tile as in
// arch/mma_simdgroup.h, but nothing here depends on simdgroup_matrix or on its layout.
#pragma once

#include "arch/tile.h"

// This variant keeps only a pointer to a lane's resident row, and reads the row again for each block.
template <int WIDTH>
struct Resident {
  Row<WIDTH> row;
};

template <int WIDTH>
DEVICE Resident<WIDTH> load_resident(Row<WIDTH> row, FragmentOrigin) {
  return Resident<WIDTH>{row};
}

// The NT GEMM over this slice's columns only.
template <int WIDTH>
DEVICE RowTile partial_gemm_nt(const thread Resident<WIDTH>& resident, Matrix<WIDTH> streamed, int first,
                               FragmentOrigin origin) {
  RowTile tile;
  UNROLL for (int i = 0; i < PER_LANE; ++i) tile.at[i] = 0.0f;
  for (int column = 4 * origin.slice; column < WIDTH; column += 4 * SLICES) {
    const float4 a = columns_of(resident.row, column);
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      tile.at[i] += metal::dot(a, columns_of(row_of(streamed, first + tile_column(origin, i)), column));
    }
  }
  return tile;
}
