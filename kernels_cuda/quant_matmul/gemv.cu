// A GEMV that multiplies up to 8 rows of x by a quantised matrix, which it reads once. Nothing is rounded before the
// float32 sums.
//
// A CTA takes ROW_TILES row tiles, each 16 rows of the matrix. K_WARPS consumer warps divide each row tile's steps
// among them (split-K), and the steps arrive through a ring of STAGES stages.
//   Several rows:  PRODUCERS further warps fill each stage with STAGE_STEPS steps of all the row tiles. If the
//                  consumers copied, they would all wait together for the copies to issue, with the arithmetic idle.
//   One row:       there is less arithmetic, and x is too small to be worth sharing. A CTA has one row tile, and each
//                  warp fills a ring of its own with single steps. That is 2 to 5% faster on an H100.
// One barrier in each iteration, STAGE_BARRIER, signals that the oldest stage is full and that the one before it is
// empty. In the epilogue the consumers' sums meet in shared memory, and are added in a fixed order.
//
// With HAS_EXPERTS, each row of the output is a one-row matmul of its own, with the matrix that its id names.
//
// Constants: those of staging.cuh; Element, HAS_EXPERTS, K_WARPS, STAGES, BLOCKS_PER_SM.
#include "common/fast_divmod.cuh"
#include "quant_matmul/one_row.cuh"
#include "quant_matmul/several_rows.cuh"

struct Params {
  const Chunk* x;        // [matmuls, X_ADDENDS, rows, x_chunks]
  const Chunk* weights;  // [matrices, out_features, row_chunks], of which the first quant_chunks hold quants
  Element* out;          // [matmuls, rows, out_features]
  int rows, out_features, steps;
  u32 x_chunks, quant_chunks, row_chunks;
  u32 ctas_per_matrix;
  const int* ids;  // With experts, each matmul's matrix. One out of range gives zeros.
  u32 matrices;
  FastDivmod matmuls_per_x;  // With experts, this many consecutive matmuls have the same x.
};

constexpr int STAGE_BARRIER = 1;
constexpr int CTA_FEATURES = 16 * ROW_TILES, CONSUMERS = ROW_TILES * K_WARPS;
constexpr int RINGS = MAX_ROWS == 1 ? K_WARPS : 1;
static_assert(MAX_ROWS == 1 ? ROW_TILES == 1 && STAGE_STEPS == 1 && PRODUCERS == 0
                            : STAGE_STEPS % K_WARPS == 0 && PRODUCERS > 0,
              "these tiles do not suit this many rows");
static_assert(RINGS * STAGES * Stage::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

DEVICE Stage stage_of(u32 iteration, u32 ring = 0) {
  return {shared_base() + (iteration % STAGES * RINGS + ring) * Stage::BYTES, iteration * RINGS + ring};
}

// ---------------------------------------------------------------- one row

DEVICE Sums copy_and_consume(const Params& p, const Rows& weights, const Rows& x, int k_warp) {
  const auto has_step = [&](int iteration) { return iteration * K_WARPS + k_warp < p.steps; };
  const auto fetch = [&](int iteration) {
    if (has_step(iteration)) {
      stage_of(iteration, k_warp).copy_weights(weights, p.quant_chunks, 0);
      stage_of(iteration, k_warp).copy_x<OneRow>(x, 0);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int iteration = 0; iteration < STAGES - 1; ++iteration) fetch(iteration);

  OneRow gemm;
#pragma unroll 1
  for (int iteration = 0; iteration * K_WARPS < p.steps; ++iteration) {
    wait_copies<STAGES - 2>();
    sync_named(STAGE_BARRIER, THREADS);  // It also makes the warps request neighbouring bytes at the same time.
    fetch(iteration + STAGES - 1);
    const Stage stage = stage_of(iteration, k_warp);
    if (has_step(iteration)) gemm.add_step(stage.load(0, 0), stage.x_buffer(0));
  }
  return gemm.result();
}

// ---------------------------------------------------------------- several rows

DEVICE void produce(const Params& p, const Rows& weights, const Rows& x, int copy_warp) {
  const int iterations = ceil_div(p.steps, STAGE_STEPS);
#pragma unroll 1
  for (int iteration = 0; iteration < iterations + STAGES - 1; ++iteration) {
    if (iteration >= STAGES - 1) {
      wait_copies<STAGES - 2>();
      sync_named(STAGE_BARRIER, THREADS);
    }
    if (iteration < iterations) {
      stage_of(iteration).copy_weights(weights, p.quant_chunks, copy_warp);
      stage_of(iteration).copy_x<SeveralRows>(x, Stage::COPY_WARPS - 1 - copy_warp);
    }
    commit_copies();
  }
}

DEVICE Sums consume(const Params& p, int row_tile, int k_warp) {
  SeveralRows gemm;
#pragma unroll 1
  for (u32 first = 0; first < p.steps; first += K_WARPS) {
    if (first % STAGE_STEPS == 0) sync_named(STAGE_BARRIER, THREADS);
    if (K_WARPS > 1 && first + k_warp >= p.steps) break;
    const Stage stage = stage_of(first / STAGE_STEPS);
    const u32 step = STAGE_STEPS == K_WARPS ? k_warp : first % STAGE_STEPS + k_warp;
    gemm.add_step(stage.load(row_tile, step), stage.x_buffer(step), p.rows);
  }
  return gemm.result();
}

// ---------------------------------------------------------------- the epilogue and the kernel

DEVICE u32 sum_address(int k_warp, int row, int feature) {
  return shared_base() + 4 * ((k_warp * 8 + row) * CTA_FEATURES + feature);
}
DEVICE void round_to(float& result, float x) { result = x; }
DEVICE void round_to(MmaType& result, float x) { result.bits = pack<MmaType>(x, 0); }

// Adds up the sums of the K_WARPS warps, and writes the CTA's `features` columns of the output.
DEVICE void write_out(const Params& p, Element* out, int features) {
#pragma unroll 1
  for (int i = thread_index(); i < p.rows * CTA_FEATURES; i += THREADS) {
    const int row = floor_div(i, CTA_FEATURES), feature = i - row * CTA_FEATURES;
    if (feature >= features) continue;
    float sum = 0;
#pragma unroll
    for (int k_warp = 0; k_warp < K_WARPS; ++k_warp) sum += load_shared<float>(sum_address(k_warp, row, feature));
    round_to(out[u64(row) * p.out_features + feature], sum);
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_quant_matmul_gemv(PARAMS(Params) p) {
  const int lane = lane_index(), warp = warp_uniform(thread_index() / 32);
  const int k_warp = floor_div(warp, ROW_TILES), row_tile = warp - k_warp * ROW_TILES;
  const u64 matmul = block_index() / p.ctas_per_matrix;
  const u64 matrix = HAS_EXPERTS ? u32(load_constant(p.ids + matmul)) : matmul;
  const u64 x_index = HAS_EXPERTS ? floor_div(matmul, p.matmuls_per_x) : matmul;
  const int first = block_index() % p.ctas_per_matrix * CTA_FEATURES;
  const int features = min(p.out_features - first, CTA_FEATURES);
  const int rows = MAX_ROWS == 1 ? 1 : p.rows;
  const Rows weights{p.weights + (matrix * p.out_features + first) * p.row_chunks, features, p.row_chunks};
  const Rows x{p.x + x_index * X_ADDENDS * rows * p.x_chunks, rows, p.x_chunks};

  Sums sums;
  if constexpr (MAX_ROWS == 1) {
    if (!HAS_EXPERTS || matrix < p.matrices) sums = copy_and_consume(p, weights, x, k_warp);
  } else if (warp < CONSUMERS) {
    sums = consume(p, row_tile, k_warp);
  } else {
    produce(p, weights, x, PRODUCERS == 1 ? 0 : warp - CONSUMERS);
  }
  sync_block();
  if (warp < CONSUMERS) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      store_shared(sum_address(k_warp, lane % 4 * 2 + i % 2, 16 * row_tile + i / 2 * 8 + lane / 4), sums.at[i]);
    }
  }
  sync_block();
  write_out(p, p.out + matmul * p.rows * p.out_features + first, features);
}
