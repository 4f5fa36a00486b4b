// The softmax's backward pass. With P the saved `weights`, it writes
//   dS = P * (dP - delta),   dP = dO V^T + d_weights,   delta = rowsum(P * dP) / rowsum(P).
// rows.cuh says how the work is divided.
//
// Constants: HAS_D_WEIGHTS, WANTS_SCALE (the kernel also writes each row's addend of the scale's gradient).
#include "materialized/rows.cuh"

struct Params {
  Array query, key, value, weights, d_out, d_weights, d_scores;
  Real* d_scale_per_row;  // [flat heads, q_len]
  ScoreOptions options;
};

static_assert(OPERANDS_BYTES + (1 + HAS_D_WEIGHTS) * STAGING_BYTES == SHARED_BYTES,
              "the planner counts shared memory differently");

// Computes warp tiles of dP.
class ProbGradients {
 public:
  DEVICE ProbGradients(const Params& p, const QueryBlock& own, StagingTile staging)
      : p_(p), own_(own), gemm_(own, p.d_out, p.value, /*exclusive=*/!WANTS_SCALE), staging_(staging) {}

  // Returns dP for this block of keys, and leaves the matching tile of P in the staging tile.
  DEVICE WarpTile tile_at(int block) {
    const StagingTile d_weights_staging{staging_.address + STAGING_BYTES};
    sync_warp();
    start_load<32>(staging_, own_.warp_tile_in(Matrix<Element>::of(p_.weights, own_.flat_head), block));
    if (HAS_D_WEIGHTS)
      start_load<32>(d_weights_staging, own_.warp_tile_in(Matrix<Element>::of(p_.d_weights, own_.flat_head), block));
    WarpTile d_probs = gemm_.tile_at(block);
    finish_loads();
    sync_warp();
    d_probs.for_each([&](Real& x, int i) {
      if (HAS_D_WEIGHTS) x += WarpTile::staged(d_weights_staging, i);
      // A loss such as the entropy has no finite derivative at a hidden key's probability of 0.
      if (WarpTile::staged(staging_, i) == 0) x = 0;
    });
    return d_probs;
  }

 private:
  const Params& p_;
  const QueryBlock& own_;
  BlockGemm gemm_;
  StagingTile staging_;
};

KERNEL(THREADS, 2) jaxattn_materialized_softmax_backward(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::of_cta(p.options);
  const StagingTile staging = own_staging(shared_base() + OPERANDS_BYTES);
  ProbGradients d_probs(p, own, staging);

  // Rounded probabilities do not add up to 1. Dividing delta by their sum keeps each row of dS adding up to 0.
  Real delta[2] = {}, total[2] = {};
  for (int block = own.blocks.begin; block < own.blocks.end; ++block) {
    Real added[2] = {}, added_prob[2] = {};
    d_probs.tile_at(block).for_each([&](Real x, int i) {
      const Real prob = WarpTile::staged(staging, i);
      added[WarpTile::lane_row_of(i)] += prob * x;
      added_prob[WarpTile::lane_row_of(i)] += prob;
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) delta[r] += added[r], total[r] += added_prob[r];
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Real sum = row_sum(delta[r]), prob_sum = row_sum(total[r]);
    delta[r] = prob_sum == 0 ? 0 : sum / prob_sum;
  }

  const auto d_scores = Matrix<Element>::of(p.d_scores, own.flat_head);
  Real d_scale[2] = {};
  for (int block = own.blocks.begin; block < own.blocks.end; ++block) {
    WarpTile tile = d_probs.tile_at(block);
    tile.for_each([&](Real& x, int i) {
      const Real prob = WarpTile::staged(staging, i);
      x = prob == 0 ? 0 : prob * (x - delta[WarpTile::lane_row_of(i)]);
    });
    tile.store(staging, own.warp_tile_in(d_scores, block));
    if constexpr (WANTS_SCALE) {
      BlockGemm(own, p.query, p.key).tile_at(block).for_each([&](Real x, int i) {
        if (tile.at[i] != 0) d_scale[WarpTile::lane_row_of(i)] += tile.at[i] * x;
      });
    }
  }
  own.clear_unseen(staging, d_scores);

  if constexpr (WANTS_SCALE) {
    const int q_len = p.options.mask.q_len;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = own.warp_query() + lane_row() + 8 * r;
      const Real sum = row_sum(d_scale[r]);
      if (lane_column() == 0 && query < q_len) p.d_scale_per_row[i64(own.flat_head) * q_len + query] = sum;
    }
  }
}
