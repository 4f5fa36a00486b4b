// Multiplies up to 8 rows of x by a quantised matrix, which it reads once. Nothing is rounded before the float32 sums.
//
// A block takes STRIPS strips of 16 rows of the matrix, a run of RUN steps in each round.
//   Producer:   the last warp copies runs into a ring of STAGES stages. Were all warps to copy, they would all wait
//               together for the copies to issue, with the arithmetic idle.
//   Consumers:  each of the other warps multiplies every DEPTH_WARPS-th step of one strip.
// One barrier a round, NEXT_RUN, says that the oldest stage is full and that the one before it is free. At the end the
// consumers' sums meet in shared memory, and are added in a fixed order.
//
// Constants: those of staging.cuh; Element, DEPTH_WARPS, STAGES, BLOCKS_PER_SM.
#include "quantized/one_row.cuh"
#include "quantized/several_rows.cuh"

struct Params {
  const Chunk* x;        // [matrices, TERMS, rows, x_chunks]
  const Chunk* weights;  // [matrices, out_features, row_chunks], of which the first quant_chunks hold quants
  Element* out;          // [matrices, rows, out_features]
  int rows, out_features, steps;
  u32 x_chunks, quant_chunks, row_chunks;
  u32 blocks_per_matrix;
};

template <bool IS_ONE_ROW>
struct ProductFor : SeveralRows {};
template <>
struct ProductFor<true> : OneRow {};
using Product = ProductFor<MAX_ROWS == 1>;

constexpr int NEXT_RUN = 1;
constexpr int BLOCK_FEATURES = 16 * STRIPS, CONSUMERS = STRIPS * DEPTH_WARPS;
static_assert(RUN % DEPTH_WARPS == 0, "the depths must share a run evenly");
static_assert(STAGES * Stage::BYTES == SHARED_BYTES, "the host sizes shared memory differently");

DEVICE Stage stage_of(u32 run) { return {shared_base() + run % STAGES * Stage::BYTES, run}; }

DEVICE void produce(const Params& p, const Rows& weights, const Rows& x, int share) {
  const int runs = ceil_div(p.steps, RUN);
#pragma unroll 1
  for (int run = 0; run < runs + STAGES - 1; ++run) {
    if (run >= STAGES - 1) {
      wait_copies<STAGES - 2>();
      sync_named(NEXT_RUN, THREADS);
    }
    if (run < runs) {
      stage_of(run).copy_weights(weights, p.quant_chunks, share);
      stage_of(run).copy_x<Product>(x, PRODUCERS - 1 - share);
    }
    commit_copies();
  }
}

DEVICE Sums consume(const Params& p, int strip, int depth) {
  Product product;
#pragma unroll 1
  for (u32 first = 0; first < p.steps; first += DEPTH_WARPS) {
    if (first % RUN == 0) sync_named(NEXT_RUN, THREADS);
    if (DEPTH_WARPS > 1 && first + depth >= p.steps) break;
    const Stage stage = stage_of(first / RUN);
    const u32 step = RUN == DEPTH_WARPS ? depth : first % RUN + depth;
    product.add_step(stage.load(strip, step), stage.x_buffer(step), p.rows);
  }
  return product.result();
}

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

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_quantized_matvec(PARAMS(Params) p) {
  const int lane = lane_index(), warp = warp_uniform(thread_index() / 32);
  const int depth = floor_div(warp, STRIPS), strip = warp - depth * STRIPS;
  const u64 matrix = block_index() / p.blocks_per_matrix;
  const int first = block_index() % p.blocks_per_matrix * BLOCK_FEATURES;
  const int features = min(p.out_features - first, BLOCK_FEATURES);

  Sums sums;
  if (warp < CONSUMERS) {
    sums = consume(p, strip, depth);
  } else {
    produce(p, {p.weights + (matrix * p.out_features + first) * p.row_chunks, features, p.row_chunks},
            {p.x + matrix * TERMS * p.rows * p.x_chunks, MAX_ROWS == 1 ? 1 : p.rows, p.x_chunks},
            PRODUCERS == 1 ? 0 : warp - CONSUMERS);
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
