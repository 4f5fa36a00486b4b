// A warp's 16 rows of a tile, read into registers. They have the layout of wgmma's A operand, which is also that of a
// rounded accumulator.
#pragma once

#include "arch/sm90/mma.cuh"
#include "ptx/sm80.cuh"

template <int WIDTH>
struct RegisterOperand {
  static constexpr int STEPS = ceil_div(WIDTH, 16);

  u32 words[4 * STEPS];

  // `first_row` must be a multiple of 8.
  template <int ROWS>
  DEVICE void load(Tile<ROWS, WIDTH> tile, int first_row = 0) {
    const int lane = lane_index();
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
      const u32 panel = tile.address + k / 4 * ROWS * ROW_BYTES + first_row * ROW_BYTES;
      load_matrices(reinterpret_cast<u32(&)[4]>(words[4 * k]), panel + swizzled(lane % 16, k % 4 * 2 + lane / 16));
    }
  }
};
