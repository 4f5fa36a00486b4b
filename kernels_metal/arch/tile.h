// The register tiles of the GEMMs in arch/gemm.h, and how a threadgroup shares them out.
//
// Each SIMD group keeps 8 rows of one matrix resident in registers, and streams the rows of another past them in blocks
// of 32. The 8 x 32 dot products with one block form a row tile. Streamed rows come straight from device memory, so the
// size of threadgroup memory does not limit a matrix's width.
//
// Wide rows would not fit in registers, so SLICES SIMD groups share the same 8 rows and each takes a slice of the
// columns. They add up their partial row tiles through threadgroup memory, after which all of them have the same bits.
//
// Constants: Element, SLICES, THREADS.
#pragma once

#include "common/base.h"

constant constexpr int STREAMED_ROWS = 32;                              // The rows in one streamed block.
constant constexpr int RESIDENT_ROWS = 8 * (THREADS / LANES / SLICES);  // The rows that a whole threadgroup keeps.
constant constexpr int PER_LANE = 8 * STREAMED_ROWS / LANES;            // The elements of a row tile in one lane.

// ---------------------------------------------------------------- row tiles

// Where a lane's fragment starts. A lane owns two adjacent elements in one row of an 8x8 simdgroup_matrix. Apple does
// not promise which two, so arch/probe.metal checks the layout.
struct FragmentOrigin {
  int row, column;   // The position of the first element in the 8x8 matrix.
  int slice;         // The slice of the columns that the lane's SIMD group takes.
  int resident_row;  // `row`, counted among all the threadgroup's resident rows.
};

DEVICE FragmentOrigin origin_of(ThreadContext context) {
  const int lane = context.lane;
  const int row = (lane >> 4) * 4 + (lane >> 1 & 3), column = (lane >> 3 & 1) * 4 + (lane & 1) * 2;
  return FragmentOrigin{row, column, context.simd_group % SLICES, context.simd_group / SLICES * 8 + row};
}

// A lane's elements of an 8 x 32 tile, which is four 8x8 matrices side by side.
struct RowTile {
  float at[PER_LANE];
};

// The column of a lane's i-th element of a row tile, which is also a row's index in the streamed block.
DEVICE int tile_column(FragmentOrigin origin, int i) { return i / 2 * 8 + origin.column + i % 2; }

// These two reduce over the four lanes that share a row.
DEVICE float max_over_row(float x) {
  x = metal::fmax(x, shuffle_xor(x, 1));
  return metal::fmax(x, shuffle_xor(x, 8));
}
DEVICE float sum_over_row(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 8);
}

// True in exactly one lane for each resident row. That lane stores the row's scalar results.
DEVICE bool is_row_leader(FragmentOrigin origin) { return origin.slice == 0 && origin.column == 0; }

// Adds up the partial tiles of the SIMD groups that share 8 rows. The whole threadgroup must call it together.
DEVICE RowTile sum_over_slices(RowTile tile, ThreadContext context) {
  if (SLICES == 1) return tile;
  threadgroup float* own = context.shared + context.simd_group * PER_LANE * LANES + context.lane;
  const threadgroup float* first = own - context.simd_group % SLICES * PER_LANE * LANES;
  UNROLL for (int i = 0; i < PER_LANE; ++i) own[i * LANES] = tile.at[i];
  sync_threadgroup();  // The partial tiles are written.
  UNROLL for (int i = 0; i < PER_LANE; ++i) {
    tile.at[i] = 0.0f;
    for (int slice = 0; slice < SLICES; ++slice) tile.at[i] += first[(slice * PER_LANE + i) * LANES];
  }
  sync_threadgroup();  // The partial tiles are read.
  return tile;
}

// ---------------------------------------------------------------- matrices in device memory

// One row of a `Matrix`. An invalid row reads as zeros.
template <int WIDTH>
struct Row {
  const device Element* data;
  bool is_valid;
};

template <int WIDTH>
DEVICE float4 columns_of(Row<WIDTH> row, int column) {
  return row.is_valid ? load_columns<WIDTH>(row.data, column) : float4(0.0f);
}

// A row-major matrix of WIDTH columns.
template <int WIDTH>
struct Matrix {
  const device Element* data;
  i64 stride;                    // The distance between rows, in elements.
  int rows;                      // Rows from this one on are invalid.
  const device float* row_mask;  // [rows], or null. A row whose entry is minus infinity is invalid too.
};

template <int WIDTH>
DEVICE Row<WIDTH> row_of(Matrix<WIDTH> matrix, int row) {
  const bool is_valid = row < matrix.rows && (matrix.row_mask == nullptr || matrix.row_mask[row] != minus_infinity());
  return Row<WIDTH>{matrix.data + (is_valid ? row : 0) * matrix.stride, is_valid};
}

// ---------------------------------------------------------------- accumulators

// A lane's share of an 8 x WIDTH accumulator. The columns are dealt to the slices in groups of 16, and a lane has 4
// adjacent columns of each of its slice's groups, in one row.
template <int WIDTH>
struct Accumulator {
  enum { COLUMN_GROUPS = ceil_div(WIDTH, 16 * SLICES) };
  float4 at[COLUMN_GROUPS];
};

// The first of a lane's four columns in one group.
DEVICE int accumulator_column(FragmentOrigin origin, int group) {
  return (group * SLICES + origin.slice) * 16 + 2 * origin.column;
}

template <int WIDTH>
DEVICE void clear(thread Accumulator<WIDTH>& acc) {
  UNROLL for (int i = 0; i < Accumulator<WIDTH>::COLUMN_GROUPS; ++i) acc.at[i] = float4(0.0f);
}

template <int WIDTH>
DEVICE void multiply(thread Accumulator<WIDTH>& acc, float factor) {
  UNROLL for (int i = 0; i < Accumulator<WIDTH>::COLUMN_GROUPS; ++i) acc.at[i] *= factor;
}

template <int WIDTH>
DEVICE void store_row(device Element* row, const thread Accumulator<WIDTH>& acc, FragmentOrigin origin) {
  UNROLL for (int i = 0; i < Accumulator<WIDTH>::COLUMN_GROUPS; ++i) {
    store_columns<WIDTH>(row, accumulator_column(origin, i), acc.at[i]);
  }
}
