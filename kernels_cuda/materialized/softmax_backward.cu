// d_scores = weights * (pull - the row's weighted mean of pull), where pull = d_out value^T + d_weights. See rows.cuh
// for who does what.
//
// Constants: HAS_D_WEIGHTS; WANTS_SCALE (also writes each row's share of the scale's gradient).
#include "materialized/rows.cuh"

struct Params {
  Array query, key, value, weights, d_out, d_weights, d_scores;
  Real* scale_shares;  // [pairs, q_len]
  ScoreOptions scoring;
};

static_assert(OPERANDS_BYTES + (1 + HAS_D_WEIGHTS) * STAGES_BYTES == SHARED_BYTES,
              "the planner counts shared memory differently");

// How the loss changes with each weight.
class Pulls {
 public:
  DEVICE Pulls(const Params& p, const Band& band, Stage stage)
      : p_(p), band_(band), products_(band, p.d_out, p.value, /*alone=*/!WANTS_SCALE), stage_(stage) {}

  // Leaves the block's weights in the stage.
  DEVICE Patch with(int block) {
    const Stage second{stage_.address + STAGES_BYTES};
    sync_warp();
    start_load<32>(stage_, band_.patch_in(Matrix<Element>::of(p_.weights, band_.pair), block));
    if (HAS_D_WEIGHTS) start_load<32>(second, band_.patch_in(Matrix<Element>::of(p_.d_weights, band_.pair), block));
    Patch pulls = products_.with(block);
    finish_loads();
    sync_warp();
    pulls.for_each([&](Real& x, int i) {
      if (HAS_D_WEIGHTS) x += Patch::staged(second, i);
      // A loss such as the entropy has no finite derivative at a hidden key's weight.
      if (Patch::staged(stage_, i) == 0) x = 0;
    });
    return pulls;
  }

 private:
  const Params& p_;
  const Band& band_;
  DotProducts products_;
  Stage stage_;
};

KERNEL(THREADS, 2) jaxattn_materialized_softmax_backward(PARAMS(Params) p) {
  const Band band = Band::of_block(p.scoring);
  const Stage stage = own_stage(shared_base() + OPERANDS_BYTES);
  Pulls pulls(p, band, stage);

  // Rounded weights do not add up to 1. Dividing by their sum keeps each row of the gradient adding up to 0.
  Real mean[2] = {}, total[2] = {};
  for (int block = band.blocks.begin; block < band.blocks.end; ++block) {
    Real added[2] = {}, added_weight[2] = {};
    pulls.with(block).for_each([&](Real x, int i) {
      const Real weight = Patch::staged(stage, i);
      added[Patch::lane_row_of(i)] += weight * x;
      added_weight[Patch::lane_row_of(i)] += weight;
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) mean[r] += added[r], total[r] += added_weight[r];
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Real sum = row_sum(mean[r]), weight = row_sum(total[r]);
    mean[r] = weight == 0 ? 0 : sum / weight;
  }

  const auto d_scores = Matrix<Element>::of(p.d_scores, band.pair);
  Real share[2] = {};
  for (int block = band.blocks.begin; block < band.blocks.end; ++block) {
    Patch patch = pulls.with(block);
    patch.for_each([&](Real& x, int i) {
      const Real weight = Patch::staged(stage, i);
      x = weight == 0 ? 0 : weight * (x - mean[Patch::lane_row_of(i)]);
    });
    patch.store(stage, band.patch_in(d_scores, block));
    if constexpr (WANTS_SCALE) {
      DotProducts(band, p.query, p.key).with(block).for_each([&](Real x, int i) {
        if (patch.at[i] != 0) share[Patch::lane_row_of(i)] += patch.at[i] * x;
      });
    }
  }
  band.clear_unseen(stage, d_scores);

  if constexpr (WANTS_SCALE) {
    const int q_len = p.scoring.mask.q_len;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = band.warp_query() + lane_row() + 8 * r;
      const Real sum = row_sum(share[r]);
      if (lane_column() == 0 && query < q_len) p.scale_shares[i64(band.pair) * q_len + query] = sum;
    }
  }
}
