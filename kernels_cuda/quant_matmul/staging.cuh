// A stage of shared memory, which holds a run of RUN steps: of the block's rows of the matrix, and of x.
//
// Constants: those of format.cuh; TERMS, MAX_ROWS, STRIPS, RUN, PRODUCERS.
#pragma once

#include "common/math.cuh"
#include "quant_matmul/format.cuh"

using Chunk = Vector<u32, 4>;

constexpr int X_STEP_BYTES = STEP * sizeof(Operand);

// Rows of CHUNKS chunks, with no gaps. They are swizzled so that a column of eight rows meets every bank.
template <int CHUNKS>
struct Swizzled {
  static constexpr u32 PERIOD = CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : 2;

  // Its own inverse.
  static DEVICE u32 column(u32 row, u32 chunk) { return chunk ^ row * PERIOD / 8 % PERIOD; }
  static DEVICE u32 offset(u32 row, u32 chunk) { return 16 * (row * CHUNKS + column(row, chunk)); }
  // Moves the address of a chunk along its row. The count has no bit in common with the chunk's number.
  static DEVICE u32 advanced(u32 address, u32 count) {
    return (address ^ count % PERIOD * 16) + count / PERIOD * PERIOD * 16;
  }
};

// Rows in global memory.
struct Rows {
  const Chunk* first;
  int count;
  u32 chunks;  // In each.
};

// One step of 16 rows of the matrix.
struct Strip {
  Quants quants;
  Header headers[2];  // Of rows g and g + 8.
};

// Each strip has its rows' quants and then the chunks in which their headers lie. After the strips come x's steps, each
// with MAX_ROWS rows for each term. Past a row's end x and the headers are zeros, and the quants are anything.
class Stage {
  static constexpr int QUANT_CHUNKS = RUN * 2 * QUANT_BITS, RUN_HEADER_BYTES = RUN * HEADER_BYTES;
  static constexpr int MAX_HEADER_SKEW = RUN_HEADER_BYTES % 8 ? 12 : RUN_HEADER_BYTES % 16;
  static constexpr int HEADER_CHUNKS = ceil_div(MAX_HEADER_SKEW + RUN_HEADER_BYTES, 16);
  static constexpr int HEADER_PITCH = 16 * (HEADER_CHUNKS | 1);  // So that eight rows start in different banks.
  static constexpr int QUANT_BYTES = 16 * 16 * QUANT_CHUNKS, STRIP_BYTES = QUANT_BYTES + 16 * HEADER_PITCH;
  static constexpr int X_BYTES = TERMS * MAX_ROWS * X_STEP_BYTES;
  using Layout = Swizzled<QUANT_CHUNKS>;

  u32 address_, run_;

 public:
  static constexpr int SHARES = PRODUCERS ? PRODUCERS : 1;  // Each copy is made in so many shares, one to a warp.
  static constexpr int BYTES = STRIPS * STRIP_BYTES + RUN * X_BYTES;

  DEVICE Stage(u32 address, u32 run) : address_(address), run_(run) {}

  // A row's headers start after `quant_chunks`.
  DEVICE void copy_weights(const Rows& matrix, u32 quant_chunks, int share) const {
    const u32 lane = lane_index(), quants = run_ * QUANT_CHUNKS, headers = quant_chunks + run_ * RUN_HEADER_BYTES / 16;
#pragma unroll 1
    for (int strip = share; strip < STRIPS; strip += SHARES) {
      const Chunk* rows = matrix.first + 16 * strip * matrix.chunks;
      const Chunk *first_quants = opaque(rows + quants), *first_headers = opaque(rows + headers);
      const int chunks_left = opaque((matrix.count - 16 * strip) * int(matrix.chunks));
      const u32 to = address_ + strip * STRIP_BYTES;
#pragma unroll
      for (int i = 0; i < QUANT_CHUNKS / 2; ++i) {
        const u32 place = 32 * i + lane, row = place / QUANT_CHUNKS;
        const u32 offset = opaque(row * matrix.chunks + Layout::column(row, place % QUANT_CHUNKS));
        copy_async<16>(to + 16 * lane + 512 * i, first_quants + offset, int(offset) < chunks_left - int(quants));
      }
#pragma unroll
      for (int i = 0; i < ceil_div(HEADER_CHUNKS, 2); ++i) {
        const u32 place = 32 * i + lane, row = place / HEADER_CHUNKS, chunk = place % HEADER_CHUNKS;
        if (row >= 16) continue;
        const u32 offset = row * matrix.chunks + chunk;
        copy_async<16>(to + QUANT_BYTES + row * HEADER_PITCH + 16 * chunk, first_headers + offset,
                       int(offset) < chunks_left && headers + chunk < matrix.chunks);
      }
    }
  }

  // `x` has the rows of its first term, and the other terms follow them.
  template <typename Product>
  DEVICE void copy_x(const Rows& x, int share) const {
#pragma unroll 1
    for (int row = share; row < x.count; row += SHARES) {
      const u32 chunk = run_ * RUN * X_STEP_BYTES / 16 + Product::x_chunk(row, lane_index());
#pragma unroll
      for (int term = 0; term < TERMS; ++term) {
        const Chunk* source = x.first + ((term * x.count + row) * x.chunks + chunk);
#pragma unroll
        for (int step = 0; step < RUN; ++step) {
          copy_async<16>(x_buffer(step) + (term * MAX_ROWS + row) * X_STEP_BYTES + 16 * lane_index(),
                         source + 32 * step, int(chunk) < int(x.chunks) - 32 * step);
        }
      }
    }
  }

  // Steps are counted within the run.
  DEVICE u32 x_buffer(int step) const { return address_ + STRIPS * STRIP_BYTES + step * X_BYTES; }

  DEVICE Strip load(int index, u32 step) const {
    const u32 lane = lane_index(), start = address_ + index * STRIP_BYTES;
    Strip strip;
#pragma unroll
    for (int i = 0; i < QUANT_BITS; ++i) {
      const u32 within_period = Layout::offset(lane % 16, step * 2 * QUANT_BITS + 2 * i % Layout::PERIOD + lane / 16);
      load_matrices(strip.quants.words[i], start + within_period + 2 * i / Layout::PERIOD * Layout::PERIOD * 16);
    }
    const u32 header =
        start + QUANT_BYTES + lane / 4 * HEADER_PITCH + run_ * RUN_HEADER_BYTES % 16 + step * HEADER_BYTES;
    strip.headers[0] = {header};
    strip.headers[1] = {header + 8 * HEADER_PITCH};
    return strip;
  }
};
