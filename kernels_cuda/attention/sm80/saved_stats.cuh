// The row statistics of the backward pass: each query's log-sum-exp and delta. The dQ kernel computes them, and saves
// them for the dK and dV kernels.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/sm80/work.cuh"

// RowStats as they are saved. Delta is negated so that it can be the initial value of the dP accumulator.
struct SavedStats {
  float lse, minus_delta, lse_lo;

  DEVICE RowStats row_stats() const { return {lse, lse_lo, -minus_delta}; }
};

struct StatsParams {
  const Element* out;
  const float *lse, *lse_lo, *d_lse;  // [batch, heads, q_len]; the last two may be null.
  float* deltas;                      // An output of that shape for the bias's and scale's gradients, or null.
  SavedStats* saved;                  // [batch, heads, q_len]
};

using Chunk = Vector<u32, 4>;

// Computes the statistics of one row of the block; the four lanes of a quad share the work. `d_out(row, chunk)` must be
// rounded as it is in dP = dO V^T, because delta nearly cancels dP.
template <typename LoadDOut>
DEVICE SavedStats compute_stats(const StatsParams& p, const QueryBlock& own, int row, LoadDOut d_out) {
  constexpr int CHUNKS = VALUE_DIM / CHUNK_ELEMENTS;
  const auto out = own.rows<VALUE_DIM>(p.out);
  const bool is_padding = HAS_LENGTHS && own.first_row + row >= own.mask.q_len();
  // Rows past the end read the last row, because a branch would keep the loads of different rows from overlapping.
  row = min(row, out.count - 1);
  const float lse = *own.scalars(p.lse).row(row);
  const float lse_lo = HAS_UNBOUNDED_SCORES ? *own.scalars(p.lse_lo).row(row) : 0;
  const float d_lse = p.d_lse ? *own.scalars(p.d_lse).row(row) : 0;

  float sum = 0;
#pragma unroll 8
  for (int first = 0; first < CHUNKS; first += 4) {
    const int chunk = first + lane_column() / 2;
    if (CHUNKS % 4 != 0 && chunk >= CHUNKS) continue;
    const Chunk a = d_out(row, chunk), b = reinterpret_cast<const Chunk*>(out.row(row))[chunk];
#pragma unroll
    for (int i = 0; i < CHUNK_ELEMENTS; ++i) sum = fmaf(element_of(a.at, i), element_of(b.at, i), sum);
  }
  const RowStats stats =
      RowStats::of(is_padding ? minus_infinity() : lse, lse_lo, quad_sum(sum) - d_lse, HAS_UNBOUNDED_SCORES);
  return {stats.lse, -stats.delta, HAS_UNBOUNDED_SCORES ? stats.lse_lo : 0};
}

DEVICE void save_stats(const StatsParams& p, const QueryBlock& own, int row, const SavedStats& stats) {
  const auto saved = own.scalars(p.saved);
  if (lane_column() != 0 || row >= saved.count) return;
  *saved.row(row) = stats;
  if (p.deltas) *own.scalars(p.deltas).row(row) = -stats.minus_delta;
}

// The statistics of QUERIES queries in shared memory, as one array for each field.
template <int QUERIES>
class StatsTile {
  static constexpr int LSES = 0, MINUS_DELTAS = 4 * QUERIES, LSE_LOS = 8 * QUERIES;

 public:
  static constexpr int BYTES = (HAS_UNBOUNDED_SCORES ? 12 : 8) * QUERIES;

  u32 address;

  // Each thread starts to copy one query's statistics, from `own`. Queries from `rows` on get zeros.
  DEVICE void load(const SavedStats* own, int rows) const {
    static_assert(QUERIES <= THREADS, "there must be a thread for each query");
    if (const int row = thread_index(); row < QUERIES) {
      copy_async<4>(address + 4 * row + LSES, &own->lse, row < rows);
      copy_async<4>(address + 4 * row + MINUS_DELTAS, &own->minus_delta, row < rows);
      if (HAS_UNBOUNDED_SCORES) copy_async<4>(address + 4 * row + LSE_LOS, &own->lse_lo, row < rows);
    }
  }
  DEVICE void store(int row, const SavedStats& stats) const {
    store_shared(address + 4 * row + LSES, stats.lse);
    store_shared(address + 4 * row + MINUS_DELTAS, stats.minus_delta);
    if (HAS_UNBOUNDED_SCORES) store_shared(address + 4 * row + LSE_LOS, stats.lse_lo);
  }

  DEVICE StatsTile from(int query) const { return {address + 4 * query}; }

  // These return the statistics of the query in the lane's row r, or column c, of an accumulator.
  DEVICE SavedStats of_row(int r) const {
    return gather([&](int array) { return load_shared<float>(address + 4 * lane_row() + (array + 32 * r)); });
  }
  DEVICE SavedStats of_column(int c) const {
    return gather([&](int array) {
      return load_shared<Vector<float, 2>>(address + 4 * lane_column() + (array + c / 2 * 32)).at[c % 2];
    });
  }

 private:
  template <typename Load>
  static DEVICE SavedStats gather(Load load) {
    return {load(LSES), load(MINUS_DELTAS), HAS_UNBOUNDED_SCORES ? load(LSE_LOS) : 0};
  }
};
