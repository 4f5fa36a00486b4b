// Tiles of 16-bit values in shared memory: loading them, describing them to wgmma, and storing accumulators through
// them.
//
// A tile is a sequence of panels. A panel is [rows][64 columns], so 128 bytes a row; it starts at a multiple of 1024
// bytes and has its 16-byte chunks permuted as TMA's 128-byte swizzle does. TMA fills columns past an array's width
// with zeros on a load and drops them on a store, so a width need not be a multiple of 64.
//
// Arrays in global memory are [batch, rows, matrices, columns], and a tile is a run of rows of one matrix.
//
// Constants: Element.
#pragma once

#include "common/math.cuh"
#include "constants.cuh"
#include "ptx/sm90.cuh"
#include "ptx/wgmma.cuh"

constexpr int PANEL_COLUMNS = 64;
constexpr int ROW_BYTES = 128;
constexpr int WARP_ROWS = 16, WARPGROUP_ROWS = 64;  // The accumulator rows that a warp and a warpgroup own.

constexpr int panels_of(int width) { return ceil_div(width, PANEL_COLUMNS); }
// Returns the registers that each thread needs for a warpgroup's accumulator of so many columns.
constexpr int accumulators(int columns) { return round_up(columns, 16) / 2; }

// Returns the byte offset of a 16-byte chunk within a panel.
DEVICE u32 swizzled(int row, int chunk) { return row * ROW_BYTES + ((chunk ^ (row & 7)) << 4); }

// The axis of a tile that a GEMM contracts.
enum class Sum { OVER_COLUMNS, OVER_ROWS };

// A wgmma operand in panels of PANEL_ROWS rows, whose contracted axis is LENGTH rows or columns long.
template <int PANEL_ROWS, Sum SUM, int LENGTH>
struct Operand {
  static constexpr bool TRANSPOSED = SUM == Sum::OVER_ROWS;
  static constexpr int STEPS = ceil_div(LENGTH, 16);

  u32 low;  // The descriptor's low half: address / 16, and from bit 16 the leading offset / 16.

  DEVICE explicit Operand(u32 address)
      : low((address & 0x3ffff) >> 4 | (TRANSPOSED ? PANEL_ROWS * ROW_BYTES / 16 : 1) << 16) {}

  // Returns the descriptor of the step-th slice of 16 along the contracted axis.
  DEVICE u64 slice(int step) const {
    constexpr u32 EIGHT_ROWS_APART = 8 * ROW_BYTES / 16, SWIZZLE_128 = 1u << 30;
    const int bytes = TRANSPOSED ? step * 16 * ROW_BYTES : step / 4 * PANEL_ROWS * ROW_BYTES + step % 4 * 32;
    return wgmma_descriptor<EIGHT_ROWS_APART | SWIZZLE_128>(low + bytes / 16);
  }
};

template <int ROWS, int WIDTH>
struct Tile {
  static constexpr int PANELS = panels_of(WIDTH), PANEL_BYTES = ROWS * ROW_BYTES, BYTES = PANELS * PANEL_BYTES;

  u32 address;

  // Starts the TMA loads of the tile. The map's box must be one panel, and the barrier must expect BYTES.
  template <typename Map>
  DEVICE void load(const Map& map, int row, int matrix, int batch, Barrier full, int column = 0) const {
#pragma unroll
    for (int i = 0; i < PANELS; ++i)
      tma_load(address + i * PANEL_BYTES, map, {column + i * PANEL_COLUMNS, row, matrix, batch}, full);
  }
  template <typename Map>
  static DEVICE void prefetch(const Map& map, int row, int matrix, int batch) {
#pragma unroll
    for (int i = 0; i < PANELS; ++i) tma_prefetch_l2(map, {i * PANEL_COLUMNS, row, matrix, batch});
  }

  // These return the tile as a GEMM operand that is contracted over its columns or over its rows.
  DEVICE auto over_columns(int first_row = 0) const {
    return Operand<ROWS, Sum::OVER_COLUMNS, WIDTH>(address + first_row * ROW_BYTES);
  }
  DEVICE auto over_rows(int first_panel = 0) const {
    return Operand<ROWS, Sum::OVER_ROWS, ROWS>(address + first_panel * PANEL_BYTES);
  }
};

// Stores a warpgroup's rounded accumulator as one panel, with the accumulator's columns as the panel's rows.
template <int N>
DEVICE void store_transposed(u32 panel, const u32 (&packed)[N]) {
  const int lane = lane_index(), warp = u32(thread_index()) / 32 % 4;
  const u32 first = panel + swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
  for (int k = 0; k < N / 4; ++k) store_matrices<true>(first + k * 16 * ROW_BYTES, packed + 4 * k);
}

// The shared memory through which one warp stores its accumulator rows: 16 rows of each of PANELS panels.
template <int PANELS, int PANEL_STRIDE_BYTES = WARP_ROWS * ROW_BYTES>
struct Staging {
  u32 address;

  // Scales each of the thread's two rows, rounds them, and starts the TMA store. The map's box must be 16 rows of one
  // panel. The warp must call wait_stores_read before the memory is put to any other use.
  template <typename T = Element, typename Map, int R>
  DEVICE void store(const Map& map, int row, int matrix, int batch, const float (&x)[R], const float (&scale)[2],
                    int column = 0) const {
    constexpr int FRAGMENTS = R / 8;  // A fragment has 16 columns, so a panel has four.
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < FRAGMENTS; first += 4 * PANELS) {
      wait_stores_read();
      sync_warp();
#pragma unroll
      for (int k = 0; k < 4 * PANELS && first + k < FRAGMENTS; ++k) {
        const float* from = x + 8 * (first + k);
        u32 fragment[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) fragment[i] = pack<T>(from[2 * i] * scale[i % 2], from[2 * i + 1] * scale[i % 2]);
        store_matrices(address + k / 4 * PANEL_STRIDE_BYTES + swizzled(lane % 16, k % 4 * 2 + lane / 16), fragment);
      }
      fence_async_shared();
      sync_warp();
      if (elect_one()) {
#pragma unroll
        for (int i = 0; i < PANELS && first + 4 * i < FRAGMENTS; ++i) {
          tma_store(map, {column + 16 * first + i * PANEL_COLUMNS, row, matrix, batch},
                    address + i * PANEL_STRIDE_BYTES);
        }
        commit_stores();
      }
      sync_warp();  // Otherwise ptxas takes what follows for divergent and stops using uniform registers.
    }
  }
};
