// A bias that is the same for all queries, as one for padding is. It needs far fewer loads than a whole matrix does.
#pragma once

#include "attention/fragment.cuh"

// Takes the place of a MatrixFragment for a matrix of one row.
template <typename T, int N, bool TRANSPOSED>
class PerKeyFragment {
  static constexpr int PAIRS = TRANSPOSED ? 1 : N / 4;
  using Pair = Vector<T, 2>;

 public:
  DEVICE void load(const HeadMatrix<T>& matrix, FragmentOrigin<TRANSPOSED> origin) {
    if (!TRANSPOSED && matrix.columns % 2 == 0 && origin.warp_column + 2 * N <= matrix.columns) {
      const Pair* first = reinterpret_cast<const Pair*>(matrix.first + origin.key(0));
#pragma unroll
      for (int j = 0; j < PAIRS; ++j) pairs_[j] = load_constant(reinterpret_cast<const Words*>(first + 4 * j));
    } else {
#pragma unroll
      for (int j = 0; j < PAIRS; ++j) {
        pairs_[j] = joined(matrix.at(0, origin.key(4 * j)), matrix.at(0, origin.key(4 * j + (TRANSPOSED ? 2 : 1))));
      }
    }
  }

  DEVICE void arrange() {}

  DEVICE float at(int i) const {
    const Words& pair = pairs_[TRANSPOSED ? 0 : i / 4];
    const int half = TRANSPOSED ? i / 2 % 2 : i % 2;
    if constexpr (is_same<T, float>) {
      return float_of(pair.at[half]);
    } else {
      return unpack<T>(pair.at[0], half);
    }
  }

 private:
  using Words = Vector<u32, sizeof(Pair) / 4>;

  static DEVICE Words joined(T low, T high) {
    if constexpr (is_same<T, float>) {
      return {{bits_of(low), bits_of(high)}};
    } else {
      return {{low.bits | u32(high.bits) << 16}};
    }
  }

  Words pairs_[PAIRS];
};
