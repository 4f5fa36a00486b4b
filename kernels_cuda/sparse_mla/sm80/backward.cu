// Sparse MLA's backward pass with mma.sync. A CTA takes one tile of heads through its list of keys; see slices.cuh.
//
// dQ stays in registers. A warp has P^T and dS^T of its own 16 keys, so it computes their dK and dV, a slice at a time,
// and adds them to the atomic sums at once. The sums hold the key's slices, the rotary ones and, unless KEY_IS_VALUE,
// the value's.
#include "sparse_mla/gradients.cuh"
#include "sparse_mla/sm80/slices.cuh"

struct Params {
  Operands operands;
  Gradients gradients;
  IndexLists lists;
  Scale scale;
};

constexpr int SLICES = SCORE_SLICES + VALUE_SLICES;
static_assert(SUM_WIDTH == SLICE * (KEY_IS_VALUE ? SCORE_SLICES : SLICES), "the planner counts differently");

// The slices for S and dP come first; then those for dK and dV, alternating if they share one sum; then those for dQ.
struct LoadOrder {
  static constexpr int LOADS = 2 * SLICES + SCORE_SLICES;
  static DEVICE Load at(int i) {
    if (i < SLICES) return {i, true, true};
    if (i >= 2 * SLICES) return {i - 2 * SLICES, true, false};
    const int n = i - SLICES;
    return {!KEY_IS_VALUE ? n : n < 2 * KEY_SLICES ? (n >> 1) + (n & 1) * SCORE_SLICES : n - KEY_SLICES, false, true};
  }
};

// The scale lives in shared memory, after the heads' statistics, because there is no register for it.
constexpr int SCALE_AT = STATS_AT + BLOCK_HEADS * sizeof(HeadStats);
DEVICE float scale() { return load_shared<float>(shared_base() + SCALE_AT); }
DEVICE HeadStats stats_of(int c) {
  return load_shared<HeadStats>(shared_base() + STATS_AT + head_of(c) * sizeof(HeadStats));
}

DEVICE void add_key_gradients(SliceStream<LoadOrder>& stream, const DkvSums& sums, const ScoreOperand& probs,
                              const ScoreOperand& d_scores) {
#pragma unroll 1
  for (int slice = 0; slice < SUM_WIDTH / SLICE; ++slice) {
    Accumulator<16, SLICE> gradient{};
    if (slice < SCORE_SLICES) {
      mma(gradient, d_scores, stream.next<false, true>().heads);
      gradient.for_each([&](float& x, int, int) { x *= scale(); });
    }
    if (KEY_IS_VALUE ? slice < KEY_SLICES : slice >= SCORE_SLICES) {
      mma(gradient, probs, stream.next<false, true>().heads);
    }
    sums.add(slice * SLICE, gradient.at[0]);
  }
}

KERNEL(THREADS, CTAS_PER_SM) jaxattn_sparse_mla_sm80_backward(PARAMS(Params) p) {
  const HeadTile tile = HeadTile::at(p.lists, block_index());
  SliceStream<LoadOrder> stream(p.operands, p.gradients.d_out, tile);
  write_head_stats(p.gradients, tile, shared_base() + STATS_AT);
  if (thread_index() == 0) store_shared(shared_base() + SCALE_AT, scale_of(p.scale, tile));

  WarpTile d_query[SCORE_SLICES] = {};
#pragma unroll 1
  for (int key = 0; key < tile.count; key += BLOCK_KV) {
    ScoreFragment s = score_gemm(stream, SCORE_SLICES);
    scale_and_mask(s, scale(), tile.count - key);
    s.for_each([&](float& x, int, int c) { x = fast_exp2(fmaf(x, LOG2_E, -stats_of(c).lse)); });
    const ScoreOperand probs = ScoreOperand::of(s);

    s = score_gemm(stream, VALUE_SLICES);
    s.for_each([&](float& x, int r, int c) { x = probs(r, c) * (x - stats_of(c).delta); });
    const ScoreOperand d_scores = ScoreOperand::of(s);
    store_scores(d_scores);

    add_key_gradients(stream, DkvSums(p.gradients.sums, tile.rows + key + 16 * warp_index()), probs, d_scores);
    output_gemm(stream, d_query);
  }

  // The gradient of a traced scale is the dot product of Q with the unscaled dQ, so the host applies such a scale.
  const HeadTile done = HeadTile::at(p.lists, opaque(block_index()));
  const float factor = p.scale.per_sequence ? 1.f : p.scale.value;
#pragma unroll
  for (int i = 0; i < SCORE_SLICES; ++i) {
    const int column = (i < KEY_SLICES ? i : i - KEY_SLICES) * SLICE + warp_tile_column();
    if (i < KEY_SLICES) {
      done.store<HEAD_DIM>(p.gradients.d_query, warp_tile_row(), column, d_query[i].at[0], factor);
    } else {
      done.store<ROTARY_DIM>(p.gradients.d_query_pe, warp_tile_row(), column, d_query[i].at[0], factor);
    }
  }
}
