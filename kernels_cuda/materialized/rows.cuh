// What softmax.cu and softmax_backward.cu share.
//
// A CTA takes BLOCK_ROWS queries of one flat head, WARP_ROWS for each warp, and makes two passes over the keys that
// they see: the first for the row statistics, and the second to write the result. It computes each warp tile in both
// passes, which costs less than storing it in full precision would.
//
// Constants: DEPTH (how many columns of the head dim are in shared memory at a time).
#pragma once

#include "materialized/score_options.cuh"
#include "materialized/warp_tile.cuh"

using QuerySide = Operand<BLOCK_ROWS, DEPTH, false>;
using KeySide = Operand<BLOCK_COLUMNS, DEPTH, false>;
constexpr int OPERANDS_BYTES = QuerySide::Storage::BYTES + KeySide::Storage::BYTES;

// A CTA's queries.
struct QueryBlock {
  int flat_head;
  int first_query;
  Mask mask;
  Span blocks;  // The blocks of keys that these queries see.

  static DEVICE QueryBlock of_cta(const ScoreOptions& options) {
    const u32 q_blocks = ceil_div(options.mask.q_len, BLOCK_ROWS);
    const int flat_head = block_index() / q_blocks;
    // The last queries see the most keys, so their CTAs start first.
    const int first = (q_blocks - 1 - block_index() % q_blocks) * BLOCK_ROWS;
    const Mask mask = mask_of(options, flat_head);
    return {flat_head, first, mask, mask.keys_seen_by({first, first + BLOCK_ROWS}).blocks(BLOCK_COLUMNS)};
  }

  DEVICE int warp_query() const { return first_query + warp_row(); }

  // Returns the view of a matrix [q_len, kv_len] that starts at the warp's tile in this block of keys.
  DEVICE Matrix<Element> warp_tile_in(const Matrix<Element>& m, int block) const {
    return m.from(warp_query(), block * BLOCK_COLUMNS);
  }

  // Writes zeros to the blocks of keys that none of these queries sees.
  DEVICE void clear_unseen(StagingTile staging, const Matrix<Element>& m) const {
    for (int block = 0; block < ceil_div(m.columns, BLOCK_COLUMNS); ++block) {
      if (block < blocks.begin || block >= blocks.end) WarpTile{}.store(staging, warp_tile_in(m, block));
    }
  }
};

// Computes Q K^T or dO V^T for the CTA's queries, one block of keys at a time. Every thread of the CTA must call it.
class BlockGemm {
 public:
  // If `exclusive`, nothing else uses the operands' shared memory, so the queries' operand stays resident if it fits.
  DEVICE BlockGemm(const QueryBlock& own, const Array& per_query, const Array& per_key, bool exclusive = true)
      : left_(Matrix<Element>::of(per_query, own.flat_head).from(own.first_query, 0)),
        right_(Matrix<Element>::of(per_key, own.flat_head)),
        exclusive_(exclusive) {}

  DEVICE WarpTile tile_at(int block) {
    const QuerySide a{{shared_base()}};
    const KeySide b{{a.tile.end()}};
    WarpTile sums{};
    for (int column = 0; column < left_.columns; column += DEPTH) {
      sync_block();
      if (!resident_) a.start_load(left_, 0, column);
      b.start_load(right_, block * BLOCK_COLUMNS, column);
      finish_loads();
      sync_block();
      sums.mma(a, b);
    }
    resident_ = exclusive_ && left_.columns <= DEPTH;
    return sums;
  }

 private:
  Matrix<Element> left_, right_;
  bool exclusive_, resident_ = false;
};

// Reduces x across the four lanes that share a row.
template <typename Combine>
DEVICE Real across_row(Real x, Combine combine) {
  x = combine(x, shuffle_xor(x, 1));
  return combine(x, shuffle_xor(x, 2));
}
DEVICE Real row_sum(Real x) {
  return across_row(x, [](Real a, Real b) { return a + b; });
}
