// A warp's patch of a matrix product, and how operands and results move between global and shared memory.
//
// Constants: Element; Real (the type of sums); BLOCK_COLUMNS; and those of arch/sm80/tile.cuh.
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

// Whether rows start and end at chunks. Views start at a multiple of 16 columns, so the width decides.
DEVICE bool is_aligned(const Matrix<Element>& m) { return m.columns % CHUNK_ELEMENTS == 0; }

// Shares a tile among TEAM neighbouring threads, RUN elements at a time, and calls fn(row, column) for each run.
template <int TEAM, int RUN, int ROWS, int WIDTH, typename Fn>
DEVICE void for_own_runs(Tile<ROWS, WIDTH>, Fn fn) {
  constexpr int PER_ROW = WIDTH / RUN, ROWS_PER_PASS = TEAM >= PER_ROW ? TEAM / PER_ROW : 1;
  static_assert((TEAM % PER_ROW == 0 || PER_ROW % TEAM == 0) && ROWS % ROWS_PER_PASS == 0,
                "every pass must give each thread a run");
  [[maybe_unused]] constexpr int UNROLLED = RUN == 1 ? 4 : ROWS;  // Single elements would fill the registers.
  const u32 member = u32(thread_index()) % TEAM;
#pragma unroll UNROLLED
  for (int row = 0; row < ROWS; row += ROWS_PER_PASS) {
#pragma unroll
    for (int run = 0; run < PER_ROW; run += TEAM) fn(row + member / PER_ROW, (run + member % PER_ROW) * RUN);
  }
}

// TEAM threads start to copy the corner of `source`. What it lacks becomes zeros.
template <int TEAM, int ROWS, int WIDTH>
DEVICE void start_load(Tile<ROWS, WIDTH> tile, const Matrix<Element>& source) {
  if (is_aligned(source)) {
    for_own_runs<TEAM, CHUNK_ELEMENTS>(tile, [&](int row, int column) {
      copy_async<CHUNK_BYTES>(address_of(tile, row, column), source.at(row, column), source.has(row, column));
    });
  } else {
    for_own_runs<TEAM, 1>(tile, [&](int row, int column) {
      store_shared(address_of(tile, row, column), source.has(row, column) ? *source.at(row, column) : Element{});
    });
  }
}

// A barrier must follow before other threads read what this one copied.
DEVICE void finish_loads() {
  commit_copies();
  wait_copies<0>();
}

// A factor of a product in shared memory. `outer` counts along the axis that is not summed, and `inner` along the
// one that is.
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

  // 16 x STEP elements, as the tensor cores take a left factor.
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

// A warp's own way to and from global memory, so that it moves whole rows and not an accumulator's scattered pairs.
using Stage = Tile<WARP_ROWS, BLOCK_COLUMNS>;
constexpr int STAGES_BYTES = THREADS / 32 * Stage::BYTES;

DEVICE Stage own_stage(u32 first) { return {first + warp_row() / WARP_ROWS * Stage::BYTES}; }

template <typename T>
DEVICE auto rounded_pair(Real low, Real high) {
  if constexpr (sizeof(T) == 2) {
    return pack<T>(low, high);
  } else {
    return Vector<T, 2>{{low, high}};
  }
}

// WARP_ROWS x BLOCK_COLUMNS sums, laid out as in a tensor-core accumulator. A lane has a share in two rows.
struct Patch {
  static constexpr int SIZE = BLOCK_COLUMNS / 2;
  Real at[SIZE];

  static constexpr int lane_row_of(int i) { return i / 2 % 2; }
  static DEVICE int row_of(int i) { return lane_row() + 8 * lane_row_of(i); }
  static DEVICE int column_of(int i) { return lane_column() + i / 4 * 8 + i % 2; }

  // Calls fn(at[i], i).
  template <typename Fn>
  DEVICE void for_each(Fn fn) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) fn(at[i], i);
  }

  // Adds the warp's rows of A B.
  template <int INNER, bool A_FORM, bool B_FORM>
  DEVICE void mma(Operand<BLOCK_ROWS, INNER, A_FORM> a, Operand<BLOCK_COLUMNS, INNER, B_FORM> b) {
    if constexpr (IS_FLOAT64) {
#pragma unroll 2
      for (int k = 0; k < INNER; ++k) {
        for_each([&](Real& x, int i) {
          x += a.template at<Real>(warp_row() + row_of(i), k) * b.template at<Real>(column_of(i), k);
        });
      }
    } else {
      // Unrolled in full, the three products of true float32 take long to compile.
      [[maybe_unused]] constexpr int UNROLLED = TRUE_FLOAT32 ? 1 : INNER / STEP;
#pragma unroll UNROLLED
      for (int k = 0; k < INNER; k += STEP) add_step(at, a, b, k);
    }
  }

  // The i-th element of a patch that was loaded into `stage`.
  static DEVICE Real staged(Stage stage, int i) {
    return convert<Real>(load_shared<Vector<Element, 2>>(address_of(stage, row_of(i), column_of(i & ~1))).at[i % 2]);
  }

  // Rounds the patch and writes it to the corner of `to`, as far as that reaches.
  DEVICE void store(Stage stage, const Matrix<Element>& to) const {
    sync_warp();
#pragma unroll
    for (int i = 0; i < SIZE; i += 2)
      store_shared(address_of(stage, row_of(i), column_of(i)), rounded_pair<Element>(at[i], at[i + 1]));
    sync_warp();
    is_aligned(to) ? copy_out<CHUNK_ELEMENTS>(stage, to) : copy_out<1>(stage, to);
  }

 private:
  template <typename Sum, typename A, typename B>
  static DEVICE void add_step(Sum* sums, A a, B b, int k) {
    u32 left[4], right[4];
    a.load_step(left, warp_row(), k);
#pragma unroll
    for (int column = 0; column < BLOCK_COLUMNS; column += 16) {
      b.load_step(right, column, k);
      multiply_step(sums + column / 2, left, right[0], right[2]);
      multiply_step(sums + column / 2 + 4, left, right[1], right[3]);
    }
  }

  template <int RUN>
  static DEVICE void copy_out(Stage stage, const Matrix<Element>& to) {
    using Run = Vector<Element, RUN>;
    for_own_runs<32, RUN>(stage, [&](int row, int column) {
      if (!to.has(row, column)) return;
      *reinterpret_cast<Run*>(to.at(row, column)) = load_shared<Run>(address_of(stage, row, column));
    });
  }
};
