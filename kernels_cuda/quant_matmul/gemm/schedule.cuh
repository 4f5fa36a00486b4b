// The arguments that both GEMM kernels take, and how their persistent CTAs divide the work.
//
// A tile is an x tile of up to X_ROWS rows times W_ROWS rows of its matrix. The CTAs take whole tiles in turn while
// there is one for each. The steps of the tiles that remain are laid end to end, and each CTA gets an equal share of
// them (stream-K). The CTA with a tile's first step owns the tile, and those with its other steps are its helpers.
//
// Constants: Element, X_ROWS, W_ROWS, IS_GROUPED.
#pragma once

#include "common/fast_divmod.cuh"
#include "common/math.cuh"
#include "constants.cuh"
#include "quant_matmul/gemm/x_tile.cuh"
#include "quant_matmul/swizzled.cuh"

struct Gemm {
  const Chunk* x;        // [X_ADDENDS, rows of x, x_chunks]
  const Chunk* weights;  // [matrices, out_features, row_chunks], of which the first quant_chunks hold quants
  Element* out;          // [rows, out_features]
  float* partials;       // [CTAs, W_ROWS * X_ROWS]: each helper's sums
  u32* arrivals;         // [CTAs, warps], zero at first: how many of an owner's helpers have stored theirs
  // With experts, group_rows.cu fills in these three.
  const int* order;  // The rows of the output, by expert.
  const XTile* x_tiles;
  const int* x_tile_count;
  FastDivmod rows_per_x;  // This many consecutive rows of the output have the same row of x.
  i64 addend_chunks;
  int matrices, matrix_rows;  // Without experts, each matrix serves this many consecutive rows.
  int out_features, steps;
  int min_share, max_share;  // A share is at least the first. If it would exceed the second, no tile is divided.
  u32 x_chunks, quant_chunks, row_chunks;
};

// Returns which row of the output a row of an x tile is.
DEVICE int out_row(const Gemm& p, const XTile& tile, int row) {
  return IS_GROUPED ? load_constant(p.order + tile.first + min(row, tile.rows - 1)) : tile.first + row;
}

// Some steps of one tile.
struct Work {
  XTile x;
  int first_feature, first_step, end_step;
};

class Schedule {
  // Tiles are numbered within bands of this many x tiles, which stay in L2 while the matrix streams past.
  static constexpr int BAND = 4;

  const Gemm& p_;
  int x_tiles_, whole_tiles_, next_tile_;
  int share_, position_, end_;  // These count the steps that are laid end to end.

  DEVICE int w_tiles() const { return ceil_div(p_.out_features, W_ROWS); }

  DEVICE XTile x_tile(int index) const {
    if constexpr (IS_GROUPED) return load_constant(p_.x_tiles + index);
    const int per_matrix = ceil_div(p_.matrix_rows, X_ROWS), matrix = floor_div(index, per_matrix);
    const int first = (index - matrix * per_matrix) * X_ROWS;
    return {matrix, matrix * p_.matrix_rows + first, min(p_.matrix_rows - first, X_ROWS)};
  }

  // Returns the position of the first step of the divided tile that was taken last.
  DEVICE int tile_start() const { return floor_div(position_ - 1, p_.steps) * p_.steps; }

 public:
  // Owners wait for helpers, which are the workers after them. Counting down makes those the CTAs that start earlier,
  // so nothing waits for a CTA that has no SM yet.
  static DEVICE int worker() { return block_count() - 1 - block_index(); }

  DEVICE explicit Schedule(const Gemm& p) : p_(p), next_tile_(worker()) {
    x_tiles_ = IS_GROUPED ? load_constant(p.x_tile_count) : p.matrices * ceil_div(p.matrix_rows, X_ROWS);
    const int tiles = x_tiles_ * w_tiles(), remaining = u32(tiles) % block_count();
    whole_tiles_ = tiles - remaining;
    share_ = max(ceil_div(remaining * p.steps, block_count()), p.min_share);
    if (share_ > p.max_share) share_ = p.steps;
    position_ = worker() * share_;
    end_ = min(position_ + share_, remaining * p.steps);
  }

  DEVICE bool has_work() const { return next_tile_ < whole_tiles_ || position_ < end_; }

  DEVICE Work take() {
    int tile = next_tile_, first_step = 0, end_step = p_.steps;
    if (next_tile_ < whole_tiles_) {
      next_tile_ += block_count();
    } else {
      const int before = floor_div(position_, p_.steps);
      tile = whole_tiles_ + before;
      first_step = position_ - before * p_.steps;
      end_step = min(end_ - before * p_.steps, p_.steps);
      position_ += end_step - first_step;
    }
    const int band_start = floor_div(tile, BAND * w_tiles()) * BAND, within = tile - band_start * w_tiles();
    const int height = min(x_tiles_ - band_start, BAND), w_tile = floor_div(within, height);
    return {x_tile(band_start + within - w_tile * height), w_tile * W_ROWS, first_step, end_step};
  }

  // These two describe the tile that was taken last, which must be a divided one.
  DEVICE int owner() const { return floor_div(tile_start(), share_); }
  DEVICE int last_helper() const { return floor_div(tile_start() + p_.steps - 1, share_); }
};
