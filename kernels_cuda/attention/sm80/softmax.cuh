// The running softmax of a lane's rows.
//
// A row's weights are taken relative to a reference, which is its largest value as of the last rescaling. The warp
// rescales only when some value is more than HEADROOM above it, which is rare after the first step.
#pragma once

#include "attention/sm80/score_tile.cuh"

// Both are [batch, heads, q_len]. `lse_lo` is null unless WRITES_LSE_LO.
struct LseParams {
  float *lse, *lse_lo;
};

// `pool(x, combine)` lets warps that share rows agree on one float for each: it combines theirs, lane by lane.
template <int ROWS, typename Pool>
class Softmax {
  static constexpr int LANE_ROWS = ROWS / 8;
  // An exponent. Weights of up to 2^7 are far from overflow even in f16.
  static constexpr float HEADROOM = 7;

 public:
  DEVICE explicit Softmax(Pool pool = {}) : pool_(pool) {}

  // Turns products into weights, and keeps `out` relative to the same references.
  template <int COLUMNS, typename Output>
  DEVICE void step(ScorePatch<ROWS, COLUMNS, false>& patch, Accumulator<ROWS, COLUMNS>& s, Output& out) {
    const Scores& scores = patch.scores;
    patch.evaluate(s);
    float largest[LANE_ROWS] = {};
    s.for_each([&](float x, int r, int c) { largest[r] = c == 0 ? x : fmaxf(largest[r], x); });
    pool_(largest, [](float a, float b) { return fmaxf(a, b); });
    bool outgrown = false;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) outgrown |= reference_[r].is_below(largest[r], HEADROOM);

    if (any_in_warp(outgrown)) {
      float factor[LANE_ROWS];
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        factor[r] = reference_[r].raise_to(quad_max(largest[r]), scores.p);
        sum_[r] *= factor[r];
      }
      out.for_each([&](float& x, int r, int) { x *= factor[r]; });
    }

    s.for_each([&](float& x, int r, int c) {
      x = fast_exp2(reference_[r].exponent(x));
      sum_[r] += x;
      if (!patch.dropout_keeps(r, c)) x = 0;
    });
  }

  // Divides `out` by the sums. If `writes`, it stores the lse of the warp's rows, which start at `row` of the block.
  template <typename Output, typename QueryBlock>
  DEVICE void finish(Output& out, const LseParams& p, const QueryBlock& own, int row, bool writes = true) {
    const Scores scores = own.scores(own.head);
    const auto lse = own.scalars(p.lse).from(row + lane_row());
    pool_(sum_, [](float a, float b) { return a + b; });
    float factor[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const RowResult result = scores.finish(reference_[r], quad_sum(sum_[r]));
      factor[r] = result.factor;
      if (!writes || lane_column() != 0 || 8 * r >= lse.count) continue;
      *lse.row(8 * r) = result.lse;
      if (WRITES_LSE_LO) p.lse_lo[lse.row(8 * r) - p.lse] = result.lse_lo;
    }
    out.for_each([&](float& x, int r, int) { x *= factor[r]; });
  }

 private:
  Pool pool_;
  RowMax reference_[LANE_ROWS];
  float sum_[LANE_ROWS] = {};  // Of the lane's own columns.
};

// The pool of a warp that has its rows to itself.
struct Unshared {
  template <int N, typename Combine>
  DEVICE void operator()(float (&)[N], Combine) const {}
};
