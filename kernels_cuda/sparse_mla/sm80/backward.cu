// Sparse attention's backward pass with mma.sync. A block takes one tile of heads through its list; see slices.cuh.
//
// dQ stays in registers. A warp has P^T and dS^T of its own 16 keys, so it makes their dK and dV, a slice at a time,
// and adds them to the sums at once. The sums hold the key's slices, the rotary ones and, unless KEY_IS_VALUE, the
// value's.
#include "sparse_mla/gradients.cuh"
#include "sparse_mla/sm80/slices.cuh"

struct Params {
  Operands operands;
  Gradients gradients;
  Lists lists;
  Scale scale;
};

constexpr int SLICES = SCORE_SLICES + VALUE_SLICES;
static_assert(SUM_WIDTH == SLICE * (KEY_IS_VALUE ? SCORE_SLICES : SLICES), "the planner counts differently");

// S and dP; then dK and dV, in turns where they are one sum; then dQ.
struct Order {
  static constexpr int LOADS = 2 * SLICES + SCORE_SLICES;
  static DEVICE Load at(int i) {
    if (i < SLICES) return {i, true, true};
    if (i >= 2 * SLICES) return {i - 2 * SLICES, true, false};
    const int n = i - SLICES;
    return {!KEY_IS_VALUE ? n : n < 2 * KEY_SLICES ? (n >> 1) + (n & 1) * SCORE_SLICES : n - KEY_SLICES, false, true};
  }
};

// The scale follows the heads' terms in shared memory, for want of a register.
constexpr int SCALE_AT = NOTES_AT + BLOCK_HEADS * sizeof(HeadTerms);
DEVICE float scale() { return load_shared<float>(shared_base() + SCALE_AT); }
DEVICE HeadTerms terms_of(int c) {
  return load_shared<HeadTerms>(shared_base() + NOTES_AT + head_of(c) * sizeof(HeadTerms));
}

DEVICE void add_key_gradients(SliceStream<Order>& stream, const KeySums& sums, const Weights& weights,
                              const Weights& d_scores) {
#pragma unroll 1
  for (int slice = 0; slice < SUM_WIDTH / SLICE; ++slice) {
    Accumulator<16, SLICE> gradient{};
    if (slice < SCORE_SLICES) {
      mma(gradient, d_scores, stream.next<false, true>().heads);
      gradient.for_each([&](float& x, int, int) { x *= scale(); });
    }
    if (KEY_IS_VALUE ? slice < KEY_SLICES : slice >= SCORE_SLICES) {
      mma(gradient, weights, stream.next<false, true>().heads);
    }
    sums.add(slice * SLICE, gradient.at[0]);
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_sparse_mla_sm80_backward(PARAMS(Params) p) {
  const HeadTile tile = HeadTile::at(p.lists, block_index());
  SliceStream<Order> stream(p.operands, p.gradients.d_out, tile);
  write_head_terms(p.gradients, tile, shared_base() + NOTES_AT);
  if (thread_index() == 0) store_shared(shared_base() + SCALE_AT, scale_of(p.scale, tile));

  Patch d_query[SCORE_SLICES] = {};
#pragma unroll 1
  for (int key = 0; key < tile.count; key += BLOCK_KV) {
    Products products = multiply(stream, SCORE_SLICES);
    to_scores(products, scale(), tile.count - key);
    products.for_each([&](float& x, int, int c) { x = fast_exp2(fmaf(x, LOG2_E, -terms_of(c).reference)); });
    const Weights weights = Weights::of(products);

    products = multiply(stream, VALUE_SLICES);
    products.for_each([&](float& x, int r, int c) { x = weights(r, c) * (x - terms_of(c).delta); });
    const Weights d_scores = Weights::of(products);
    publish(d_scores);

    add_key_gradients(stream, KeySums(p.gradients.sums, tile.rows + key + 16 * warp_index()), weights, d_scores);
    mix(stream, d_query);
  }

  // The gradient of a traced scale is the product of Q with dQ as it is before scaling. So that is left to the host.
  const HeadTile done = HeadTile::at(p.lists, opaque(block_index()));
  const float factor = p.scale.per_item ? 1.f : p.scale.value;
#pragma unroll
  for (int i = 0; i < SCORE_SLICES; ++i) {
    const int column = (i < KEY_SLICES ? i : i - KEY_SLICES) * SLICE + patch_column();
    if (i < KEY_SLICES) {
      done.store<HEAD_DIM>(p.gradients.d_query, patch_row(), column, d_query[i].at[0], factor);
    } else {
      done.store<ROTARY_DIM>(p.gradients.d_query_pe, patch_row(), column, d_query[i].at[0], factor);
    }
  }
}
