// One warp's patch of the scores in one step. It applies attention/scores.cuh to each band of an accumulator.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/scores.cuh"

// The rows are queries, or keys if TRANSPOSED.
template <int ROWS, int COLUMNS, bool TRANSPOSED>
class ScorePatch {
  using Products = Accumulator<ROWS, COLUMNS>;
  static constexpr int BANDS = Products::BANDS, N = COLUMNS / 2;

 public:
  const Scores scores;

  DEVICE ScorePatch(const Scores& scores, int row, int column, BlockKind kind)
      : scores(scores),
        row_(CHANGES_PRODUCTS || HAS_DROPOUT ? in_step(row, column) : row),
        column_(column),
        cell_(kind) {}

  // Before `evaluate` or `weigh`, and best before a product, which hides the latency.
  DEVICE void load_bias() {
#pragma unroll
    for (int band = 0; band < BANDS; ++band) scores.load_bias(bias_[band], origin(band));
  }

  // Turns products into values, and hidden ones into minus infinity.
  DEVICE void evaluate(Products& s) {
    if constexpr (CHANGES_PRODUCTS) {
#pragma unroll
      for (int band = 0; band < BANDS; ++band) scores.evaluate(s.at[band], bias_[band], origin(band), cell_);
    } else {
      hide(s);
    }
  }

  // Gives the weights for dV, and turns each product into the factor by which dropped(dP) - delta is multiplied to give
  // dS. `terms(r, c)` gives the RowStats of the query of that element.
  template <typename Terms>
  DEVICE Products weigh(Products& s, Terms terms) {
    Products weights;
    if constexpr (CHANGES_PRODUCTS) {
#pragma unroll
      for (int band = 0; band < BANDS; ++band) {
        scores.weigh(s.at[band], weights.at[band], bias_[band], origin(band), cell_,
                     [&](int i) { return terms(2 * band + i / 2 % 2, i / 4 * 2 + i % 2); });
      }
    } else {
      hide(s);
      s.for_each([&](float& x, int r, int c) {
        x = fast_exp2(scores.exponent(x, terms(r, c)));
        weights(r, c) = dropped(x, r, c);
      });
    }
    return weights;
  }

  DEVICE bool dropout_keeps(int r, int c) const { return scores.dropout_keeps(query(r, c), key(r, c)); }
  DEVICE float dropped(float x, int r, int c) const { return scores.dropped(x, query(r, c), key(r, c)); }

 private:
  DEVICE FragmentOrigin<TRANSPOSED> origin(int band) const { return {row_ + 16 * band, column_}; }
  DEVICE int query(int r, int c) const { return origin(r / 2).query(Products::index(r, c)); }
  DEVICE int key(int r, int c) const { return origin(r / 2).key(Products::index(r, c)); }

  // One test for all bands leaves the usual step a single branch.
  DEVICE void hide(Products& s) const {
    const Span rows = {row_, row_ + ROWS}, columns = {column_, column_ + COLUMNS};
    const bool at_edge = scores.mask.is_partial(TRANSPOSED ? columns : rows, TRANSPOSED ? rows : columns);
    if (!at_edge && !(HAS_ELEMENT_MASK && cell_.is_partial())) return;
    const int first = in_step(row_, column_), row = first + lane_row(), column = column_ + lane_column();
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      if constexpr (HAS_ELEMENT_MASK) {
        scores.hide<HAS_LENGTHS>(s.at[band], FragmentOrigin<TRANSPOSED>{first + 16 * band, column_}, cell_);
      } else if constexpr (TRANSPOSED) {
        scores.mask.apply_transposed(s.at[band], row + 16 * band, column);
      } else {
        scores.mask.apply(s.at[band], row + 16 * band, column);
      }
    }
  }

  int row_, column_;
  BlockKind cell_;
  BiasFragment<N, TRANSPOSED> bias_[BANDS];
};
