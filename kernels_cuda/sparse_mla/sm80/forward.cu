// Sparse attention's forward pass with mma.sync. A block takes one tile of heads through its list; see slices.cuh.
//
// A head's scores are spread over all warps. So thread h keeps the reference of head h, and the warps report to it
// through shared memory.
#include "attention/row_stats.cuh"
#include "sparse_mla/sm80/slices.cuh"

struct Params {
  Operands operands;
  Element* out;
  float* lse;
  Lists lists;
  Scale scale;
};

struct Order {
  static constexpr int LOADS = SCORE_SLICES + VALUE_SLICES;
  static DEVICE Load at(int i) { return {i, true, i < SCORE_SLICES}; }
};

class Softmax {
  static constexpr int COLUMNS = Products::LANE_COLUMNS;
  // Rows of one float for each head. Those below are the warps' reports.
  static constexpr int REFERENCES = WARPS, FACTORS = WARPS + 1;

 public:
  // Turns scores into weights, and keeps `out` relative to the same references.
  DEVICE void step(Products& products, Patch (&out)[VALUE_SLICES]) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float peak = over_keys([&](int c) { return fmaxf(products(0, c), products(1, c)); }, larger);
    if (thread_index() < BLOCK_HEADS) {
      const float raised = fmaxf(reference_, peak);
      store_shared(metadata(FACTORS, thread_index()), fast_exp2((reference_ - raised) * LOG2_E));
      store_shared(metadata(REFERENCES, thread_index()), reference_ = raised);
    }
    sync_block();
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const float reference = load_shared<float>(metadata(REFERENCES, head_of(c)));
#pragma unroll
      for (int r = 0; r < 2; ++r) products(r, c) = fast_exp2((products(r, c) - reference) * LOG2_E);
      sums_[c] = fmaf(sums_[c], load_shared<float>(metadata(FACTORS, head_of(c))), products(0, c) + products(1, c));
    }
    rescale(out);
  }

  // Divides `out` by the sums, and writes `lse`.
  DEVICE void finish(Patch (&out)[VALUE_SLICES], float* lse, int heads) const {
    const float sum = over_keys([&](int c) { return sums_[c]; }, [](float a, float b) { return a + b; });
    if (thread_index() < BLOCK_HEADS)
      store_shared(metadata(FACTORS, thread_index()), sum == 0 ? 0 : fast_reciprocal(sum));
    if (thread_index() < heads) lse[thread_index()] = fmaf(fast_log2(sum), LN_2, reference_);
    sync_block();
    rescale(out);
  }

 private:
  static DEVICE u32 metadata(int row, int head) { return shared_base() + NOTES_AT + (row * BLOCK_HEADS + head) * 4; }

  // Joins all threads' value(c) by head, and returns that of head h in thread h.
  template <typename Value, typename Join>
  static DEVICE float over_keys(Value value, Join join) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      float x = value(c);
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) x = join(x, shuffle_xor(x, distance));
      if (lane_row() == 0) store_shared(metadata(warp_index(), head_of(c)), x);
    }
    sync_block();
    if (thread_index() >= BLOCK_HEADS) return 0;
    float x = load_shared<float>(metadata(0, thread_index()));
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) x = join(x, load_shared<float>(metadata(warp, thread_index())));
    return x;
  }

  static DEVICE void rescale(Patch (&out)[VALUE_SLICES]) {
    const u32 own = metadata(FACTORS, patch_row() + lane_row());
    const float factors[2] = {load_shared<float>(own), load_shared<float>(own + 8 * 4)};
#pragma unroll
    for (int i = 0; i < VALUE_SLICES; ++i) out[i].for_each([&](float& x, int r, int) { x *= factors[r]; });
  }

  float reference_ = NO_MAX;
  float sums_[COLUMNS] = {};  // Over the lane's own keys.
};

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_sparse_mla_sm80_forward(PARAMS(Params) p) {
  const HeadTile tile = HeadTile::at(p.lists, block_index());
  const float scale = scale_of(p.scale, tile);
  SliceStream<Order> stream(p.operands, nullptr, tile);
  Patch out[VALUE_SLICES] = {};
  Softmax softmax;
#pragma unroll 1
  for (int key = 0; key < tile.count; key += BLOCK_KV) {
    Products products = multiply(stream, SCORE_SLICES);
    to_scores(products, scale, tile.count - key);
    softmax.step(products, out);
    publish(Weights::of(products));
    mix(stream, out);
  }
  softmax.finish(out, p.lse + tile.first_head, tile.heads);
#pragma unroll
  for (int i = 0; i < VALUE_SLICES; ++i) {
    tile.store<VALUE_DIM>(p.out, patch_row(), i * SLICE + patch_column(), out[i].at[0]);
  }
}
