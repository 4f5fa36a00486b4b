// One gradient of attention for wide heads, where one is all that the registers hold. panels.cuh says how the work is
// divided. The backward pass launches the kernel three times:
//
//   gradient   KV_IS_RESIDENT   MIXES_WEIGHTS   products
//   dQ         no           no              S, dP, dS K; it comes first, and saves each row's terms
//   dK         yes          no              S^T, dP^T, dS^T Q
//   dV         yes          yes             S^T, P^T dO
#include "attention/sm80_large_head/panels.cuh"

struct Params {
  Operands operands;
  Element* gradient;
  float* gradient_parts;  // Written instead if there are several parts.
  TermsParams terms;      // For dQ.
  WorkParams work;
};

using Terms = TermsTile<BLOCK_Q>;

// Each quad takes one query. The first panel's barrier comes before any use.
DEVICE void prepare(const Params& p, const QueryBlock& own, Terms tile) {
  static_assert(KV_IS_RESIDENT || THREADS == 4 * BLOCK_Q);
  const int own_query = floor_div(thread_index(), 4);
  const SavedTerms terms = compute_terms(p.terms, own, own_query, [&](int row, int chunk) {
    Chunk x = reinterpret_cast<const Chunk*>(own.rows<VALUE_DIM>(p.operands.resident_value).row(row))[chunk];
#pragma unroll
    for (int i = 0; i < 4; ++i) x.at[i] = IS_TF32 ? round_tf32(float_of(x.at[i])) : x.at[i];
    return x;
  });
  save_terms(p.terms, own, own_query, terms);
  if (lane_column() == 0) tile.store(own_query, terms);
}

template <typename Own>
DEVICE void run(const Params& p) {
  using Stream = Panels<Own, !MIXES_WEIGHTS>;
  static_assert(Stream::BYTES + Terms::BYTES == SHARED_BYTES, "the planner counts shared memory differently");
  const Own own = Own::own(p.work);
  const Warp warp = Warp::own();
  Walk walk = own.walk();
  Stream panels(p.operands, own, walk, warp);

  const Terms tile{shared_base() + Stream::BYTES};
  if constexpr (is_same<Own, QueryBlock>) prepare(p, own, tile);
  const auto terms = [&](int r, int c) {
    return KV_IS_RESIDENT ? tile.from(warp.column()).of_column(c) : tile.from(warp.row()).of_row(r);
  };

  Result gradient{warp.member};
  for (; !walk.done(); walk.advance()) {
    Patch patch = patch_at(own, walk, warp);
    patch.load_bias();
    Products factors = panels.template multiply<false>();
    Products mixed = patch.weigh(factors, [&](int r, int c) { return terms(r, c).row_terms(); });
    if constexpr (!MIXES_WEIGHTS) {
      mixed = panels.template multiply<true>();
      mixed.for_each(
          [&](float& x, int r, int c) { x = factors(r, c) * (patch.dropped(x, r, c) + terms(r, c).minus_delta); });
    }
    panels.mix(gradient, mixed);
  }

  const Own done = Own::own(p.work);
  const float scale = MIXES_WEIGHTS ? 1.f : Scores::scale_of(p.work.scores, done.batch);
  gradient.for_each([&](float& x, int, int) { x *= scale; });
  if constexpr (is_same<Own, QueryBlock>) {
    check_each_for_repair(p.work.scores.repair_flag, gradient);
    gradient.store(done.template rows<MIXED_DIM>(p.gradient).from(warp.row()));
  } else {
    done.template store<MIXED_DIM>(gradient, warp.row(), p.gradient, p.gradient_parts);
  }
}

KERNEL(THREADS, 1) jaxattn_attention_sm80_large_head_backward(PARAMS(Params) p) {
  if constexpr (KV_IS_RESIDENT) {
    run<KeyBlock>(p);
  } else {
    run<QueryBlock>(p);
  }
}
