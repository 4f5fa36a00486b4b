// One warp's rows in the tangent pass. It applies attention/tangent.cuh to each row tile of an accumulator.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/sm80/work.cuh"
#include "attention/tangent.cuh"

// A warp's queries, which start at `row` of the block. Kernels make it anew after the main loop, as they do the block.
struct WarpQueries {
  Tangents tangents;
  int first;

  DEVICE WarpQueries(const TangentParams& p, const QueryBlock& own, int row)
      : tangents(p, own.scores(own.head), own.batch, own.head), first(own.first_row + row) {}
};

// The warp has ROWS queries, and scores them against COLUMNS keys in each step.
template <int ROWS, int COLUMNS>
class TangentTile {
  using ScoreAccumulator = Accumulator<ROWS, COLUMNS>;
  static constexpr int ROW_TILES = ScoreAccumulator::ROW_TILES;

 public:
  TangentRows<COLUMNS / 2> rows[ROW_TILES];

  DEVICE explicit TangentTile(const WarpQueries& queries) : queries_(queries) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) rows[m].start(queries.tangents, queries.first + 16 * m);
  }

  DEVICE void load_bias(int first_key) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) rows[m].load_bias(queries_.tangents, origin(m, first_key));
  }
  DEVICE void evaluate(ScoreAccumulator& s, ScoreAccumulator& d_s, int first_key, BlockKind kind) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
      rows[m].evaluate(queries_.tangents, s.at[m], d_s.at[m], origin(m, first_key), kind);
  }

  DEVICE void finish_rows(const WarpQueries& done, bool writes_d_lse = true) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) rows[m].finish_rows(done.tangents, done.first + 16 * m, writes_d_lse);
  }
  // `x` holds the result's columns from `first_column` on.
  template <int WIDTH>
  DEVICE void finish(const WarpQueries& done, Accumulator<ROWS, WIDTH>& x, int first_column = 0) const {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      const OutFragment<WIDTH / 2> out(done.tangents, {done.first + 16 * m, first_column});
      rows[m].finish(done.tangents, x.at[m], out);
    }
  }

 private:
  DEVICE FragmentOrigin<false> origin(int m, int first_key) const {
    return {int(no_hoist(queries_.first, first_key)) + 16 * m, first_key};
  }

  const WarpQueries queries_;
};
