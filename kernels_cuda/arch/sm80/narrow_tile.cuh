// A tile for short rows, and for CTAs of any number of warps.
#pragma once

#include "arch/sm80/tile.cuh"

// It lies in shared memory as a LoadedTile does, but is copied by one thread for each chunk of a row, where a Tile
// always takes eight.
template <int ROWS, int WIDTH>
struct NarrowTile : LoadedTile<ROWS, WIDTH> {
  using Base = LoadedTile<ROWS, WIDTH>;

  DEVICE explicit NarrowTile(u32 address) : Base{address} {}

  // Starts to copy WIDTH columns of `source`, from `first_column` on; every thread of the CTA must call it. Rows and
  // columns that the source lacks are filled with zeros.
  template <int SOURCE_WIDTH>
  DEVICE void load(Rows<const Element, SOURCE_WIDTH> source, int first_column = 0) const {
    const int column = first_column + chunk() * CHUNK_ELEMENTS;
    const int rows = column < SOURCE_WIDTH ? source.count - first_row() : 0;
    const Element* const from = source.row(first_row()) + column;
    for_own_chunks([&](int row, u32 to) { copy_async<CHUNK_BYTES>(to, from + row * source.stride, row < rows); });
  }

  // As Tile::finish_load.
  DEVICE void finish_load() const {
    if constexpr (IS_TF32) {
      Vector<float, 4> x[ceil_div(ROWS, PASS_ROWS)];
      for_own_chunks([&](int row, u32 own) { x[row / PASS_ROWS] = load_shared<Vector<float, 4>>(own); });
      for_own_chunks([&](int row, u32 own) { store_shared(own, rounded_to_tf32(x[row / PASS_ROWS])); });
    }
  }

  // Returns a view of COUNT rows, from a multiple of 8 on.
  template <int COUNT>
  DEVICE LoadedTile<COUNT, WIDTH> rows(int first) const {
    return {this->address + first * Base::ROW_BYTES};
  }

 private:
  static constexpr int PASS_ROWS = THREADS / Base::CHUNKS;
  static DEVICE int first_row() { return floor_div(thread_index(), Base::CHUNKS); }
  static DEVICE int chunk() { return u32(thread_index()) % Base::CHUNKS; }

  // Calls fn(row, address) for each chunk that this thread copies. The row is relative to first_row().
  template <typename Fn>
  DEVICE void for_own_chunks(Fn fn) const {
    if (THREADS % Base::CHUNKS != 0 && first_row() >= PASS_ROWS) return;
    const u32 first = this->at(first_row(), chunk());
#pragma unroll
    for (int row = 0; row < ROWS; row += PASS_ROWS) {
      if (row + PASS_ROWS > ROWS && first_row() >= ROWS - row) break;
      fn(row, row % 8 == 0 ? Base::moved(first, row, 0) : this->at(first_row() + row, chunk()));
    }
  }
};
