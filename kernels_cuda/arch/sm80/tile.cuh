// Matrices in global memory, and tiles of them in shared memory.
//
// Constants: Element, THREADS, and TRUE_FLOAT32 (products of floats keep all their bits, instead of TF32's).
#pragma once

#include "common/math.cuh"
#include "constants.cuh"
#include "ptx/sm80.cuh"

constexpr bool IS_FLOAT32 = is_same<Element, float>;
constexpr bool IS_TF32 = IS_FLOAT32 && !TRUE_FLOAT32;

// The unit of cp.async and of ldmatrix. Rows in global memory start and end at multiples of it.
constexpr int CHUNK_BYTES = 16;
constexpr int CHUNK_ELEMENTS = CHUNK_BYTES / sizeof(Element);

// The i-th of the elements that `words` hold.
DEVICE float element_of(const u32* words, int i) {
  if constexpr (IS_FLOAT32) {
    return float_of(words[i]);
  } else {
    return unpack<Element>(words[i / 2], i % 2);
  }
}

// Returns `x`, provided that `step` is not negative. `opaque` does not deceive ptxas, but this does: what derives from
// the result is worked out in each step and takes no registers between steps.
DEVICE u32 in_step(u32 x, int step) { return x + (u32(opaque(step)) >> 31); }

// Rows of WIDTH elements in global memory.
template <typename T, int WIDTH>
struct Rows {
  T* first;
  i64 stride;
  int count;

  DEVICE T* row(int index) const { return first + index * stride; }
  DEVICE Rows from(int index) const { return {row(index), stride, count - index}; }
  DEVICE Rows up_to(int end) const { return {first, stride, end}; }
};

// One head of an array [batch, length, heads, WIDTH].
template <int WIDTH, typename T>
DEVICE Rows<T, WIDTH> head_rows(T* array, int batch, int length, int head, int heads) {
  return {array + (i64(batch) * length * heads + head) * WIDTH, i64(heads) * WIDTH, length};
}

// In a copy, eight lanes share a row, which makes a cache line, and all threads of the block make a pass over rows.
constexpr int LANES_PER_ROW = 8;
constexpr int ROWS_PER_PASS = THREADS / LANES_PER_ROW;
DEVICE int own_row() { return floor_div(thread_index(), LANES_PER_ROW); }
DEVICE int own_chunk() { return u32(thread_index()) % LANES_PER_ROW; }

// A thread's place in rows that the block copies, one tile after another.
template <int WIDTH>
struct Reader {
  const Element* next;
  i64 stride;

  DEVICE Reader(Rows<const Element, WIDTH> rows)
      : next(rows.row(own_row()) + own_chunk() * CHUNK_ELEMENTS), stride(rows.stride) {}

  DEVICE const Element* place() const { return next; }
  DEVICE void skip(int rows) { next = opaque(next + rows * stride); }
};

// ROWS x WIDTH elements in shared memory. A row is filled with zeros up to an even number of chunks, since a product
// sums over two at a time.
//
// ldmatrix wants a chunk of eight consecutive rows in eight different banks. So either an unused chunk follows each
// row, or the tile is SWIZZLED: it starts at a multiple of 128 bytes, and chunk c of row r lies at c ^ (r % 8).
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
  // Goes a constant distance from an address that `at` gave, which the compiler does in far fewer registers than it
  // needs for `at` of the sums. Neither sum may carry within its lowest three bits.
  static DEVICE u32 moved(u32 from, int rows, int chunks) {
    if constexpr (!SWIZZLED) return from + (rows * ROW_BYTES + chunks * CHUNK_BYTES);
    return (from ^ (chunks ^ rows) % 8 * CHUNK_BYTES) + (rows * ROW_BYTES + chunks / 8 * 8 * CHUNK_BYTES);
  }
  DEVICE u32 end() const { return address + BYTES; }
  // The same tile, for a loop that has no registers for its swizzled addresses. Short rows spill less without this.
  DEVICE Tile during(int step) const { return {SWIZZLED && CHUNKS > 8 ? in_step(address, step) : address}; }

  // All threads of the block start to copy the next ROWS of `source`. If only `rows` are left, zeros follow.
  template <template <int> typename AnyReader>
  DEVICE void load_next(AnyReader<WIDTH>& source, int rows) const {
    const int own_rows = rows - own_row();
    const u32 to = opaque(at(own_row(), own_chunk()));
#pragma unroll
    for (int row = 0; row < ROWS; row += ROWS_PER_PASS) {
      for_own_chunks(row, [&](int chunk) {
        const bool in_row = COLUMNS == WIDTH || own_chunk() < WIDTH / CHUNK_ELEMENTS - chunk;
        copy_async<CHUNK_BYTES>(moved(to, row, chunk), source.place() + chunk * CHUNK_ELEMENTS,
                                in_row && row < own_rows);
      });
      source.skip(min(ROWS_PER_PASS, ROWS - row));
    }
  }
  DEVICE void load(Rows<const Element, WIDTH> source) const {
    Reader<WIDTH> reader(source);
    load_next(reader, source.count);
  }

  // Every thread calls this between its wait for a load and the barrier. The tensor cores would truncate floats to
  // TF32, which biases every product; rounding here does it once for all warps.
  DEVICE void finish_load() const {
    if constexpr (IS_TF32) {
      // A load cannot pass a store to shared memory, so a few passes' loads come first.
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
            const auto& [a, b, c, d] = x[pass][chunk / LANES_PER_ROW].at;
            store_shared(moved(own, row, chunk),
                         Vector<u32, 4>{{round_tf32(a), round_tf32(b), round_tf32(c), round_tf32(d)}});
          });
        }
      }
    }
  }

 private:
  // Visits the chunks that this thread copies in the pass that starts at `row`, by their distance from its first.
  template <typename Fn>
  static DEVICE void for_own_chunks(int row, Fn fn) {
    if (row >= ROWS || (row + ROWS_PER_PASS > ROWS && own_row() >= ROWS - row)) return;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += LANES_PER_ROW) {
      if (chunk + LANES_PER_ROW <= CHUNKS || own_chunk() < CHUNKS - chunk) fn(chunk);
    }
  }
};

// The layout that `load` fills fastest. Copies whose cache lines straddle 128 bytes of shared memory cost the flash
// kernels 3 to 8% (H100, width 128), but only rows of whole lines can avoid that.
template <int ROWS, int WIDTH>
using LoadedTile = Tile<ROWS, WIDTH, WIDTH * sizeof(Element) % 128 == 0>;

// Waits for every copy that the block has started, which are those into `tiles`. It is a barrier too.
template <typename... Tiles>
DEVICE void await_tiles(Tiles... tiles) {
  commit_copies();
  wait_copies<0>();
  (tiles.finish_load(), ...);
  sync_named(1, THREADS);  // Unlike sync_block, it allows warps to come from different branches.
}
