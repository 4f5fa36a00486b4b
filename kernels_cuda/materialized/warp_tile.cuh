// A warp's tile of a GEMM, and the copies of operands and results between global and shared memory.
//
// Constants: Element, Real (the accumulator's type), BLOCK_COLUMNS, and those of arch/sm80/tile.cuh.
#pragma once

#include "arch/sm80/mma.cuh"
#include "materialized/array.cuh"

constexpr bool IS_FLOAT64 = is_same<Element, double>;
constexpr int WARP_ROWS = 16;
constexpr int BLOCK_ROWS = THREADS / 32 * WARP_ROWS;

DEVICE int warp_row() { return floor_div(thread_index(), 32) * WARP_ROWS; }

template <int ROWS, int WIDTH>
DEVICE u32 address_of(Tile<ROWS, WIDTH> tile, int row, int column) {
  return tile.at(row, 0) + column * u32(sizeof(Element));
}

// Returns whether the rows start and end on chunk boundaries. Views start at a multiple of 16 columns, so the number of
// columns decides.
DEVICE bool is_aligned(const Matrix<Element>& m) { return m.columns % CHUNK_ELEMENTS == 0; }

// Divides a tile among COPIERS neighbouring threads in vectors of LENGTH elements, and calls fn(row, column) for each
// of this thread's vectors.
template <int COPIERS, int LENGTH, int ROWS, int WIDTH, typename Fn>
DEVICE void for_own_vectors(Tile<ROWS, WIDTH>, Fn fn) {
  constexpr int PER_ROW = WIDTH / LENGTH, ROWS_PER_PASS = COPIERS >= PER_ROW ? COPIERS / PER_ROW : 1;
  static_assert((COPIERS % PER_ROW == 0 || PER_ROW % COPIERS == 0) && ROWS % ROWS_PER_PASS == 0,
                "every pass must give each thread a vector");
  // Fully unrolled, a copy of single elements would fill the registers.
  [[maybe_unused]] constexpr int UNROLLED = LENGTH == 1 ? 4 : ROWS;
  const u32 copier = u32(thread_index()) % COPIERS;
#pragma unroll UNROLLED
  for (int row = 0; row < ROWS; row += ROWS_PER_PASS) {
#pragma unroll
    for (int vector = 0; vector < PER_ROW; vector += COPIERS)
      fn(row + copier / PER_ROW, (vector + copier % PER_ROW) * LENGTH);
  }
}

// COPIERS threads start to copy the top left of `source`. Elements that lie outside it become zeros.
template <int COPIERS, int ROWS, int WIDTH>
DEVICE void start_load(Tile<ROWS, WIDTH> tile, const Matrix<Element>& source) {
  if (is_aligned(source)) {
    for_own_vectors<COPIERS, CHUNK_ELEMENTS>(tile, [&](int row, int column) {
      copy_async<CHUNK_BYTES>(address_of(tile, row, column), source.at(row, column), source.has(row, column));
    });
  } else {
    for_own_vectors<COPIERS, 1>(tile, [&](int row, int column) {
      store_shared(address_of(tile, row, column), source.has(row, column) ? *source.at(row, column) : Element{});
    });
  }
}

// Waits for this thread's copies. A barrier must follow before other threads read them.
DEVICE void finish_loads() {
  commit_copies();
  wait_copies<0>();
}

// A GEMM operand in shared memory. `inner` counts along K, the axis that is summed over, and `outer` along the other.
template <int OUTER, int INNER, bool ROWS_ARE_INNER>
struct Operand {
  using Storage = Tile<ROWS_ARE_INNER ? INNER : OUTER, ROWS_ARE_INNER ? OUTER : INNER>;
  Storage tile;

  DEVICE void start_load(const Matrix<Element>& source, int outer, int inner) const {
    ::start_load<THREADS>(tile, ROWS_ARE_INNER ? source.from(inner, outer) : source.from(outer, inner));
  }

  template <typename T>
  DEVICE T at(int outer, int inner) const {
    return load_shared<T>(address(outer, inner));
  }

  // Loads 16 x MMA_K elements in the register layout of an MMA's A operand.
  DEVICE void load_step(u32 (&words)[4], int outer, int inner) const {
    const u32 lane = lane_index(), step = address(outer, inner) - tile.address;
    if constexpr (!ROWS_ARE_INNER) {
      load_matrices(words, address(lane % 16, lane / 16 * CHUNK_ELEMENTS) + step);
    } else if constexpr (!IS_FLOAT32) {
      load_matrices_transposed(words, address(lane / 8 % 2 * 8, lane / 16 * 8 + lane % 8) + step);
    } else {  // ldmatrix cannot transpose 32-bit elements.
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = at<u32>(outer + lane / 4 + i % 2 * 8, inner + lane % 4 + i / 2 * 4);
    }
    if constexpr (IS_TF32) {
#pragma unroll
      for (u32& word : words) word = round_tf32(float_of(word));
    }
  }

 private:
  DEVICE u32 address(int outer, int inner) const {
    return ROWS_ARE_INNER ? address_of(tile, inner, outer) : address_of(tile, outer, inner);
  }
};

// Each warp stages its tiles in shared memory, so that it reads and writes global memory in whole rows and not in an
// accumulator's scattered pairs.
using StagingTile = Tile<WARP_ROWS, BLOCK_COLUMNS>;
constexpr int STAGING_BYTES = THREADS / 32 * StagingTile::BYTES;

DEVICE StagingTile own_staging(u32 first) { return {first + warp_row() / WARP_ROWS * StagingTile::BYTES}; }

template <typename T>
DEVICE auto rounded_pair(Real low, Real high) {
  if constexpr (sizeof(T) == 2) {
    return pack<T>(low, high);
  } else {
    return Vector<T, 2>{{low, high}};
  }
}

// A warp's WARP_ROWS x BLOCK_COLUMNS sums, laid out as an MMA accumulator. Each lane has elements in two rows.
struct WarpTile {
  static constexpr int SIZE = BLOCK_COLUMNS / 2;
  Real at[SIZE];

  static constexpr int lane_row_of(int i) { return i / 2 % 2; }
  static DEVICE int row_of(int i) { return lane_row() + 8 * lane_row_of(i); }
  static DEVICE int column_of(int i) { return lane_column() + i / 4 * 8 + i % 2; }

  // Calls fn(at[i], i) on each of the lane's elements.
  template <typename Fn>
  DEVICE void for_each(Fn fn) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) fn(at[i], i);
  }

  // Adds the warp's rows of A B.
  template <int INNER, bool A_ROWS_ARE_INNER, bool B_ROWS_ARE_INNER>
  DEVICE void mma(Operand<BLOCK_ROWS, INNER, A_ROWS_ARE_INNER> a, Operand<BLOCK_COLUMNS, INNER, B_ROWS_ARE_INNER> b) {
    if constexpr (IS_FLOAT64) {
#pragma unroll 2
      for (int k = 0; k < INNER; ++k) {
        for_each([&](Real& x, int i) {
          x += a.template at<Real>(warp_row() + row_of(i), k) * b.template at<Real>(column_of(i), k);
        });
      }
    } else {
      // If this loop is fully unrolled, the three MMAs of true float32 compile slowly.
      [[maybe_unused]] constexpr int UNROLLED = TRUE_FLOAT32 ? 1 : INNER / MMA_K;
#pragma unroll UNROLLED
      for (int k = 0; k < INNER; k += MMA_K) add_step(at, a, b, k);
    }
  }

  // Returns the lane's i-th element of a tile that was loaded into `staging`.
  static DEVICE Real staged(StagingTile staging, int i) {
    return convert<Real>(load_shared<Vector<Element, 2>>(address_of(staging, row_of(i), column_of(i & ~1))).at[i % 2]);
  }

  // Rounds the tile and writes it to the top left of `to`, leaving out what lies outside `to`.
  DEVICE void store(StagingTile staging, const Matrix<Element>& to) const {
    sync_warp();
#pragma unroll
    for (int i = 0; i < SIZE; i += 2)
      store_shared(address_of(staging, row_of(i), column_of(i)), rounded_pair<Element>(at[i], at[i + 1]));
    sync_warp();
    is_aligned(to) ? copy_out<CHUNK_ELEMENTS>(staging, to) : copy_out<1>(staging, to);
  }

 private:
  template <typename Sum, typename A, typename B>
  static DEVICE void add_step(Sum* sums, A a, B b, int k) {
    u32 left[4], right[4];
    a.load_step(left, warp_row(), k);
#pragma unroll
    for (int column = 0; column < BLOCK_COLUMNS; column += 16) {
      b.load_step(right, column, k);
      mma_step(sums + column / 2, left, right[0], right[2]);
      mma_step(sums + column / 2 + 4, left, right[1], right[3]);
    }
  }

  template <int LENGTH>
  static DEVICE void copy_out(StagingTile staging, const Matrix<Element>& to) {
    using Elements = Vector<Element, LENGTH>;
    for_own_vectors<32, LENGTH>(staging, [&](int row, int column) {
      if (!to.has(row, column)) return;
      *reinterpret_cast<Elements*>(to.at(row, column)) = load_shared<Elements>(address_of(staging, row, column));
    });
  }
};
