// From products of queries and keys to weights: the one place where the portable flash kernels handle scores.
//
// Exponents are in base 2 throughout.
#pragma once

#include "common/mask.cuh"
#include "sm80/product.cuh"

struct ScoreParams {
  MaskParams mask;
  float scale, scale_log2;
};

// What the backward pass subtracts from the exponents in a query's row, and what it adds to the weights' gradient.
struct alignas(8) RowTerms {
  float reference, minus_delta;
};

// The scores of one batch item.
struct Scores {
  const ScoreParams& p;
  Mask mask;

  static DEVICE Scores of(const ScoreParams& p, int batch) { return {p, Mask::of(p.mask, batch)}; }

  // Sets hidden products to minus infinity. The rows are the queries from `query` on, the columns the keys from `key`.
  template <int ROWS, int COLUMNS>
  DEVICE void hide(Accumulator<ROWS, COLUMNS>& products, int query, int key) const {
    if (!mask.is_partial({query, query + ROWS}, {key, key + COLUMNS})) return;
    const int row = opaque(query + lane_row());
#pragma unroll
    for (int band = 0; band < ROWS / 16; ++band) mask.apply(products.at[band], row + 16 * band, key + lane_column());
  }

  // The same where the rows are keys.
  template <int ROWS, int COLUMNS>
  DEVICE void hide_transposed(Accumulator<ROWS, COLUMNS>& products, int key, int query) const {
    if (!mask.is_partial({query, query + COLUMNS}, {key, key + ROWS})) return;
    const int row = opaque(key + lane_row());
#pragma unroll
    for (int band = 0; band < ROWS / 16; ++band)
      mask.apply_transposed(products.at[band], row + 16 * band, query + lane_column());
  }

  DEVICE float exponent(float product) const { return product * p.scale_log2; }
  DEVICE float weight(float product, float reference) const {
    return fast_exp2(fmaf(product, p.scale_log2, -reference));
  }
};
