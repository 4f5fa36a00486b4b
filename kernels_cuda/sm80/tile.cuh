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

// Rows of WIDTH elements in global memory.
template <typename T, int WIDTH>
struct Rows {
  T* first;
  i64 stride;
  int count;

  DEVICE T* row(int index) const { return first + index * stride; }
  DEVICE Rows from(int index) const { return {row(index), stride, count - index}; }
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
  int rows_left;

  DEVICE Reader(Rows<const Element, WIDTH> rows)
      : next(rows.row(own_row()) + own_chunk() * CHUNK_ELEMENTS),
        stride(rows.stride),
        rows_left(rows.count - own_row()) {}
};

// ROWS x WIDTH elements in shared memory.
//
// A row is filled with zeros up to an even number of chunks, since a product sums over two at a time. One unused chunk
// follows, which puts any eight consecutive rows in different banks. Unlike a swizzle, that suits every width and
// leaves each address a constant away from one register.
template <int ROWS, int WIDTH>
struct Tile {
  static_assert(ROWS % 16 == 0 && WIDTH % CHUNK_ELEMENTS == 0, "a tile is made of 16 rows and whole chunks at a time");
  static constexpr int COLUMNS = round_up(WIDTH, 2 * CHUNK_ELEMENTS);
  static constexpr int CHUNKS = COLUMNS / CHUNK_ELEMENTS;
  static constexpr int ROW_BYTES = (CHUNKS + 1) * CHUNK_BYTES;
  static constexpr int BYTES = ROWS * ROW_BYTES;

  u32 address;

  // Callers add a constant `offset` to the `at` of their lane. Given the sums of rows and of chunks instead, the
  // compiler keeps each address in a register of its own.
  static constexpr u32 offset(int row, int chunk) { return row * ROW_BYTES + chunk * CHUNK_BYTES; }
  DEVICE u32 at(int row, int chunk) const { return address + offset(row, chunk); }
  DEVICE u32 end() const { return address + BYTES; }

  // All threads of the block start to copy the next ROWS of `source`. Rows that it lacks become zeros.
  DEVICE void load_next(Reader<WIDTH>& source) const {
    const u32 to = opaque(at(own_row(), own_chunk()));
#pragma unroll
    for (int row = 0; row < ROWS; row += ROWS_PER_PASS) {
      for_own_chunks(row, [&](int chunk) {
        const bool in_row = COLUMNS == WIDTH || own_chunk() < WIDTH / CHUNK_ELEMENTS - chunk;
        copy_async<CHUNK_BYTES>(to + offset(row, chunk), source.next + chunk * CHUNK_ELEMENTS,
                                in_row && row < source.rows_left);
      });
      source.next = opaque(source.next + min(ROWS_PER_PASS, ROWS - row) * source.stride);
    }
    source.rows_left -= ROWS;
  }
  DEVICE void load(Reader<WIDTH> source) const { load_next(source); }

  // Every thread calls this between its wait for a load and the barrier. The tensor cores would truncate floats to
  // TF32, which biases every product; rounding here does it once for all warps.
  DEVICE void finish_load() const {
    if constexpr (IS_TF32) {
#pragma unroll
      for (int row = 0; row < ROWS; row += ROWS_PER_PASS) {
        for_own_chunks(row, [&](int chunk) {
          const u32 own = at(own_row(), own_chunk()) + offset(row, chunk);
          auto x = load_shared<Vector<float, 4>>(own);
#pragma unroll
          for (int i = 0; i < 4; ++i) x.at[i] = float_of(round_tf32(x.at[i]));
          store_shared(own, x);
        });
      }
    }
  }

 private:
  // Visits the chunks that this thread copies in the pass that starts at `row`, by their distance from its first.
  template <typename Visit>
  static DEVICE void for_own_chunks(int row, Visit visit) {
    if (row + ROWS_PER_PASS > ROWS && own_row() >= ROWS - row) return;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += LANES_PER_ROW) {
      if (chunk + LANES_PER_ROW <= CHUNKS || own_chunk() < CHUNKS - chunk) visit(chunk);
    }
  }
};

// Waits for every copy that the block has started, which are those into `tiles`. It is a barrier too.
template <typename... Tiles>
DEVICE void await_tiles(Tiles... tiles) {
  commit_copies();
  wait_copies<0>();
  (tiles.finish_load(), ...);
  sync_named(1, THREADS);  // Unlike sync_block, it allows warps to come from different branches.
}
