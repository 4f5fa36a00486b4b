// A GEMM of any number of rows of x with a quantised matrix, or with the experts that they name, on mma.sync.
//
// Each warp dequantises WARP_TILES row tiles and multiplies them by the CTA's x tile. All threads copy, through a ring
// of X_STAGES stages of x and a ring of W_STAGES steps of the matrix. One barrier for each stage of x signals that it
// is full, with the step that it begins, and that the one before it is empty.
//
// Constants: those of epilogue.cuh; WARP_TILES, X_STAGES, W_STAGES, BLOCKS_PER_SM.
#include "quant_matmul/gemm/epilogue.cuh"

struct Params {
  Gemm gemm;
};

constexpr int WARPS = THREADS / 32, STEP_STAGES = STEP_PANELS / X_PANELS;
static_assert(W_STAGES > ceil_div(X_STAGES - 1, STEP_STAGES), "a step would be overwritten while it is in use");
static_assert(W_STAGES * WeightStage::BYTES + X_STAGES * XStage::BYTES == SHARED_BYTES,
              "the planner counts shared memory differently");

DEVICE WeightStage weight_stage(u32 step) { return {shared_base() + step % W_STAGES * WeightStage::BYTES}; }
DEVICE XStage x_stage(u32 index) {
  return {shared_base() + W_STAGES * WeightStage::BYTES + index % X_STAGES * XStage::BYTES};
}

// Starts to fill the stage of x with this index, which counts from the start of a row.
DEVICE void fetch(const Gemm& p, const Work& work, const XCopier<WARPS>& x, u32 index) {
  if (index < work.end_step * STEP_STAGES) {
    if (index % STEP_STAGES == 0) weight_stage(index / STEP_STAGES).copy(p, work, index / STEP_STAGES);
    x.copy(p, x_stage(index), index * X_PANELS);
  }
  commit_copies();
}

// Adds one panel's products. Those of two addends that are too small to matter are left out.
DEVICE void add_products(Sums (&sums)[WARP_TILES], const Fragments (&weights)[WARP_TILES], XStage x, int panel) {
  const u32 lane = lane_index(), offset = XStage::Layout::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int x_addend = X_ADDENDS - 1; x_addend >= 0; --x_addend) {
#pragma unroll
    for (int i = 0; i < 4 * X_ROWS / 16; ++i) {
      const int k = i / (X_ROWS / 16), first_row = i % (X_ROWS / 16) * 16;
      u32 b[4];
      load_matrices(b, x.panel(x_addend, panel) + XStage::Layout::advanced(offset, 2 * k) + first_row * 128);
#pragma unroll
      for (int w_addend = W_ADDENDS - 1 - x_addend; w_addend >= 0; --w_addend) {
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; ++tile) {
          mma_m16n8k16<MmaType>(sums[tile] + first_row / 2, weights[tile][w_addend][k], b[0], b[1]);
          mma_m16n8k16<MmaType>(sums[tile] + first_row / 2 + 4, weights[tile][w_addend][k], b[2], b[3]);
        }
      }
    }
  }
}

DEVICE void multiply(const Gemm& p, const Work& work, Sums (&sums)[WARP_TILES], int warp) {
  const XCopier<WARPS> x(p, work.x, warp);
#pragma unroll 1
  for (int i = 0; i < X_STAGES - 1; ++i) fetch(p, work, x, work.first_step * STEP_STAGES + i);

  RowTile row_tiles[WARP_TILES];
#pragma unroll
  for (int i = 0; i < WARP_TILES; ++i) row_tiles[i] = RowTile(16 * (WARP_TILES * warp + i));
#pragma unroll 1
  for (u32 step = work.first_step; step < work.end_step; ++step) {
#pragma unroll
    for (int panel = 0; panel < STEP_PANELS; ++panel) {
      const u32 index = step * STEP_STAGES + panel / X_PANELS;
      if (panel % X_PANELS == 0) {
        wait_copies<X_STAGES - 2>();
        sync_block();
        fetch(p, work, x, index + X_STAGES - 1);
      }
      Fragments weights[WARP_TILES];
#pragma unroll
      for (int i = 0; i < WARP_TILES; ++i) {
        if (panel == 0) row_tiles[i].begin_step(weight_stage(step), step, sums[i]);
        row_tiles[i].dequantize(weights[i], panel);
      }
      if constexpr (IS_PRECISE) {
        Sums of_panel[WARP_TILES] = {};
        add_products(of_panel, weights, x_stage(index), panel % X_PANELS);
#pragma unroll
        for (int i = 0; i < WARP_TILES; ++i) add_to(sums[i], of_panel[i]);
      } else {
        add_products(sums, weights, x_stage(index), panel % X_PANELS);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < WARP_TILES; ++i) row_tiles[i].finish(sums[i]);
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_quant_matmul_sm80_gemm(PARAMS(Params) p) {
  const int warp = warp_uniform(thread_index() / 32);
  for (Schedule schedule(p.gemm); schedule.has_work();) {
    const Work work = schedule.take();
    Sums sums[WARP_TILES] = {};
    multiply(p.gemm, work, sums, warp);
    Epilogue<WARP_TILES>(p.gemm, sums, warp).run(schedule, work);
    sync_block();  // The next tile's copies must not overtake a warp that still reads this one.
  }
}
