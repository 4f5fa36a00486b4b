// Warp-level GEMMs with mma.sync for every Element type. The operands are tiles in shared memory or matrices in
// registers.
#pragma once

#include "arch/sm80/tile.cuh"

// The K extent of one MMA instruction, in elements. A GEMM advances along K in k-steps of this size.
constexpr int MMA_K = 2 * CHUNK_ELEMENTS;

// The row and column of a lane's first element in an `Accumulator`.
DEVICE int lane_row() { return floor_div(lane_index(), 4); }
DEVICE int lane_column() { return u32(lane_index()) % 4 * 2; }

// A warp's ROWS x COLUMNS floats, in row tiles of 16 rows. A lane's at[m][i] lies in
//   row 16 m + 8 (i / 2 % 2) + lane_row(),   column 8 (i / 4) + i % 2 + lane_column().
// So a lane has elements in two rows of each row tile, which it numbers 2 m and 2 m + 1: its row r is 8 r below its
// first. The four lanes of a quad share the same rows.
template <int ROWS, int COLUMNS>
struct Accumulator {
  static_assert(ROWS % 16 == 0 && COLUMNS % 8 == 0, "an accumulator is made of 16 x 8 matrices");
  static constexpr int ROW_TILES = ROWS / 16;
  static constexpr int LANE_ROWS = ROWS / 8;
  static constexpr int LANE_COLUMNS = COLUMNS / 4;

  float at[ROW_TILES][COLUMNS / 2];

  // In these accessors, r and c count only the rows and columns in which this lane has elements.
  static constexpr int index(int r, int c) { return c / 2 * 4 + r % 2 * 2 + c % 2; }
  DEVICE float& operator()(int r, int c) { return at[r / 2][index(r, c)]; }
  DEVICE float operator()(int r, int c) const { return at[r / 2][index(r, c)]; }

  // Calls fn(element, r, c) on each of the lane's elements.
  template <typename Fn>
  DEVICE void for_each(Fn fn) {
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) {
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) fn((*this)(r, c), r, c);
    }
  }

  // Stores the accumulator as Element or as float, leaving out the rows and columns that `to` lacks.
  template <typename T, int WIDTH>
  DEVICE void store(Rows<T, WIDTH> to) const {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const int row = lane_row() + 8 * r;
      store_row<WIDTH>(to.row(row), r, row < to.count);
    }
  }

 private:
  template <int WIDTH>
  DEVICE void store_row(float* row, int r, bool valid) const {
    if (!valid) return;
    auto* to = reinterpret_cast<Vector<float, 2>*>(row + lane_column());
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; c += 2) {
      if (4 * c + 8 <= WIDTH || lane_column() < WIDTH - 4 * c) to[2 * c] = {{(*this)(r, c), (*this)(r, c + 1)}};
    }
  }

  // Neighbouring lanes trade pairs, so that each stores 8 bytes and a quad fills a whole 32-byte sector.
  template <int WIDTH, typename T>
  DEVICE void store_row(T* row, int r, bool valid) const {
    const bool odd = lane_index() & 1;
    Vector<u32, 2> fours[LANE_COLUMNS / 4];
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; c += 4) {
      const u32 left = pack<T>((*this)(r, c), (*this)(r, c + 1));
      const u32 right = pack<T>((*this)(r, c + 2), (*this)(r, c + 3));
      const u32 traded = shuffle_xor(odd ? left : right, 1);
      fours[c / 4] = {{odd ? traded : left, odd ? right : traded}};
    }
    if (!valid) return;
    auto* to = reinterpret_cast<Vector<u32, 2>*>(row + lane_column() + (odd ? 6 : 0));
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; c += 4) {
      if (4 * c + 16 <= WIDTH || (4 * c < WIDTH && !odd)) to[c] = fours[c / 4];
    }
  }
};

// A warp's ROWS x COLUMNS matrix in registers, rounded and arranged as the A operand of an MMA.
//
// For floats, lane t of a quad should supply columns t and t + 4, but in an accumulator it has 2t and 2t + 1. A sum may
// be taken in any order, so the columns stay in their lanes and `mma` reads the rows of B in the matching order.
template <int ROWS, int COLUMNS>
struct OperandA {
  static_assert(COLUMNS % MMA_K == 0, "an A operand is made of whole k-steps");
  static constexpr int ROW_TILES = ROWS / 16;
  static constexpr int K_STEPS = COLUMNS / MMA_K;

  u32 at[ROW_TILES][K_STEPS][4];

  static DEVICE OperandA of(const Accumulator<ROWS, COLUMNS>& x) {
    OperandA operand;
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; ++r) {
#pragma unroll
      for (int word = 0; word < 2 * K_STEPS; ++word) {
        u32& bits = operand.at[r / 2][word / 2][word % 2 * 2 + r % 2];
        if constexpr (IS_FLOAT32) {
          bits = IS_TF32 ? round_tf32(x(r, word)) : bits_of(x(r, word));
        } else {
          bits = pack<Element>(x(r, 2 * word), x(r, 2 * word + 1));
        }
      }
    }
    return operand;
  }

  // `to_shared` and `from_shared` pass the operand to the same lanes of another warp. It keeps its register layout in
  // shared memory, one k-step after another, so the reader may take a few k-steps at a time.
  static constexpr int BYTES = ROWS * COLUMNS * sizeof(Element);

  DEVICE void to_shared(u32 address) const {
#pragma unroll
    for (int i = 0; i < ROW_TILES * K_STEPS; ++i) {
      const auto& words = at[i % ROW_TILES][i / ROW_TILES];
      store_shared(chunk_address(address, i), Vector<u32, 4>{{words[0], words[1], words[2], words[3]}});
    }
  }
  static DEVICE OperandA from_shared(u32 address) {
    OperandA operand;
#pragma unroll
    for (int i = 0; i < ROW_TILES * K_STEPS; ++i) {
      const auto words = load_shared<Vector<u32, 4>>(chunk_address(address, i));
#pragma unroll
      for (int j = 0; j < 4; ++j) operand.at[i % ROW_TILES][i / ROW_TILES][j] = words.at[j];
    }
    return operand;
  }

  // Writes the operand into a padded tile, with its first element at `row` and `column`.
  template <int TILE_ROWS, int WIDTH>
  DEVICE void store(Tile<TILE_ROWS, WIDTH> tile, int row, int column) const {
    const u32 own = tile.at(row + lane_row(), column / CHUNK_ELEMENTS) + lane_column() * sizeof(Element);
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; ++r) {
#pragma unroll
      for (int step = 0; step < K_STEPS; ++step) {
        const u32 to = tile.moved(own, 8 * r, 2 * step), left = at[r / 2][step][r % 2];
        const u32 right = at[r / 2][step][2 + r % 2];
        if constexpr (IS_FLOAT32) {
          store_shared(to, Vector<u32, 2>{{left, right}});
        } else {
          store_shared(to, left);
          store_shared(to + CHUNK_BYTES, right);
        }
      }
    }
  }

  // Returns an element; r and c are numbered as in an `Accumulator`.
  DEVICE float operator()(int r, int c) const {
    constexpr int PER_WORD = 4 / sizeof(Element);
    const int word = c / PER_WORD;
    return element_of(&at[r / 2][word / 2][word % 2 * 2 + r % 2], c % PER_WORD);
  }

 private:
  static DEVICE u32 chunk_address(u32 address, int i) {
    return address + lane_index() * CHUNK_BYTES + 32 * i * CHUNK_BYTES;
  }
};

// Adds one k-step of A B to the 16 x 8 matrix at `c`.
DEVICE void mma_step(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (!IS_FLOAT32) {
    mma_m16n8k16<Element>(c, a, b0, b1);
  } else if constexpr (IS_TF32) {
    mma_m16n8k8_tf32(c, a, b0, b1);
  } else {
    // 3xTF32: each float is split into a TF32 high part and a low part. The product of two low parts is below float32's
    // precision, so three MMAs suffice. Rounding by hand takes fewer instructions than round_tf32. It can lose a NaN,
    // but the low part keeps that.
    const auto high = [](u32 x) { return (x + 0x1000) & ~0x1fffu; };
    const auto low = [&](u32 x) { return bits_of(float_of(x) - float_of(high(x))); };
    const u32 a_high[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
    const u32 a_low[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
    // The tensor cores truncate their sums, so a long sum would drift towards zero if they accumulated it.
    float sum[4] = {};
    mma_m16n8k8_tf32(sum, a_low, high(b0), high(b1));
    mma_m16n8k8_tf32(sum, a_high, low(b0), low(b1));
    mma_m16n8k8_tf32(sum, a_high, high(b0), high(b1));
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += sum[i];
  }
}

// Computes c += A B^T, where A is the ROWS rows of `a` from `first_row` on.
template <int ROWS, int A_ROWS, int B_ROWS, int WIDTH, bool SWIZZLED>
DEVICE void mma_transposed(Accumulator<ROWS, B_ROWS>& c, Tile<A_ROWS, WIDTH, SWIZZLED> a, int first_row,
                           Tile<B_ROWS, WIDTH, SWIZZLED> b) {
  constexpr int ROW_TILES = ROWS / 16, CHUNKS = Tile<B_ROWS, WIDTH>::CHUNKS;
  // If this loop is fully unrolled, the three MMAs of true float32 compile slowly and spill.
  [[maybe_unused]] constexpr int UNROLLED = TRUE_FLOAT32 ? 2 : CHUNKS / 2;
  const u32 lane = lane_index();
  const u32 a_lane = a.at(first_row + lane % 16, lane / 16), b_lane = b.at(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll UNROLLED
  for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
    u32 left[ROW_TILES][4];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) load_matrices(left[m], a.moved(a_lane, 16 * m, chunk));
#pragma unroll
    for (int row = 0; row < B_ROWS; row += 16) {
      u32 right[4];
      load_matrices(right, b.moved(b_lane, row, chunk));
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        mma_step(&c.at[m][row / 2], left[m], right[0], right[1]);
        mma_step(&c.at[m][row / 2 + 4], left[m], right[2], right[3]);
      }
    }
  }
}

// Returns the address at which this lane starts to read a B operand that begins at an even `chunk` of the tile.
template <typename TileType>
DEVICE u32 operand_b_lane(TileType b, int chunk = 0) {
  const u32 lane = lane_index();
  return IS_FLOAT32 ? b.at(lane_column(), chunk + lane / 16) + lane_row() % 4 * 4 : b.at(lane % 16, chunk + lane / 16);
}

// Multiplies k-step `step` of `a` by an MMA_K x MMA_K square of B, and adds the result to `c` from `column` on. The
// square lies `rows` and `chunks` away from `b_lane`.
template <typename TileType, int ROWS, int COLUMNS, int DEPTH>
DEVICE void mma_square(Accumulator<ROWS, COLUMNS>& c, int column, const OperandA<ROWS, DEPTH>& a, int step, u32 b_lane,
                       int rows, int chunks) {
  u32 right[4];
  if constexpr (IS_FLOAT32) {  // ldmatrix cannot transpose 32-bit elements.
#pragma unroll
    for (int i = 0; i < 2; ++i) right[i] = load_shared<u32>(TileType::moved(b_lane, rows + i, chunks));
  } else {
    load_matrices_transposed(right, TileType::moved(b_lane, rows, chunks));
  }
#pragma unroll
  for (int m = 0; m < ROWS / 16; ++m) {
#pragma unroll
    for (int i = 0; i < MMA_K / 8; ++i)
      mma_step(&c.at[m][column / 2 + 4 * i], a.at[m][step], right[2 * i], right[2 * i + 1]);
  }
}

// Computes c += A B.
template <int ROWS, int COLUMNS, int B_ROWS, int WIDTH, bool SWIZZLED>
DEVICE void mma(Accumulator<ROWS, COLUMNS>& c, const OperandA<ROWS, B_ROWS>& a, Tile<B_ROWS, WIDTH, SWIZZLED> b) {
  static_assert(COLUMNS == Tile<B_ROWS, WIDTH>::COLUMNS, "the accumulator must be as wide as the zero-padded tile");
  const u32 b_lane = operand_b_lane(b);
#pragma unroll
  for (int row = 0; row < B_ROWS; row += MMA_K) {
#pragma unroll
    for (int column = 0; column < COLUMNS; column += MMA_K)
      mma_square<decltype(b)>(c, column, a, row / MMA_K, b_lane, row, column / CHUNK_ELEMENTS);
  }
}

// Computes c += A^T B, where A is the 16 columns of `a` from `first_column` on.
template <int COLUMNS, int DEPTH, int A_WIDTH, int B_WIDTH, bool SWIZZLED>
DEVICE void transposed_mma(Accumulator<16, COLUMNS>& c, Tile<DEPTH, A_WIDTH> a, int first_column,
                           Tile<DEPTH, B_WIDTH, SWIZZLED> b) {
  const u32 lane = lane_index(), chunk = first_column / CHUNK_ELEMENTS, b_lane = operand_b_lane(b);
  const u32 a_lane = IS_FLOAT32 ? operand_b_lane(a, chunk) : a.at(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2);
  [[maybe_unused]] constexpr int UNROLLED = TRUE_FLOAT32 ? 1 : DEPTH / MMA_K;
#pragma unroll UNROLLED
  for (int row = 0; row < DEPTH; row += MMA_K) {
    OperandA<16, MMA_K> left;
    u32(&words)[4] = left.at[0][0];
    if constexpr (IS_FLOAT32) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = load_shared<u32>(a.moved(a_lane, row + i / 2, i % 2 * 2));
    } else {
      load_matrices_transposed(words, a.moved(a_lane, row, 0));
    }
#pragma unroll
    for (int column = 0; column < COLUMNS; column += MMA_K)
      mma_square<decltype(b)>(c, column, left, 0, b_lane, row, column / CHUNK_ELEMENTS);
  }
}
