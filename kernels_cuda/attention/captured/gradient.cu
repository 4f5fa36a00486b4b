// Computes the gradients of the arrays that a score_mod captures, with mma.sync, for both families. It needs only the
// forward pass's results, so it is independent of the backward kernels.
//
// Work is divided as in attention/sm80/forward.cu: a CTA has BLOCK_Q queries of one head, a warp WARP_ROWS of them, and
// the keys stream past. Each step recomputes S and dP (gemms.cuh, which has all the CTA's barriers), forms
//   dS = P * (dP - delta)
// in float32, and adds it to the gradients (read_sums.cuh). round_sums.cu follows.
//
// Constants: KEEPS_QUERIES, BLOCKS_PER_SM, and those of gemms.cuh and read_sums.cuh.
#include "attention/captured/gemms.cuh"
#include "attention/captured/read_sums.cuh"
#include "attention/sm80/saved_stats.cuh"

struct Params {
  Operands operands;
  StatsParams stats;
  CapturedSums captured;
  WorkParams work;
};

using WarpSums = ReadSums<WARP_ROWS, BLOCK_KV, false>;
constexpr int ROW_TILES = ScoreAccumulator::ROW_TILES, SCORES = BLOCK_KV / 2;

DEVICE RowStats row_stats_of(const Params& p, const QueryBlock& own, int row) {
  const auto d_out = [&](int row, int chunk) {
    Chunk x = reinterpret_cast<const Chunk*>(own.rows<VALUE_DIM>(p.operands.d_out).row(row))[chunk];
    if constexpr (IS_TF32) {
      for (u32& word : x.at) word = round_tf32(float_of(word));
    }
    return x;
  };
  return compute_stats(p.stats, own, row, d_out).row_stats();
}

template <typename Gemms>
DEVICE void run(const Params& p) {
  static_assert(Gemms::BYTES + THREADS / 32 * WarpSums::BYTES == SHARED_BYTES,
                "the planner counts shared memory differently");
  const QueryBlock own = QueryBlock::own(p.work);
  const BlockList block_list = own.block_list();
  if (block_list.indices.empty()) return;
  Gemms gemms(p.operands, own);
  const Scores scores = own.scores(own.head);
  const int warp = warp_uniform(thread_index() / 32), warp_row = warp * WARP_ROWS;
  RowStats stats[ScoreAccumulator::LANE_ROWS];
#pragma unroll
  for (int r = 0; r < ScoreAccumulator::LANE_ROWS; ++r) stats[r] = row_stats_of(p, own, warp_row + lane_row() + 8 * r);
  gemms.await_resident();

  const int first_query = own.first_row + warp_row;
  const u32 strip = shared_base() + Gemms::BYTES + warp * WarpSums::BYTES;
  WarpSums sums;
#pragma unroll 1
  for (int index = block_list.indices.begin; index < block_list.indices.end; ++index) {
    const BlockEntry entry = gemms.entry(index);
    const int first_key = entry.block * BLOCK_KV;
    const auto origin = [&](int m) { return FragmentOrigin<false>{first_query + 16 * m, first_key}; };
    BiasFragment<SCORES, false> bias[ROW_TILES];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) scores.load_bias(bias[m], origin(m));

    ScoreAccumulator qk{}, ds{};
    gemms.scores(qk, index, warp_row);
    ScoreAccumulator probs = qk;
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      float unused[SCORES];
      scores.recompute_probs<false>(probs.at[m], unused, bias[m], origin(m), entry.kind,
                                    [&](int i) { return stats[2 * m + i / 2 % 2]; });
#pragma unroll
      for (int i = 0; i < SCORES; ++i) {  // A row that is NaN must not spoil the pairs that its bias hides.
        if (HAS_BIAS && bias[m].at(i) == minus_infinity()) probs.at[m][i] = 0.f;
      }
    }

    gemms.d_probs(ds, index, warp_row);
    ds.for_each([&](float& x, int r, int c) {
      const int i = ScoreAccumulator::index(r, c);
      const float dp = scores.dropped(x, origin(r / 2).query(i), origin(r / 2).key(i));
      x = probs(r, c) != 0.f ? probs(r, c) * (dp - stats[r].delta) : 0.f;  // A hidden pair's dP may be NaN.
    });
    const bool continues =
        index + 1 < block_list.indices.end && block_list.at(p.work.block_lists, index + 1).block == entry.block + 1;
    const auto score = [&](int r, int c) {
      float unused;
      return scores.capped(qk(r, c), unused);
    };
    sums.add(
        {p.captured, scores, own.batch, first_query, first_key, strip, true, continues},
        [&](int r, int c) { return ds(r, c); }, score);
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_captured_gradient(PARAMS(Params) p) {
  if constexpr (KEEPS_QUERIES) {
    run<ResidentGemms>(p);
  } else {
    run<PanelGemms>(p);
  }
}
