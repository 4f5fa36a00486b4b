// Each query's RowStats. The kernel for dQ works them out, and saves them for the kernels that hold keys.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/sm80/work.cuh"

struct SavedTerms {
  float reference, minus_delta, rest;

  DEVICE RowStats row_terms() const { return {reference, rest, -minus_delta}; }
};

struct TermsParams {
  const Element* out;
  const float *lse, *lse_lo, *d_lse;  // [batch, heads, q_len]; the last two may be null.
  float* deltas;                      // Likewise.
  SavedTerms* saved;                  // Laid out as `lse`.
};

using Chunk = Vector<u32, 4>;

// The lanes of a quad share the work on one row of the block. `d_out(row, chunk)` must be rounded as it is in dO V^T,
// with which delta nearly cancels.
template <typename Cotangents>
DEVICE SavedTerms compute_terms(const TermsParams& p, const QueryBlock& own, int row, Cotangents d_out) {
  constexpr int CHUNKS = VALUE_DIM / CHUNK_ELEMENTS;
  const auto out = own.rows<VALUE_DIM>(p.out);
  const bool is_padding = HAS_LENGTHS && own.first_row + row >= own.mask.q_len();
  // Any row will do past the last. A branch would keep the rows' loads from overlapping.
  row = min(row, out.count - 1);
  const float lse = *own.scalars(p.lse).row(row);
  const float rest = HAS_UNBOUNDED_SCORES ? *own.scalars(p.lse_lo).row(row) : 0;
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
  const RowStats terms =
      RowStats::of(is_padding ? minus_infinity() : lse, rest, quad_sum(sum) - d_lse, HAS_UNBOUNDED_SCORES);
  return {terms.lse, -terms.delta, HAS_UNBOUNDED_SCORES ? terms.lse_lo : 0};
}

DEVICE void save_terms(const TermsParams& p, const QueryBlock& own, int row, const SavedTerms& terms) {
  const auto saved = own.scalars(p.saved);
  if (lane_column() != 0 || row >= saved.count) return;
  *saved.row(row) = terms;
  if (p.deltas) *own.scalars(p.deltas).row(row) = -terms.minus_delta;
}

// The terms of QUERIES queries in shared memory, as one array for each term.
template <int QUERIES>
class TermsTile {
  static constexpr int REFERENCES = 0, MINUS_DELTAS = 4 * QUERIES, RESTS = 8 * QUERIES;

 public:
  static constexpr int BYTES = (HAS_UNBOUNDED_SCORES ? 12 : 8) * QUERIES;

  u32 address;

  // Each thread starts to copy those of one query, from `own`. If there are only `rows`, zeros follow.
  DEVICE void load(const SavedTerms* own, int rows) const {
    static_assert(QUERIES <= THREADS, "there must be a thread for each query");
    if (const int row = thread_index(); row < QUERIES) {
      copy_async<4>(address + 4 * row + REFERENCES, &own->reference, row < rows);
      copy_async<4>(address + 4 * row + MINUS_DELTAS, &own->minus_delta, row < rows);
      if (HAS_UNBOUNDED_SCORES) copy_async<4>(address + 4 * row + RESTS, &own->rest, row < rows);
    }
  }
  DEVICE void store(int row, const SavedTerms& terms) const {
    store_shared(address + 4 * row + REFERENCES, terms.reference);
    store_shared(address + 4 * row + MINUS_DELTAS, terms.minus_delta);
    if (HAS_UNBOUNDED_SCORES) store_shared(address + 4 * row + RESTS, terms.rest);
  }

  DEVICE TermsTile from(int query) const { return {address + 4 * query}; }

  // Of the query in the lane's row r, or in its column c, of an accumulator.
  DEVICE SavedTerms of_row(int r) const {
    return gather([&](int array) { return load_shared<float>(address + 4 * lane_row() + (array + 32 * r)); });
  }
  DEVICE SavedTerms of_column(int c) const {
    return gather([&](int array) {
      return load_shared<Vector<float, 2>>(address + 4 * lane_column() + (array + c / 2 * 32)).at[c % 2];
    });
  }

 private:
  template <typename Load>
  static DEVICE SavedTerms gather(Load load) {
    return {load(REFERENCES), load(MINUS_DELTAS), HAS_UNBOUNDED_SCORES ? load(RESTS) : 0};
  }
};
