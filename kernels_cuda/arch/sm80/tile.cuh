// Matrices in global memory, tiles of them in shared memory, and the cp.async copies from one to the other.
//
// Constants: Element, THREADS, TRUE_FLOAT32 (float32 MMAs keep float32's precision instead of TF32's).
#pragma once

#include "common/math.cuh"
#include "constants.cuh"
#include "ptx/sm80.cuh"

constexpr bool IS_FLOAT32 = is_same<Element, float>;
constexpr bool IS_TF32 = IS_FLOAT32 && !TRUE_FLOAT32;

// A chunk is the unit of cp.async and of ldmatrix. Rows in global memory start and end on chunk boundaries.
constexpr int CHUNK_BYTES = 16;
constexpr int CHUNK_ELEMENTS = CHUNK_BYTES / sizeof(Element);

// Returns the i-th Element packed in `words`, as a float.
DEVICE float element_of(const u32* words, int i) {
  if constexpr (IS_FLOAT32) {
    return float_of(words[i]);
  } else {
    return unpack<Element>(words[i / 2], i % 2);
  }
}

DEVICE Vector<u32, 4> rounded_to_tf32(const Vector<float, 4>& x) {
  return {{round_tf32(x.at[0]), round_tf32(x.at[1]), round_tf32(x.at[2]), round_tf32(x.at[3])}};
}

// Returns `x`, provided that the loop counter `step` is not negative. Whatever derives from the result is recomputed in
// each step, so it takes no registers between steps. `opaque` alone does not stop ptxas from hoisting it.
DEVICE u32 no_hoist(u32 x, int step) { return x + (u32(opaque(step)) >> 31); }

// A view of `count` rows of WIDTH elements in global memory, `stride` elements apart.
template <typename T, int WIDTH>
struct Rows {
  T* first;
  i64 stride;
  int count;

  DEVICE T* row(int index) const { return first + index * stride; }
  DEVICE Rows from(int index) const { return {row(index), stride, count - index}; }
  DEVICE Rows up_to(int end) const { return {first, stride, end}; }
};

// Returns the matrix array[outer, :, inner, :] of an array [any, count, inner_size, WIDTH].
template <int WIDTH, typename T>
DEVICE Rows<T, WIDTH> interleaved_rows(T* array, int outer, int count, int inner, int inner_size) {
  return {array + (i64(outer) * count * inner_size + inner) * WIDTH, i64(inner_size) * WIDTH, count};
}

// In a copy, eight lanes share a row and so read one cache line. In one pass the CTA's threads cover ROWS_PER_PASS
// rows.
constexpr int LANES_PER_ROW = 8;
constexpr int ROWS_PER_PASS = THREADS / LANES_PER_ROW;
DEVICE int own_row() { return floor_div(thread_index(), LANES_PER_ROW); }
DEVICE int own_chunk() { return u32(thread_index()) % LANES_PER_ROW; }

// A thread's read position in rows that the CTA copies one tile after another.
template <int WIDTH>
struct Reader {
  const Element* next;
  i64 stride;

  DEVICE Reader(Rows<const Element, WIDTH> rows)
      : next(rows.row(own_row()) + own_chunk() * CHUNK_ELEMENTS), stride(rows.stride) {}

  DEVICE const Element* pointer() const { return next; }
  DEVICE void skip(int rows) { next = opaque(next + rows * stride); }
};

// A tile of ROWS x WIDTH elements in shared memory. Each row is padded with zeros to an even number of chunks, because
// an MMA sums over two chunks at a time.
//
// ldmatrix avoids bank conflicts only if the same chunk of eight consecutive rows lies in different banks. So either an
// unused chunk follows each row, or the tile is SWIZZLED: it starts at a multiple of 128 bytes, and chunk c of row r
// lies at c ^ (r % 8).
template <int ROWS, int WIDTH, bool SWIZZLED = false>
struct Tile {
  static_assert(ROWS % 16 == 0 && WIDTH % CHUNK_ELEMENTS == 0, "a tile is made of 16 rows and whole chunks at a time");
  static constexpr int COLUMNS = round_up(WIDTH, 2 * CHUNK_ELEMENTS);
  static constexpr int CHUNKS = COLUMNS / CHUNK_ELEMENTS;
  static constexpr int ROW_BYTES = (SWIZZLED ? CHUNKS : CHUNKS + 1) * CHUNK_BYTES;
  static constexpr int BYTES = ROWS * ROW_BYTES;

  u32 address;

  DEVICE u32 at(int row, int chunk) const {
    return address + row * ROW_BYTES + (SWIZZLED ? chunk ^ (row & 7) : chunk) * CHUNK_BYTES;
  }
  // Moves an address from `at` by a constant number of rows and chunks. This takes far fewer registers than calling
  // `at` with the summed coordinates. Neither sum may carry within its lowest three bits.
  static DEVICE u32 moved(u32 from, int rows, int chunks) {
    if constexpr (!SWIZZLED) return from + (rows * ROW_BYTES + chunks * CHUNK_BYTES);
    return (from ^ (chunks ^ rows) % 8 * CHUNK_BYTES) + (rows * ROW_BYTES + chunks / 8 * 8 * CHUNK_BYTES);
  }
  DEVICE u32 end() const { return address + BYTES; }
  // Returns the same tile, but keeps the compiler from hoisting its swizzled addresses out of a loop that has no
  // registers for them. Tiles with short rows spill less if they are hoisted, so those are left alone.
  DEVICE Tile unhoisted(int step) const { return {SWIZZLED && CHUNKS > 8 ? no_hoist(address, step) : address}; }

  // Starts to copy the next ROWS rows of `source`; every thread of the CTA must call it. `rows` is how many the source
  // has left, and the rest of the tile is filled with zeros.
  template <template <int> typename AnyReader>
  DEVICE void load_next(AnyReader<WIDTH>& source, int rows) const {
    const int own_rows = rows - own_row();
    const u32 to = opaque(at(own_row(), own_chunk()));
#pragma unroll
    for (int row = 0; row < ROWS; row += ROWS_PER_PASS) {
      for_own_chunks(row, [&](int chunk) {
        const bool in_row = COLUMNS == WIDTH || own_chunk() < WIDTH / CHUNK_ELEMENTS - chunk;
        copy_async<CHUNK_BYTES>(moved(to, row, chunk), source.pointer() + chunk * CHUNK_ELEMENTS,
                                in_row && row < own_rows);
      });
      source.skip(min(ROWS_PER_PASS, ROWS - row));
    }
  }
  DEVICE void load(Rows<const Element, WIDTH> source) const {
    Reader<WIDTH> reader(source);
    load_next(reader, source.count);
  }

  // Rounds a loaded tile to TF32; every thread calls it between its wait for the load and the barrier. The tensor cores
  // would truncate instead, which biases every product, and rounding here does it once for all warps.
  DEVICE void finish_load() const {
    if constexpr (IS_TF32) {
      // A load cannot be moved ahead of a store to shared memory, so the loads of several passes are issued first.
      constexpr int PER_PASS = ceil_div(CHUNKS, LANES_PER_ROW), PASSES = ceil_div(4, PER_PASS);
      const u32 own = at(own_row(), own_chunk());
#pragma unroll
      for (int first = 0; first < ROWS; first += PASSES * ROWS_PER_PASS) {
        Vector<float, 4> x[PASSES][PER_PASS];
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          const int row = first + pass * ROWS_PER_PASS;
          for_own_chunks(row, [&](int chunk) {
            x[pass][chunk / LANES_PER_ROW] = load_shared<Vector<float, 4>>(moved(own, row, chunk));
          });
        }
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          const int row = first + pass * ROWS_PER_PASS;
          for_own_chunks(row, [&](int chunk) {
            store_shared(moved(own, row, chunk), rounded_to_tf32(x[pass][chunk / LANES_PER_ROW]));
          });
        }
      }
    }
  }

 private:
  // Calls fn(chunk) for each chunk that this thread copies in the pass that starts at `row`. The argument is relative
  // to own_chunk().
  template <typename Fn>
  static DEVICE void for_own_chunks(int row, Fn fn) {
    if (row >= ROWS || (row + ROWS_PER_PASS > ROWS && own_row() >= ROWS - row)) return;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += LANES_PER_ROW) {
      if (chunk + LANES_PER_ROW <= CHUNKS || own_chunk() < CHUNKS - chunk) fn(chunk);
    }
  }
};

// The tile layout that `load` fills fastest. Copies whose cache lines straddle a 128-byte boundary of shared memory
// slow a kernel by 3 to 8% (H100, rows of 128 elements). Swizzling avoids that, but only for rows of whole lines.
template <int ROWS, int WIDTH>
using LoadedTile = Tile<ROWS, WIDTH, WIDTH * sizeof(Element) % 128 == 0>;

// Waits for every copy that the CTA has started, and is a barrier. `tiles` must list the tiles that they fill.
template <typename... Tiles>
DEVICE void await_tiles(Tiles... tiles) {
  commit_copies();
  wait_copies<0>();
  (tiles.finish_load(), ...);
  sync_named(1, THREADS);  // Unlike sync_block, it allows warps to come from different branches.
}
