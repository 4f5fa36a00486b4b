// One warp's tile of scores in one step. It applies attention/scores.cuh to each row tile of an accumulator.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/scores.cuh"

// The rows are queries, or keys if TRANSPOSED.
template <int ROWS, int COLUMNS, bool TRANSPOSED>
class ScoreTile {
  using ScoreAccumulator = Accumulator<ROWS, COLUMNS>;
  static constexpr int ROW_TILES = ScoreAccumulator::ROW_TILES, N = COLUMNS / 2;

 public:
  const Scores scores;

  DEVICE ScoreTile(const Scores& scores, int row, int column, BlockKind kind)
      : scores(scores),
        row_(TRANSFORMS_QK || HAS_DROPOUT ? no_hoist(row, column) : row),
        column_(column),
        kind_(kind) {}

  // Starts to load the bias, which `evaluate` and `recompute_probs` need. Call it ahead of a GEMM, which hides the
  // latency.
  DEVICE void load_bias() {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) scores.load_bias(bias_[m], origin(m));
  }

  // For the forward pass: applies the score options to the raw scores, and sets hidden ones to minus infinity.
  DEVICE void evaluate(ScoreAccumulator& s) {
    if constexpr (TRANSFORMS_QK) {
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) scores.evaluate(s.at[m], bias_[m], origin(m), kind_);
    } else {
      hide(s);
    }
  }

  // For the backward pass: returns P after dropout, for dV, and replaces each raw score by the factor in dS = factor *
  // (dropped(dP) - delta). `stats(r, c)` returns the RowStats of that element's query.
  template <typename StatsOf>
  DEVICE ScoreAccumulator recompute_probs(ScoreAccumulator& s, StatsOf stats) {
    ScoreAccumulator probs;
    if constexpr (TRANSFORMS_QK) {
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        scores.recompute_probs(s.at[m], probs.at[m], bias_[m], origin(m), kind_,
                               [&](int i) { return stats(2 * m + i / 2 % 2, i / 4 * 2 + i % 2); });
      }
    } else {
      hide(s);
      s.for_each([&](float& x, int r, int c) { probs(r, c) = x = fast_exp2(scores.exponent(x, stats(r, c))); });
    }
    probs.for_each([&](float& x, int r, int c) { x = dropped(x, r, c); });
    return probs;
  }

  DEVICE bool dropout_keeps(int r, int c) const { return scores.dropout_keeps(query(r, c), key(r, c)); }
  DEVICE float dropped(float x, int r, int c) const { return scores.dropped(x, query(r, c), key(r, c)); }

 private:
  DEVICE FragmentOrigin<TRANSPOSED> origin(int m) const { return {row_ + 16 * m, column_}; }
  DEVICE int query(int r, int c) const { return origin(r / 2).query(ScoreAccumulator::index(r, c)); }
  DEVICE int key(int r, int c) const { return origin(r / 2).key(ScoreAccumulator::index(r, c)); }

  // Sets hidden scores to minus infinity. One test covers all row tiles, so an unmasked step takes a single branch.
  DEVICE void hide(ScoreAccumulator& s) const {
    const Span rows = {row_, row_ + ROWS}, columns = {column_, column_ + COLUMNS};
    const bool crosses_bound = scores.mask.is_partial(TRANSPOSED ? columns : rows, TRANSPOSED ? rows : columns);
    if (!crosses_bound && !(HAS_ELEMENT_MASK && kind_.is_partial())) return;
    const int first = no_hoist(row_, column_), row = first + lane_row(), column = column_ + lane_column();
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      if constexpr (HAS_ELEMENT_MASK) {
        scores.hide<HAS_LENGTHS>(s.at[m], FragmentOrigin<TRANSPOSED>{first + 16 * m, column_}, kind_);
      } else if constexpr (TRANSPOSED) {
        scores.mask.apply_transposed(s.at[m], row + 16 * m, column);
      } else {
        scores.mask.apply(s.at[m], row + 16 * m, column);
      }
    }
  }

  int row_, column_;
  BlockKind kind_;
  BiasFragment<N, TRANSPOSED> bias_[ROW_TILES];
};
