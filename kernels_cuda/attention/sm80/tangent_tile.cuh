// One warp's rows in the tangent pass. It applies attention/tangent.cuh to each row tile of an accumulator.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/sm80/work.cuh"
#include "attention/tangent.cuh"

// The warp has ROWS queries, and scores them against COLUMNS keys in each step.
template <int ROWS, int COLUMNS>
class TangentTile {
  using ScoreAccumulator = Accumulator<ROWS, COLUMNS>;

 public:
  static constexpr int ROW_TILES = ScoreAccumulator::ROW_TILES;

  TangentRows<COLUMNS / 2> rows[ROW_TILES];

  // The warp's queries start at `row` of the block.
  DEVICE TangentTile(const TangentParams& p, const QueryBlock& own, int row)
      : tangents_(p, own.scores(own.head), own.batch, own.head), first_query_(own.first_row + row) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) rows[m].start(tangents_, first_query_ + 16 * m);
  }

  DEVICE void load_bias(int first_key) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) rows[m].load_bias(tangents_, origin(m, first_key));
  }
  DEVICE void evaluate(ScoreAccumulator& s, ScoreAccumulator& d_s, int first_key, BlockKind kind) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) rows[m].evaluate(tangents_, s.at[m], d_s.at[m], origin(m, first_key), kind);
  }

  DEVICE void finish_rows(bool writes_d_lse = true) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) rows[m].finish_rows(tangents_, first_query_ + 16 * m, writes_d_lse);
  }
  // `x` holds the result's columns from `first_column` on.
  template <int WIDTH>
  DEVICE void finish(Accumulator<ROWS, WIDTH>& x, int first_column = 0) const {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
      rows[m].finish(tangents_, x.at[m], OutFragment<WIDTH / 2>(tangents_, {first_query_ + 16 * m, first_column}));
  }

 private:
  DEVICE FragmentOrigin<false> origin(int m, int first_key) const {
    return {int(no_hoist(first_query_, first_key)) + 16 * m, first_key};
  }

  const Tangents tangents_;
  int first_query_;
};
