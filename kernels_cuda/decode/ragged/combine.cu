// The last step of a ragged batch. It merges the partial results of the tokens whose keys were split, and writes the
// results of padding. schedule.cu has listed both.
//
// Constants: CTAS_PER_SM, and those of decode/combine.cuh.
#include "decode/combine.cuh"
#include "decode/ragged/queues.cuh"

struct Params {
  Results results;
  const RaggedHeader* header;
  const Combination* combinations;
  const Span* gaps;
  // If this is not 0, each sequence has so many rows, and its padding counts as queries that see no key.
  FastDivmod padded_q_len;
};

// All the CTAs share each gap.
DEVICE void fill(const Params& p, Span gap) {
  const Results& r = p.results;
  const int first = gap.begin * r.rows, end = gap.end * r.rows;
  const int thread = block_index() * THREADS + thread_index(), threads = block_count() * THREADS;
#pragma unroll 1
  for (int row = first + thread; row < end; row += threads) {
    const int batch = floor_div(floor_div(row, r.heads), p.padded_q_len);
    r.lse[row] = p.padded_q_len.value ? finalize_row(r, batch, row, {minus_infinity(), 0}).lse : minus_infinity();
  }
  constexpr int COLUMNS = 16 / sizeof(Out), VECTORS = ceil_div(PARTIAL_COLUMNS, COLUMNS);
  const float zeros[COLUMNS] = {};
#pragma unroll 1
  for (u64 vector = u64(first) * VECTORS + thread; vector < u64(end) * VECTORS; vector += threads)
    store_columns<VALUE_DIM>(r.out + vector / VECTORS * VALUE_DIM, vector % VECTORS * COLUMNS, zeros);
}

KERNEL(THREADS, CTAS_PER_SM) jaxattn_decode_ragged_combine(PARAMS(Params) p) {
  const int combinations = p.header->combinations, gaps = p.header->gaps;
  const int ctas_each = max(floor_div(block_count(), max(combinations, 1)), 1);
#pragma unroll 1
  for (int share = block_index(); share < combinations * ctas_each; share += block_count()) {
    const int index = floor_div(share, ctas_each);
    combine(p.results, load_constant(p.combinations + index), share - index * ctas_each, ctas_each);
  }
#pragma unroll 1
  for (int i = 0; i < gaps; ++i) fill(p, p.gaps[i]);
}
