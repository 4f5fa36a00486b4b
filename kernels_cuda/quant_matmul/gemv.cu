// Multiplies up to 8 rows of x by a quantised matrix, which it reads once. Nothing is rounded before the float32 sums.
//
// A block takes STRIPS strips of 16 rows of the matrix. DEPTH_WARPS consumer warps share each strip's steps, which come
// through a ring of STAGES stages.
//   Several rows:  PRODUCERS further warps fill each stage with a run of steps, for all the strips. Were the consumers
//                  to copy, they would all wait together for the copies to issue, with the arithmetic idle.
//   One row:       there is less arithmetic, and x is too small to be worth sharing. A block has one strip, and each
//                  warp fills a ring of its own with single steps. That is 2 to 5% faster on an H100.
// One barrier a round, NEXT_ROUND, says that the oldest stage is full and that the one before it is free. At the end
// the consumers' sums meet in shared memory, and are added in a fixed order.
//
// Constants: those of staging.cuh; Element, DEPTH_WARPS, STAGES, BLOCKS_PER_SM.
#include "quant_matmul/one_row.cuh"
#include "quant_matmul/several_rows.cuh"

struct Params {
  const Chunk* x;        // [matrices, TERMS, rows, x_chunks]
  const Chunk* weights;  // [matrices, out_features, row_chunks], of which the first quant_chunks hold quants
  Element* out;          // [matrices, rows, out_features]
  int rows, out_features, steps;
  u32 x_chunks, quant_chunks, row_chunks;
  u32 blocks_per_matrix;
};

constexpr int NEXT_ROUND = 1;
constexpr int BLOCK_FEATURES = 16 * STRIPS, CONSUMERS = STRIPS * DEPTH_WARPS;
constexpr int RINGS = MAX_ROWS == 1 ? DEPTH_WARPS : 1;
static_assert(MAX_ROWS == 1 ? STRIPS == 1 && RUN == 1 && PRODUCERS == 0 : RUN % DEPTH_WARPS == 0 && PRODUCERS > 0,
              "these tiles do not suit this many rows");
static_assert(RINGS * STAGES * Stage::BYTES == SHARED_BYTES, "the host sizes shared memory differently");

DEVICE Stage stage_of(u32 round, u32 ring = 0) {
  return {shared_base() + (round % STAGES * RINGS + ring) * Stage::BYTES, round * RINGS + ring};
}

// ---------------------------------------------------------------- one row

DEVICE Sums copy_and_consume(const Params& p, const Rows& weights, const Rows& x, int depth) {
  const auto has_step = [&](int round) { return round * DEPTH_WARPS + depth < p.steps; };
  const auto fetch = [&](int round) {
    if (has_step(round)) {
      stage_of(round, depth).copy_weights(weights, p.quant_chunks, 0);
      stage_of(round, depth).copy_x<OneRow>(x, 0);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int round = 0; round < STAGES - 1; ++round) fetch(round);

  OneRow product;
#pragma unroll 1
  for (int round = 0; round * DEPTH_WARPS < p.steps; ++round) {
    wait_copies<STAGES - 2>();
    sync_named(NEXT_ROUND, THREADS);  // Also makes the warps ask for neighbouring bytes at the same time.
    fetch(round + STAGES - 1);
    const Stage stage = stage_of(round, depth);
    if (has_step(round)) product.add_step(stage.load(0, 0), stage.x_buffer(0));
  }
  return product.result();
}

// ---------------------------------------------------------------- several rows

DEVICE void produce(const Params& p, const Rows& weights, const Rows& x, int share) {
  const int rounds = ceil_div(p.steps, RUN);
#pragma unroll 1
  for (int round = 0; round < rounds + STAGES - 1; ++round) {
    if (round >= STAGES - 1) {
      wait_copies<STAGES - 2>();
      sync_named(NEXT_ROUND, THREADS);
    }
    if (round < rounds) {
      stage_of(round).copy_weights(weights, p.quant_chunks, share);
      stage_of(round).copy_x<SeveralRows>(x, Stage::SHARES - 1 - share);
    }
    commit_copies();
  }
}

DEVICE Sums consume(const Params& p, int strip, int depth) {
  SeveralRows product;
#pragma unroll 1
  for (u32 first = 0; first < p.steps; first += DEPTH_WARPS) {
    if (first % RUN == 0) sync_named(NEXT_ROUND, THREADS);
    if (DEPTH_WARPS > 1 && first + depth >= p.steps) break;
    const Stage stage = stage_of(first / RUN);
    const u32 step = RUN == DEPTH_WARPS ? depth : first % RUN + depth;
    product.add_step(stage.load(strip, step), stage.x_buffer(step), p.rows);
  }
  return product.result();
}

// ---------------------------------------------------------------- the block

DEVICE u32 sum_address(int depth, int row, int feature) {
  return shared_base() + 4 * ((depth * 8 + row) * BLOCK_FEATURES + feature);
}
DEVICE void round_to(float& result, float x) { result = x; }
DEVICE void round_to(Operand& result, float x) { result.bits = pack<Operand>(x, 0); }

// Adds up the depths.
DEVICE void write_out(const Params& p, Element* out, int features) {
#pragma unroll 1
  for (int i = thread_index(); i < p.rows * BLOCK_FEATURES; i += THREADS) {
    const int row = floor_div(i, BLOCK_FEATURES), feature = i - row * BLOCK_FEATURES;
    if (feature >= features) continue;
    float sum = 0;
#pragma unroll
    for (int depth = 0; depth < DEPTH_WARPS; ++depth) sum += load_shared<float>(sum_address(depth, row, feature));
    round_to(out[u64(row) * p.out_features + feature], sum);
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_quant_matmul_gemv(PARAMS(Params) p) {
  const int lane = lane_index(), warp = warp_uniform(thread_index() / 32);
  const int depth = floor_div(warp, STRIPS), strip = warp - depth * STRIPS;
  const u64 matrix = block_index() / p.blocks_per_matrix;
  const int first = block_index() % p.blocks_per_matrix * BLOCK_FEATURES;
  const int features = min(p.out_features - first, BLOCK_FEATURES);
  const int rows = MAX_ROWS == 1 ? 1 : p.rows;
  const Rows weights{p.weights + (matrix * p.out_features + first) * p.row_chunks, features, p.row_chunks};
  const Rows x{p.x + matrix * TERMS * rows * p.x_chunks, rows, p.x_chunks};

  Sums sums;
  if constexpr (MAX_ROWS == 1) {
    sums = copy_and_consume(p, weights, x, depth);
  } else if (warp < CONSUMERS) {
    sums = consume(p, strip, depth);
  } else {
    produce(p, weights, x, PRODUCERS == 1 ? 0 : warp - CONSUMERS);
  }
  sync_block();
  if (warp < CONSUMERS) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      store_shared(sum_address(depth, lane % 4 * 2 + i % 2, 16 * strip + i / 2 * 8 + lane / 4), sums.at[i]);
    }
  }
  sync_block();
  write_out(p, p.out + matrix * p.rows * p.out_features + first, features);
}
