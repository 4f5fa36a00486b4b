// The two GEMMs of arch/gemm.h, as 8x8x8 MMAs on simdgroup_matrix.
//
// A GEMM may take its K axis in any order, and give its result's columns in any order. Both orders are chosen so that a
// lane loads four adjacent elements at once.
#pragma once

#include "arch/tile.h"

// Returns a b + c for 8x8 matrices, each given as the lane's two elements.
DEVICE float2 mma(float2 a, float2 b, float2 c) {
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

// A lane's share of its slice of the resident rows, in chunks of 32 columns. A chunk takes four MMAs, and index k of
// the m-th one's K axis is the chunk's column 4 k + m.
template <int WIDTH>
struct Resident {
  enum { CHUNKS = ceil_div(WIDTH, 32 * SLICES) };
  float4 even[CHUNKS], odd[CHUNKS];  // The elements at the lane's even k and at its odd k, for each of the four MMAs.
};

DEVICE int chunk_column(FragmentOrigin origin, int chunk, int k) {
  return (chunk * SLICES + origin.slice) * 32 + 4 * k;
}

template <int WIDTH>
DEVICE Resident<WIDTH> load_resident(Row<WIDTH> row, FragmentOrigin origin) {
  Resident<WIDTH> resident;
  UNROLL for (int chunk = 0; chunk < Resident<WIDTH>::CHUNKS; ++chunk) {
    resident.even[chunk] = columns_of(row, chunk_column(origin, chunk, origin.column));
    resident.odd[chunk] = columns_of(row, chunk_column(origin, chunk, origin.column + 1));
  }
  return resident;
}

// The NT GEMM over this slice's columns only. The right operand is transposed, so a lane's two elements of it come from
// two streamed rows.
template <int WIDTH>
DEVICE RowTile partial_gemm_nt(const thread Resident<WIDTH>& resident, Matrix<WIDTH> streamed, int first,
                               FragmentOrigin origin) {
  RowTile tile;
  UNROLL for (int i = 0; i < PER_LANE; i += 2) {
    const Row<WIDTH> left = row_of(streamed, first + tile_column(origin, i));
    const Row<WIDTH> right = row_of(streamed, first + tile_column(origin, i + 1));
    float2 sum = float2(0.0f);
    UNROLL for (int chunk = 0; chunk < Resident<WIDTH>::CHUNKS; ++chunk) {
      const int column = chunk_column(origin, chunk, origin.row);
      const float4 even = resident.even[chunk], odd = resident.odd[chunk];
      const float4 a = columns_of(left, column), b = columns_of(right, column);
      UNROLL for (int m = 0; m < 4; ++m) sum = mma(float2{even[m], odd[m]}, float2{a[m], b[m]}, sum);
    }
    tile.at[i] = sum[0];
    tile.at[i + 1] = sum[1];
  }
  return tile;
}

// One column group of the NN GEMM.
template <int WIDTH>
DEVICE float4 gemm_nn(RowTile tile, Matrix<WIDTH> streamed, int first, FragmentOrigin origin, int group) {
  float2 low = float2{0.0f, 0.0f}, high = low;
  UNROLL for (int i = 0; i < PER_LANE; i += 2) {
    const float2 pair = float2{tile.at[i], tile.at[i + 1]};
    const Row<WIDTH> row = row_of(streamed, first + i / 2 * 8 + origin.row);
    const float4 x = columns_of(row, accumulator_column(origin, group));
    low = mma(pair, float2{x[0], x[1]}, low);
    high = mma(pair, float2{x[2], x[3]}, high);
  }
  return float4{low[0], low[1], high[0], high[1]};
}
