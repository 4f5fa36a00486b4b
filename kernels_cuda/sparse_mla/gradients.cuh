// What the sparse backward kernels share: their arrays, each head's row statistics, and the atomic sums of dK and dV.
//
// Constants: those of lists.cuh; SUM_WIDTH, the columns of the sums; and ATOMIC_FLOATS, the floats in one atomic add.
#pragma once

#include "attention/row_stats.cuh"
#include "common/broadcast.cuh"
#include "ptx/scatter.cuh"
#include "sparse_mla/lists.cuh"

struct Gradients {
  const Element *out, *d_out;
  const float *lse, *d_lse;  // [lists, heads_per_kv]; d_lse may be null.
  Element *d_query, *d_query_pe;
  float* sums;  // [rows, SUM_WIDTH], zeroed before the launch; see DkvSums.
};

// The part of a head's RowStats that a backward kernel keeps.
struct alignas(8) HeadStats {
  float lse, delta;
};

// Writes the HeadStats of the tile's heads to shared memory. All threads of the CTA must call it, and each warp takes
// one head at a time.
DEVICE void write_head_stats(const Gradients& g, const HeadTile& tile, u32 address) {
  constexpr int WARPS = THREADS / 32, ROUNDS = ceil_div(BLOCK_HEADS, WARPS), PER_LOAD = 16 / sizeof(Element);
  using Chunk = Vector<Element, PER_LOAD>;
  float deltas[ROUNDS] = {}, lses[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    // Clamping spares a branch, so all the rounds' loads can be in flight together.
    const u64 head = tile.first_head + min(round * WARPS + thread_index() / 32, tile.heads - 1);
    lses[round] = load_constant(g.lse + head);
    if (g.d_lse && lane_index() == 0) deltas[round] = -load_constant(g.d_lse + head);
#pragma unroll
    for (int first = 0; first < VALUE_DIM; first += 32 * PER_LOAD) {
      const int column = first + lane_index() * PER_LOAD;
      if (first + 32 * PER_LOAD > VALUE_DIM && column >= VALUE_DIM) continue;
      const Chunk a = load_constant(reinterpret_cast<const Chunk*>(g.out + head * VALUE_DIM + column));
      const Chunk b = load_constant(reinterpret_cast<const Chunk*>(g.d_out + head * VALUE_DIM + column));
#pragma unroll
      for (int i = 0; i < PER_LOAD; ++i) deltas[round] = fmaf(to_float(a.at[i]), to_float(b.at[i]), deltas[round]);
    }
  }
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) deltas[round] += shuffle_xor(deltas[round], distance);
    const int head = round * WARPS + thread_index() / 32;
    const RowStats stats = RowStats::of(head < tile.heads ? lses[round] : minus_infinity(), 0.f, deltas[round], false);
    if (lane_index() == 0 && head < BLOCK_HEADS) {
      store_shared(address + head * sizeof(HeadStats), HeadStats{stats.lse, stats.delta});
    }
  }
}

// Adds a warp's dK or dV accumulators for 16 keys to the float32 sums of their rows.
//
// The sums keep their columns in the order that suits the accumulator: of each 4 ATOMIC_FLOATS columns, first those
// that lane 0 of a quad holds, then lane 1's, and so on. Neighbouring quads trade half of their values, so that eight
// lanes add to one row: a whole sector at a time or, with four floats each, a whole cache line. That saves the Hopper
// kernel 12% (H100).
class DkvSums {
 public:
  DEVICE DkvSums(float* sums, const int* rows) : sums_(sums) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rows_[r] = load_constant(reinterpret_cast<const Vector<int, 2>*>(rows + 8 * r) + lane_index() / 8);
    }
  }

  template <int N>
  DEVICE void add(int column, const float (&x)[N]) const {
    const bool odd = lane_index() & 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      auto value = [&](int c) { return x[c / 2 * 4 + 2 * r + c % 2]; };
#pragma unroll
      for (int c = 0; c < N / 2; c += 2 * ATOMIC_FLOATS) {
        float runs[2][ATOMIC_FLOATS];
#pragma unroll
        for (int i = 0; i < ATOMIC_FLOATS; ++i) {
          const float traded = shuffle_xor(odd ? value(c + i) : value(c + ATOMIC_FLOATS + i), 4);
          runs[0][i] = odd ? traded : value(c + i);
          runs[1][i] = odd ? value(c + ATOMIC_FLOATS + i) : traded;
        }
#pragma unroll
        for (int quad = 0; quad < 2; ++quad) {
          const int row = rows_[r].at[quad];
          float* to = sums_ + (column + lane_index() % 8 * ATOMIC_FLOATS) + i64(row) * SUM_WIDTH;
          add_atomically(to + 4 * c, runs[quad], row >= 0);
        }
      }
    }
  }

 private:
  float* sums_;
  Vector<int, 2> rows_[2];  // The key rows of this lane's pair of quads.
};
