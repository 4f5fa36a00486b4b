// Sparse MLA's forward pass with mma.sync. A CTA takes one tile of heads through its list of keys; see slices.cuh.
//
// A head's scores are spread over all warps. So thread h keeps the row max of head h, and the warps report to it
// through shared memory.
#include "attention/row_stats.cuh"
#include "sparse_mla/sm80/slices.cuh"

struct Params {
  Operands operands;
  Element* out;
  float* lse;
  IndexLists lists;
  Scale scale;
};

struct LoadOrder {
  static constexpr int LOADS = SCORE_SLICES + VALUE_SLICES;
  static DEVICE Load at(int i) { return {i, true, i < SCORE_SLICES}; }
};

class Softmax {
  static constexpr int COLUMNS = ScoreFragment::LANE_COLUMNS;
  // The statistics in shared memory are rows of one float per head: a row for each warp's reports, then these two.
  static constexpr int ROW_MAXES = WARPS, FACTORS = WARPS + 1;

 public:
  // Runs one step of the online softmax: turns scores into probabilities, and rescales `out` to the new row maxima.
  DEVICE void step(ScoreFragment& s, WarpTile (&out)[VALUE_SLICES]) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float block_max = reduce_over_keys([&](int c) { return fmaxf(s(0, c), s(1, c)); }, larger);
    if (thread_index() < BLOCK_HEADS) {
      const float new_max = fmaxf(row_max_, block_max);
      store_shared(stats_at(FACTORS, thread_index()), fast_exp2((row_max_ - new_max) * LOG2_E));
      store_shared(stats_at(ROW_MAXES, thread_index()), row_max_ = new_max);
    }
    sync_block();
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const float row_max = load_shared<float>(stats_at(ROW_MAXES, head_of(c)));
#pragma unroll
      for (int r = 0; r < 2; ++r) s(r, c) = fast_exp2((s(r, c) - row_max) * LOG2_E);
      sums_[c] = fmaf(sums_[c], load_shared<float>(stats_at(FACTORS, head_of(c))), s(0, c) + s(1, c));
    }
    rescale(out);
  }

  // Divides `out` by the sums, and writes `lse`.
  DEVICE void finish(WarpTile (&out)[VALUE_SLICES], float* lse, int heads) const {
    const float sum = reduce_over_keys([&](int c) { return sums_[c]; }, [](float a, float b) { return a + b; });
    if (thread_index() < BLOCK_HEADS)
      store_shared(stats_at(FACTORS, thread_index()), sum == 0 ? 0 : fast_reciprocal(sum));
    if (thread_index() < heads) lse[thread_index()] = fmaf(fast_log2(sum), LN_2, row_max_);
    sync_block();
    rescale(out);
  }

 private:
  static DEVICE u32 stats_at(int row, int head) { return shared_base() + STATS_AT + (row * BLOCK_HEADS + head) * 4; }

  // Reduces all threads' value(c) by head, and returns the result for head h in thread h.
  template <typename Value, typename Reduce>
  static DEVICE float reduce_over_keys(Value value, Reduce reduce) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      float x = value(c);
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) x = reduce(x, shuffle_xor(x, distance));
      if (lane_row() == 0) store_shared(stats_at(warp_index(), head_of(c)), x);
    }
    sync_block();
    if (thread_index() >= BLOCK_HEADS) return 0;
    float x = load_shared<float>(stats_at(0, thread_index()));
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) x = reduce(x, load_shared<float>(stats_at(warp, thread_index())));
    return x;
  }

  static DEVICE void rescale(WarpTile (&out)[VALUE_SLICES]) {
    const u32 own = stats_at(FACTORS, warp_tile_row() + lane_row());
    const float factors[2] = {load_shared<float>(own), load_shared<float>(own + 8 * 4)};
#pragma unroll
    for (int i = 0; i < VALUE_SLICES; ++i) out[i].for_each([&](float& x, int r, int) { x *= factors[r]; });
  }

  float row_max_ = NO_MAX;
  float sums_[COLUMNS] = {};  // The sums cover only the lane's own keys.
};

KERNEL(THREADS, CTAS_PER_SM) jaxattn_sparse_mla_sm80_forward(PARAMS(Params) p) {
  const HeadTile tile = HeadTile::at(p.lists, block_index());
  const float scale = scale_of(p.scale, tile);
  SliceStream<LoadOrder> stream(p.operands, nullptr, tile);
  WarpTile out[VALUE_SLICES] = {};
  Softmax softmax;
#pragma unroll 1
  for (int key = 0; key < tile.count; key += BLOCK_KV) {
    ScoreFragment s = score_gemm(stream, SCORE_SLICES);
    scale_and_mask(s, scale, tile.count - key);
    softmax.step(s, out);
    store_scores(ScoreOperand::of(s));
    output_gemm(stream, out);
  }
  softmax.finish(out, p.lse + tile.first_head, tile.heads);
#pragma unroll
  for (int i = 0; i < VALUE_SLICES; ++i) {
    tile.store<VALUE_DIM>(p.out, warp_tile_row(), i * SLICE + warp_tile_column(), out[i].at[0]);
  }
}
