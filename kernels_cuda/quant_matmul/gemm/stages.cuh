// The two kinds of pipeline stage in shared memory, laid out as TMA delivers them, and their filling by cp.async.
//
// Constants: those of format.cuh and schedule.cuh; X_ADDENDS, X_PANELS.
#pragma once

#include "quant_matmul/format.cuh"
#include "quant_matmul/gemm/schedule.cuh"

// A panel is 64 columns, which is the unit of both dequantisation and MMAs.
constexpr int STEP_PANELS = STEP / 64;

// One step of W_ROWS rows of the matrix: their quants, in strips of a few chunks' width, then the chunks that contain
// their headers. Past the end of a row, the headers are zeros and the quants are arbitrary.
struct WeightStage {
  static constexpr int QUANT_CHUNKS = 2 * QUANT_BITS;
  // Rows of 6 or 10 chunks need no swizzle, because at most two of eight rows start in the same bank.
  static constexpr bool IS_SWIZZLED = QUANT_CHUNKS % 4 == 0;
  static constexpr int STRIP_CHUNKS = IS_SWIZZLED ? Swizzled<QUANT_CHUNKS>::PERIOD : QUANT_CHUNKS;
  static constexpr int STRIP_BYTES = W_ROWS * STRIP_CHUNKS * 16, HEADER_CHUNKS = ceil_div(HEADER_BYTES, 16);
  static constexpr int QUANT_BYTES = W_ROWS * QUANT_CHUNKS * 16, BYTES = QUANT_BYTES + W_ROWS * HEADER_CHUNKS * 16;

  u32 address;

  // These return where a step starts in a row of the matrix, in chunks.
  static DEVICE u32 first_quants(u32 step) { return step * QUANT_CHUNKS; }
  static DEVICE u32 first_headers(const Gemm& p, u32 step) { return p.quant_chunks + step * HEADER_BYTES / 16; }

  DEVICE u32 quants(u32 row, u32 chunk) const {
    if constexpr (!IS_SWIZZLED) return address + 16 * (row * QUANT_CHUNKS + chunk);
    return address + chunk / STRIP_CHUNKS * STRIP_BYTES + Swizzled<STRIP_CHUNKS>::offset(row, chunk % STRIP_CHUNKS);
  }
  // Moves the address of a row's first or second chunk on by an even number of chunks.
  static DEVICE u32 advanced(u32 chunk_address, u32 count) {
    if constexpr (!IS_SWIZZLED) return chunk_address + 16 * count;
    return Swizzled<STRIP_CHUNKS>::advanced(chunk_address, count % STRIP_CHUNKS) + count / STRIP_CHUNKS * STRIP_BYTES;
  }
  DEVICE u32 header_chunks(u32 row) const { return address + QUANT_BYTES + row * HEADER_CHUNKS * 16; }
  DEVICE Header header(u32 chunks_offset, u32 step) const {
    return {address + chunks_offset + step * HEADER_BYTES % 16};
  }

  // All threads of the CTA start to copy a step. Rows past the matrix's last repeat it.
  DEVICE void copy(const Gemm& p, const Work& work, u32 step) const {
    const Chunk* rows = p.weights + (u64(work.x.matrix) * p.out_features + work.first_feature) * p.row_chunks;
    const u32 thread = opaque(thread_index()), last_row = p.out_features - 1 - work.first_feature;
    const auto copy_chunk = [&](u32 to, u32 row, u32 chunk) {
      copy_async<16>(to, rows + (min(row, last_row) * p.row_chunks + chunk), chunk < p.row_chunks);
    };
    constexpr int LANES = QUANT_CHUNKS == 4 ? 4 : 8, PASS_ROWS = THREADS / LANES;
#pragma unroll
    for (int first = 0; first < QUANT_CHUNKS; first += LANES) {
      const u32 row = thread / LANES, chunk = first + thread % LANES;
      if (chunk >= QUANT_CHUNKS) continue;
      // Tall x tiles leave no registers for many addresses at once.
#pragma unroll X_ROWS> 64 ? 2 : W_ROWS / PASS_ROWS
      for (int below = 0; below < W_ROWS; below += PASS_ROWS) {
        copy_chunk(quants(row, chunk) + below * STRIP_CHUNKS * 16, row + below, first_quants(step) + chunk);
      }
    }
#pragma unroll
    for (int first = 0; first < W_ROWS * HEADER_CHUNKS; first += THREADS) {
      const u32 i = first + thread;
      if (i >= W_ROWS * HEADER_CHUNKS) continue;
      copy_chunk(header_chunks(0) + 16 * i, i / HEADER_CHUNKS, first_headers(p, step) + i % HEADER_CHUNKS);
    }
  }
};

// X_PANELS consecutive panels of an x tile, for each addend. Past the end of a row they hold zeros. The rows that the
// tile lacks hold anything, which reaches only results that are not stored.
struct XStage {
  using Layout = Swizzled<8>;
  static constexpr int PANEL_BYTES = X_ROWS * 128, BYTES = X_ADDENDS * X_PANELS * PANEL_BYTES;

  u32 address;

  DEVICE u32 panel(int addend, u32 index) const { return address + (addend * X_PANELS + index) * PANEL_BYTES; }
};

// One of the WARPS warps that fill the stages of an x tile by cp.async. It has eight of every 8 * WARPS rows, and
// copies four in each pass, with eight lanes to a row.
template <int WARPS>
class XCopier {
  static constexpr int PASSES = 2 * ceil_div(X_ROWS, 8 * WARPS);
  static constexpr int rows_before(int pass) { return pass / 2 * 8 * WARPS + pass % 2 * 4; }

  int first_row_, rows_left_;
  // The rows of x to copy. With experts, each of a row's eight lanes remembers those of other passes.
  u32 sources_[IS_GROUPED ? ceil_div(PASSES, 8) : 1];

 public:
  DEVICE XCopier(const Gemm& p, const XTile& tile, int warp)
      : first_row_(8 * warp + lane_index() / 8), rows_left_(tile.rows - first_row_) {
    sources_[0] = tile.first + first_row_;
#pragma unroll
    for (int i = 0; IS_GROUPED && 8 * i < PASSES; ++i) {
      sources_[i] = floor_div(out_row(p, tile, first_row_ + rows_before(8 * i + lane_index() % 8)), p.rows_per_x);
    }
  }

  // Starts to copy the panels from `first_panel` on.
  DEVICE void copy(const Gemm& p, const XStage& stage, u32 first_panel) const {
    const u32 chunk = lane_index() % 8, column = 8 * first_panel + chunk;
    const Chunk* first = opaque(p.x + column + (IS_GROUPED ? 0 : u64(sources_[0]) * p.x_chunks));
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      // Experts leave many tiles half empty.
      if (IS_GROUPED && pass % 4 == 2 && !any_in_warp(rows_before(pass) < rows_left_)) break;
      const u32 source =
          IS_GROUPED ? shuffle_within<8>(sources_[IS_GROUPED ? pass / 8 : 0], pass % 8) : rows_before(pass);
      const Chunk* from = first + u64(source) * p.x_chunks;
      const u32 to = XStage::Layout::offset(first_row_ + pass % 2 * 4, chunk) + rows_before(pass / 2 * 2) * 128;
      if (rows_before(pass) >= rows_left_) continue;
#pragma unroll
      for (int i = 0; i < X_ADDENDS * X_PANELS; ++i) {
        const int addend = i / X_PANELS, panel = i % X_PANELS;
        copy_async<16>(stage.panel(addend, panel) + to, from + addend * p.addend_chunks + 8 * panel,
                       column + 8 * panel < p.x_chunks);
      }
    }
  }
};
