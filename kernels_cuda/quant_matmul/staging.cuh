// A pipeline stage in shared memory. It holds STAGE_STEPS consecutive steps of the CTA's rows of the matrix, and of x.
//
// Constants: those of format.cuh; X_ADDENDS, MAX_ROWS, ROW_TILES, STAGE_STEPS, PRODUCERS.
#pragma once

#include "common/math.cuh"
#include "quant_matmul/format.cuh"
#include "quant_matmul/swizzled.cuh"

constexpr int X_STEP_BYTES = STEP * sizeof(MmaType);

// A view of rows in global memory.
struct Rows {
  const Chunk* first;
  int count;
  u32 chunks;  // The length of each row.
};

// One step of a row tile, which is 16 rows of the matrix.
struct RowTile {
  Quants quants;
  Header headers[2];  // The headers of rows g and g + 8.
};

// A stage stores each row tile's quants, followed by the chunks that contain its headers. The steps of x come after the
// row tiles, each with MAX_ROWS rows for each addend. Past the end of a row, x and the headers are zeros and the quants
// are arbitrary.
class Stage {
  static constexpr int QUANT_CHUNKS = STAGE_STEPS * 2 * QUANT_BITS, STAGE_HEADER_BYTES = STAGE_STEPS * HEADER_BYTES;
  static constexpr int MAX_HEADER_SKEW = STAGE_HEADER_BYTES % 8 ? 12 : STAGE_HEADER_BYTES % 16;
  static constexpr int HEADER_CHUNKS = ceil_div(MAX_HEADER_SKEW + STAGE_HEADER_BYTES, 16);
  // The pitch is an odd number of chunks, so that eight rows start in different banks.
  static constexpr int HEADER_PITCH = 16 * (HEADER_CHUNKS | 1);
  static constexpr int QUANT_BYTES = 16 * 16 * QUANT_CHUNKS, ROW_TILE_BYTES = QUANT_BYTES + 16 * HEADER_PITCH;
  static constexpr int X_BYTES = X_ADDENDS * MAX_ROWS * X_STEP_BYTES;
  using Layout = Swizzled<QUANT_CHUNKS>;

  u32 address_, index_;

 public:
  static constexpr int COPY_WARPS = PRODUCERS ? PRODUCERS : 1;  // This many warps divide each copy among them.
  static constexpr int BYTES = ROW_TILES * ROW_TILE_BYTES + STAGE_STEPS * X_BYTES;

  // The stage holds the steps from `index` * STAGE_STEPS on.
  DEVICE Stage(u32 address, u32 index) : address_(address), index_(index) {}

  // Starts to copy this warp's row tiles. In each row of the matrix the headers follow `quant_chunks` chunks of quants.
  DEVICE void copy_weights(const Rows& matrix, u32 quant_chunks, int copy_warp) const {
    const u32 lane = lane_index(), quants = index_ * QUANT_CHUNKS,
              headers = quant_chunks + index_ * STAGE_HEADER_BYTES / 16;
#pragma unroll 1
    for (int row_tile = copy_warp; row_tile < ROW_TILES; row_tile += COPY_WARPS) {
      const Chunk* rows = matrix.first + 16 * row_tile * matrix.chunks;
      const Chunk *first_quants = opaque(rows + quants), *first_headers = opaque(rows + headers);
      const int chunks_left = opaque((matrix.count - 16 * row_tile) * int(matrix.chunks));
      const u32 to = address_ + row_tile * ROW_TILE_BYTES;
#pragma unroll
      for (int i = 0; i < QUANT_CHUNKS / 2; ++i) {
        const u32 position = 32 * i + lane, row = position / QUANT_CHUNKS;
        const u32 offset = opaque(row * matrix.chunks + Layout::column(row, position % QUANT_CHUNKS));
        copy_async<16>(to + 16 * lane + 512 * i, first_quants + offset, int(offset) < chunks_left - int(quants));
      }
#pragma unroll
      for (int i = 0; i < ceil_div(HEADER_CHUNKS, 2); ++i) {
        const u32 position = 32 * i + lane, row = position / HEADER_CHUNKS, chunk = position % HEADER_CHUNKS;
        if (row >= 16) continue;
        const u32 offset = row * matrix.chunks + chunk;
        copy_async<16>(to + QUANT_BYTES + row * HEADER_PITCH + 16 * chunk, first_headers + offset,
                       int(offset) < chunks_left && headers + chunk < matrix.chunks);
      }
    }
  }

  // Starts to copy this warp's rows of x. `x` views the rows of the first addend, and the other addends follow it.
  template <typename Gemm>
  DEVICE void copy_x(const Rows& x, int copy_warp) const {
#pragma unroll 1
    for (int row = copy_warp; row < x.count; row += COPY_WARPS) {
      const u32 chunk = index_ * STAGE_STEPS * X_STEP_BYTES / 16 + Gemm::x_chunk(row, lane_index());
#pragma unroll
      for (int addend = 0; addend < X_ADDENDS; ++addend) {
        const Chunk* source = x.first + ((addend * x.count + row) * x.chunks + chunk);
#pragma unroll
        for (int step = 0; step < STAGE_STEPS; ++step) {
          copy_async<16>(x_buffer(step) + (addend * MAX_ROWS + row) * X_STEP_BYTES + 16 * lane_index(),
                         source + 32 * step, int(chunk) < int(x.chunks) - 32 * step);
        }
      }
    }
  }

  // Here and in `load`, `step` counts from the start of the stage.
  DEVICE u32 x_buffer(int step) const { return address_ + ROW_TILES * ROW_TILE_BYTES + step * X_BYTES; }

  DEVICE RowTile load(int tile_index, u32 step) const {
    const u32 lane = lane_index(), start = address_ + tile_index * ROW_TILE_BYTES;
    RowTile row_tile;
#pragma unroll
    for (int i = 0; i < QUANT_BITS; ++i) {
      const u32 within_period = Layout::offset(lane % 16, step * 2 * QUANT_BITS + 2 * i % Layout::PERIOD + lane / 16);
      load_matrices(row_tile.quants.words[i], start + within_period + 2 * i / Layout::PERIOD * Layout::PERIOD * 16);
    }
    const u32 header =
        start + QUANT_BYTES + lane / 4 * HEADER_PITCH + index_ * STAGE_HEADER_BYTES % 16 + step * HEADER_BYTES;
    row_tile.headers[0] = {header};
    row_tile.headers[1] = {header + 8 * HEADER_PITCH};
    return row_tile;
  }
};
