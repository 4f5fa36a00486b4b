// The online softmax of a lane's rows.
//
// A row's probabilities are relative to its `row_max`, which may lag the true maximum: it is the largest score as of
// the last rescaling. The warp rescales only when some score is more than HEADROOM above it, which is rare after the
// first step.
#pragma once

#include "attention/sm80/score_tile.cuh"

// Where the log-sum-exp goes. Both arrays are [batch, heads, q_len]; `lse_lo` is null unless WRITES_LSE_LO.
struct LseParams {
  float *lse, *lse_lo;
};

// Where several warps share the rows, `reduce(x, combine)` combines their values of x, one for each row, lane by lane.
template <int ROWS, typename CrossWarpReduce>
class OnlineSoftmax {
  static constexpr int LANE_ROWS = ROWS / 8;
  // How far a score may exceed row_max, as a power of two. Probabilities up to 2^7 are far from overflow even in f16.
  static constexpr float HEADROOM = 7;

 public:
  DEVICE explicit OnlineSoftmax(CrossWarpReduce reduce = {}) : reduce_(reduce) {}

  // Turns the raw scores `s` into unnormalised probabilities, and rescales `out` whenever row_max rises.
  template <int COLUMNS, typename Output>
  DEVICE void step(ScoreTile<ROWS, COLUMNS, false>& score_tile, Accumulator<ROWS, COLUMNS>& s, Output& out) {
    const Scores& scores = score_tile.scores;
    score_tile.evaluate(s);
    float largest[LANE_ROWS] = {};
    s.for_each([&](float x, int r, int c) { largest[r] = c == 0 ? x : fmaxf(largest[r], x); });
    reduce_(largest, [](float a, float b) { return fmaxf(a, b); });
    bool needs_rescale = false;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      row_max_[r].observe(largest[r]);
      needs_rescale |= row_max_[r].is_below(largest[r], HEADROOM);
    }

    if (any_in_warp(needs_rescale)) {
      float factor[LANE_ROWS];
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        factor[r] = row_max_[r].raise_to(quad_max(largest[r]), scores.p);
        row_sum_[r] *= factor[r];
      }
      out.for_each([&](float& x, int r, int) { x *= factor[r]; });
    }

    s.for_each([&](float& x, int r, int c) {
      x = fast_exp2(row_max_[r].exponent(x));
      row_sum_[r] += x;
      if (!score_tile.dropout_keeps(r, c)) x = 0;
    });
  }

  // Divides `out` by the row sums. If `writes_lse`, it also stores the log-sum-exp of the warp's rows, which start at
  // `row` of the block.
  template <typename Output, typename QueryBlock>
  DEVICE void finish(Output& out, const LseParams& p, const QueryBlock& own, int row, bool writes_lse = true) {
    const Scores scores = own.scores(own.head);
    const auto lse = own.scalars(p.lse).from(row + lane_row());
    reduce_(row_sum_, [](float a, float b) { return a + b; });
    float factor[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const RowResult result = scores.finish(row_max_[r], quad_sum(row_sum_[r]));
      const float max_logit = WRITES_MAX_LOGIT ? quad_max(result.max_logit) : 0.f;
      factor[r] = result.factor;
      if (!writes_lse || lane_column() != 0 || 8 * r >= lse.count) continue;
      *lse.row(8 * r) = result.lse;
      if (WRITES_LSE_LO) p.lse_lo[lse.row(8 * r) - p.lse] = result.lse_lo;
      if (WRITES_MAX_LOGIT) scores.p.max_logits[lse.row(8 * r) - p.lse] = max_logit;
    }
    out.for_each([&](float& x, int r, int) { x *= factor[r]; });
  }

 private:
  CrossWarpReduce reduce_;
  RowMax row_max_[LANE_ROWS];
  float row_sum_[LANE_ROWS] = {};  // Each row's sum over this lane's columns only.
};

// The reduction for a warp that shares its rows with no other.
struct NoCrossWarpReduce {
  template <int N, typename Combine>
  DEVICE void operator()(float (&)[N], Combine) const {}
};
