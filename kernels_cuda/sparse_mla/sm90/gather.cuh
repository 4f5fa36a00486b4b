// Two warpgroups gather 64 rows into a tile of panels by cp.async. Eight threads share a row, and each copies two rows.
#pragma once

#include "arch/sm90/mma.cuh"
#include "ptx/sm80.cuh"
#include "sparse_mla/lists.cuh"

static_assert(BLOCK_HEADS == WARPGROUP_ROWS);

// The rows of an array that a thread copies. A negative one gives zeros.
struct OwnRows {
  Vector<int, 2> rows;

  static DEVICE int first() { return u32(thread_index()) % 256 / 8 * 2; }

  static DEVICE OwnRows listed(const int* block) {
    return {load_constant(reinterpret_cast<const Vector<int, 2>*>(block + first()))};
  }
  static DEVICE OwnRows heads_of(const HeadTile& tile) {
    const int row = tile.first_head + first();
    return {{{first() < tile.heads ? row : -1, first() + 1 < tile.heads ? row + 1 : -1}}};
  }

  // Starts to copy panels BEGIN to END - 1 of an array's rows into those of the tile.
  template <int WIDTH, int BEGIN = 0, int END = panels_of(WIDTH)>
  DEVICE void copy(u32 tile, const Element* array) const {
    const int chunk = u32(thread_index()) % 8;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 to = opaque(tile + swizzled(first() + r, chunk));
      const Element* from = opaque(array + 8 * chunk + i64(rows.at[r]) * WIDTH);
#pragma unroll
      for (int i = BEGIN; i < END; ++i) {
        copy_async<16>(to + i * WARPGROUP_ROWS * ROW_BYTES, from + i * PANEL_COLUMNS, rows.at[r] >= 0);
      }
    }
  }
};
