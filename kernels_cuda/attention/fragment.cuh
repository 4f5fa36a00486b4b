// Fragments of scores, and of a bias. A fragment is one thread's share of 16 rows of a tensor-core accumulator, which
// mma.sync and wgmma lay out alike.
#pragma once

#include "common/broadcast.cuh"

// A fragment's position in the score matrix. Its element i is 8 (i / 2 % 2) rows below and 8 (i / 4) + i % 2 columns to
// the right of element 0. The rows are queries, or keys if TRANSPOSED.
template <bool TRANSPOSED>
struct FragmentOrigin {
  int warp_row, warp_column;  // The top left of the warp's 16 rows, which is the same in all lanes.

  DEVICE int row(int i = 0) const { return warp_row + lane_index() / 4 + i / 2 % 2 * 8; }
  DEVICE int column(int i = 0) const { return warp_column + lane_index() % 4 * 2 + (i / 4 * 8 + i % 2); }
  DEVICE int query(int i) const { return TRANSPOSED ? column(i) : row(i); }
  DEVICE int key(int i) const { return TRANSPOSED ? row(i) : column(i); }
};

// The elements of a HeadMatrix that match a fragment of N scores. `load` is separate from `at`, so that a GEMM between
// them can hide the latency.
template <typename T, int N, bool TRANSPOSED>
class MatrixFragment {
  // RUN is the number of neighbouring keys that a lane loads at once. Four lanes that each loaded their own pair of
  // 16-bit values would use half of a sector, so they load 16 bytes each and then exchange pairs. If TRANSPOSED, the
  // lanes of two neighbouring keys each load both keys for one of their two queries.
  static constexpr int RUN = sizeof(T) != 2 ? (TRANSPOSED ? 1 : 2) : !TRANSPOSED && N % 16 == 0 ? 8 : 2;
  static constexpr int PER_WORD = RUN > 1 ? 4 / sizeof(T) : 1, RUN_WORDS = RUN / PER_WORD, RUNS = N / RUN;
  using Run = Vector<u32, RUN_WORDS>;

 public:
  DEVICE void load(const HeadMatrix<T>& matrix, FragmentOrigin<TRANSPOSED> origin) {
    if constexpr (TRANSPOSED && RUN == 2) {
      const int odd = lane_index() / 4 % 2;
      if (matrix.columns % 2 == 0 && origin.warp_row + 16 <= matrix.columns) {
#pragma unroll
        for (int j = 0; j < RUNS; ++j) {
          runs_[j] = load_constant(
              reinterpret_cast<const Run*>(matrix.row(origin.query(2 * j) + odd) + (origin.key(2 * j) - odd)));
        }
      } else {
#pragma unroll
        for (int j = 0; j < RUNS; ++j) {
          const int query = origin.query(2 * j) + odd, key = origin.key(2 * j) - odd;
          runs_[j].at[0] = bits(matrix.at(query, key)) | bits(matrix.at(query, key + 1)) << 16;
        }
      }
    } else if constexpr (TRANSPOSED) {
#pragma unroll
      for (int i = 0; i < N; ++i) runs_[i].at[0] = bits(matrix.at(origin.query(i), origin.key(i)));
    } else {
      const int first = origin.warp_column + lane_index() % 4 * RUN;
      if (matrix.columns % RUN == 0 && origin.warp_column + 2 * N <= matrix.columns) {
#pragma unroll
        for (int j = 0; j < RUNS; ++j) {
          runs_[j] = load_constant(reinterpret_cast<const Run*>(matrix.row(origin.row(2 * j)) + first) + j / 2 * 4);
        }
      } else {
#pragma unroll
        for (int j = 0; j < RUNS; ++j) {
          runs_[j] = {};
#pragma unroll
          for (int e = 0; e < RUN; ++e) {
            const T x = matrix.at(origin.row(2 * j), first + j / 2 * 4 * RUN + e);
            runs_[j].at[e / PER_WORD] |= bits(x) << e % PER_WORD * 16;
          }
        }
      }
    }
  }

  // Moves each loaded element to the lane that needs it. All lanes call this once, between `load` and `at`.
  DEVICE void arrange() {
    if constexpr (TRANSPOSED && RUN == 2) {
      const bool odd = lane_index() & 4;
#pragma unroll
      for (int j = 0; j < RUNS; ++j) {
        const u32 own = runs_[j].at[0], other = shuffle_xor(own, 4);
        runs_[j].at[0] = odd ? other >> 16 | (own & 0xffff0000) : (own & 0xffff) | other << 16;
      }
    } else if constexpr (RUN == 8) {
#pragma unroll
      for (int j = 0; j < RUNS; ++j) {
        u32(&w)[4] = runs_[j].at;
        exchange(w[0], w[1], 1);
        exchange(w[2], w[3], 1);
        exchange(w[0], w[2], 2);
        exchange(w[1], w[3], 2);
      }
    }
  }

  DEVICE float at(int i) const {
    const int pair = i / 4, r = i / 2 % 2;
    const u32 word = RUN == 1   ? runs_[i].at[0]
                     : RUN == 8 ? runs_[pair / 4 * 2 + r].at[pair % 4]
                                : runs_[2 * pair + r].at[i % 2 / PER_WORD];
    if constexpr (is_same<T, float>) {
      return float_of(word);
    } else {
      return unpack<T>(word, i % PER_WORD);
    }
  }

 private:
  static DEVICE u32 bits(T x) {
    if constexpr (is_same<T, float>) {
      return bits_of(x);
    } else {
      return x.bits;
    }
  }

  // One step of transposing a quad's 4 x 4 words.
  static DEVICE void exchange(u32& low, u32& high, int distance) {
    const bool upper = lane_index() & distance;
    const u32 received = shuffle_xor(upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  }

  Run runs_[RUNS];
};
