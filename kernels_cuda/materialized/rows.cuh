// What the kernels that make the weights and the scores' gradient share.
//
// A block takes BLOCK_ROWS queries of one pair, WARP_ROWS for each warp, and walks twice over the keys that they see:
// first for each row's statistics, then to write. It makes each patch both times, which costs less than storing it in
// full precision would.
//
// Constants: DEPTH (how much of a head's width is in shared memory at a time).
#pragma once

#include "materialized/score_options.cuh"
#include "materialized/warp_tile.cuh"

using QuerySide = Operand<BLOCK_ROWS, DEPTH, false>;
using KeySide = Operand<BLOCK_COLUMNS, DEPTH, false>;
constexpr int OPERANDS_BYTES = QuerySide::Storage::BYTES + KeySide::Storage::BYTES;

struct Band {
  int pair;
  int first_query;  // Of the block.
  Mask mask;
  Span blocks;  // Of keys.

  static DEVICE Band of_block(const ScoreOptions& scoring) {
    const u32 bands = ceil_div(scoring.mask.q_len, BLOCK_ROWS);
    const int pair = block_index() / bands;
    const int first = (bands - 1 - block_index() % bands) * BLOCK_ROWS;  // The last queries see the most keys.
    const Mask mask = mask_of(scoring, pair);
    return {pair, first, mask, mask.keys_seen_by({first, first + BLOCK_ROWS}).blocks(BLOCK_COLUMNS)};
  }

  DEVICE int warp_query() const { return first_query + warp_row(); }

  // The warp's patch of a matrix [q_len, kv_len].
  DEVICE Matrix<Element> patch_in(const Matrix<Element>& m, int block) const {
    return m.from(warp_query(), block * BLOCK_COLUMNS);
  }

  // Writes zeros where the band sees no key.
  DEVICE void clear_unseen(Stage stage, const Matrix<Element>& m) const {
    for (int block = 0; block < ceil_div(m.columns, BLOCK_COLUMNS); ++block) {
      if (block < blocks.begin || block >= blocks.end) Patch{}.store(stage, patch_in(m, block));
    }
  }
};

// Dot products of a band's rows of one array with blocks of rows of another. The whole block must call it together.
class DotProducts {
 public:
  // If `alone`, nothing else uses the operands' shared memory, so a band that fits is loaded only once.
  DEVICE DotProducts(const Band& band, const Array& per_query, const Array& per_key, bool alone = true)
      : left_(Matrix<Element>::of(per_query, band.pair).from(band.first_query, 0)),
        right_(Matrix<Element>::of(per_key, band.pair)),
        alone_(alone) {}

  DEVICE Patch with(int block) {
    const QuerySide a{{shared_base()}};
    const KeySide b{{a.tile.end()}};
    Patch products{};
    for (int column = 0; column < left_.columns; column += DEPTH) {
      sync_block();
      if (!resident_) a.start_load(left_, 0, column);
      b.start_load(right_, block * BLOCK_COLUMNS, column);
      finish_loads();
      sync_block();
      products.mma(a, b);
    }
    resident_ = alone_ && left_.columns <= DEPTH;
    return products;
  }

 private:
  Matrix<Element> left_, right_;
  bool alone_, resident_ = false;
};

// Joins the values of the four lanes that share a row.
template <typename Join>
DEVICE Real across_row(Real x, Join join) {
  x = join(x, shuffle_xor(x, 1));
  return join(x, shuffle_xor(x, 2));
}
DEVICE Real row_sum(Real x) {
  return across_row(x, [](Real a, Real b) { return a + b; });
}
