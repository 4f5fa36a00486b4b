// Chunks of 16 bytes, and their swizzled layout in shared memory.
#pragma once

#include "ptx/base.cuh"

using Chunk = Vector<u32, 4>;

// The layout of rows of CHUNKS chunks with no padding. It is swizzled so that a column of eight rows covers every bank.
// For rows of 4 and 8 chunks that is also the layout of TMA's 64-byte and 128-byte swizzles.
template <int CHUNKS>
struct Swizzled {
  static constexpr u32 PERIOD = CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : 2;

  // Maps a chunk to its position in the row. The mapping is its own inverse.
  static DEVICE u32 column(u32 row, u32 chunk) { return chunk ^ row * PERIOD / 8 % PERIOD; }
  static DEVICE u32 offset(u32 row, u32 chunk) { return 16 * (row * CHUNKS + column(row, chunk)); }
  // Moves a chunk's address `count` chunks along its row. `count` must have no bit in common with the chunk's index.
  static DEVICE u32 advanced(u32 address, u32 count) {
    return (address ^ count % PERIOD * 16) + count / PERIOD * PERIOD * 16;
  }
};
