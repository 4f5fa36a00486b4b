// A GEMM of any number of rows of x with a quantised matrix, or with the experts that they name, on wgmma.
//
//   Consumers:       each warp dequantises one row tile in registers, and its warpgroup multiplies those by the x tile.
//   Weight producer: one thread loads steps of the matrix by TMA.
//   x producer:      one thread loads panels by TMA. With experts, all the remaining warps gather them by cp.async.
// The two producers have a ring each, so that the weights, which come from device memory, can run further ahead.
//
// Constants: those of epilogue.cuh and pipeline.cuh; X_STAGES, W_STAGES; CONSUMER_REGISTERS (0 keeps
// the launch's); IS_AHEAD (a panel is dequantised while the wgmmas of the one before it run).
#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tile.cuh"
#include "ptx/eviction.cuh"
#include "ptx/gather.cuh"
#include "quant_matmul/gemm/epilogue.cuh"

struct Params {
  TensorMap quants, headers;  // Both view the weights as [matrices, out_features, elements of a row].
  TensorMap x;                // [X_ADDENDS, rows, in_features]
  Gemm gemm;
  int is_read_once;  // Whether a matrix usually has one x tile.
};

constexpr int CONSUMER_WARPS = W_ROWS / 16, GATHER_WARPS = THREADS / 32 - CONSUMER_WARPS - 1;
static_assert(!IS_AHEAD || (!IS_PRECISE && is_same<MmaType, bf16>), "the other forms touch the sums between panels");

using WeightRing = Ring<SharedStart, W_STAGES, WeightStage::BYTES>;
using XRing = Ring<WeightRing, X_STAGES, XStage::BYTES>;

// ---------------------------------------------------------------- producers

// Fills each stage of a ring in turn. A Filler serves one piece of work, and its stages hold Filler::PANELS panels.
template <typename Stages, typename Filler>
DEVICE void produce(const Params& p) {
  Stages ring;
  for (Schedule schedule(p.gemm); schedule.has_work();) {
    const Work work = schedule.take();
    const Filler filler(p, work);
#pragma unroll 1
    for (int panel = work.first_step * STEP_PANELS; panel < work.end_step * STEP_PANELS; panel += Filler::PANELS) {
      ring.wait_empty();
      filler.fill(p, {ring.data()}, panel, ring.full());
      ring.advance();
    }
  }
  ring.drain();
}

// A line of L2 holds the headers of several steps. If the matrix is read only once, the quants and the finished
// lines of headers are evicted first, so that the unfinished ones stay.
struct WeightLoader {
  static constexpr int PANELS = STEP_PANELS, LINE_CHUNKS = 8;
  int first_feature, matrix;

  DEVICE WeightLoader(const Params&, const Work& work) : first_feature(work.first_feature), matrix(work.x.matrix) {}

  DEVICE Coordinates at(int chunk) const { return {8 * chunk, first_feature, matrix, 0}; }

  DEVICE void fill(const Params& p, WeightStage stage, u32 panel, Barrier full) const {
    const u32 step = panel / STEP_PANELS;
    full.arrive_expecting(WeightStage::BYTES);
#pragma unroll
    for (int chunk = 0; chunk < WeightStage::QUANT_CHUNKS; chunk += WeightStage::STRIP_CHUNKS) {
      tma_load(stage.quants(0, chunk), p.quants, at(WeightStage::first_quants(step) + chunk), full,
               eviction_policy(p.is_read_once));
    }
    const u32 headers = WeightStage::first_headers(p.gemm, step), next = WeightStage::first_headers(p.gemm, step + 1);
    const bool has_whole_lines = 16 * LINE_CHUNKS % HEADER_BYTES == 0 && p.gemm.row_chunks % LINE_CHUNKS == 0;
    const bool ends_line = has_whole_lines && next / LINE_CHUNKS > headers / LINE_CHUNKS;
    tma_load(stage.header_chunks(0), p.headers, at(headers), full, eviction_policy(p.is_read_once && ends_line));
  }
};

struct XLoader {
  static constexpr int PANELS = X_PANELS;
  int first_row;

  DEVICE XLoader(const Params&, const Work& work) : first_row(work.x.first) {}

  DEVICE void fill(const Params& p, XStage stage, int panel, Barrier full) const {
    full.arrive_expecting(XStage::BYTES);
#pragma unroll
    for (int i = 0; i < X_ADDENDS * X_PANELS; ++i) {
      const int addend = i / X_PANELS, column = (panel + i % X_PANELS) * PANEL_COLUMNS;
      tma_load(stage.panel(addend, i % X_PANELS), p.x, {column, first_row, addend, 0}, full);
    }
  }
};

struct XGatherer {
  static constexpr int PANELS = X_PANELS;
  XCopier<GATHER_WARPS> copier;

  DEVICE XGatherer(const Params& p, const Work& work)
      : copier(p.gemm, work.x, u32(thread_index()) / 32 - CONSUMER_WARPS - 1) {}

  DEVICE void fill(const Params& p, XStage stage, u32 panel, Barrier full) const {
    copier.copy(p.gemm, stage, panel);
    arrive_after_copies(full);
  }
};

// ---------------------------------------------------------------- consumers

DEVICE void pin_all(Fragments& weights) {
#pragma unroll
  for (int i = 0; i < 4 * W_ADDENDS; ++i) pin(weights[i / 4][i % 4]);
}

// Starts one panel's products as one wgmma group. Those of two addends that are too small to matter are left out.
template <int ROWS>
DEVICE void start_products(Sums& sums, Fragments& weights, XStage x, int panel) {
  pin_all(weights);
  wgmma_fence();
  bool accumulates = !IS_PRECISE;
#pragma unroll
  for (int x_addend = X_ADDENDS - 1; x_addend >= 0; --x_addend) {
    const auto b = Tile<X_ROWS, PANEL_COLUMNS>{x.panel(x_addend, panel)}.over_columns();
#pragma unroll
    for (int w_addend = W_ADDENDS - 1 - x_addend; w_addend >= 0; --w_addend) {
#pragma unroll
      for (int k = 0; k < 4; ++k, accumulates = true) {
        Wgmma<MmaType, ROWS>::template from_registers<false>(sums, weights[w_addend][k], b.slice(k), accumulates);
      }
    }
  }
  wgmma_commit();
}

// Multiplies the first ROWS rows of the x tile.
template <int ROWS>
DEVICE void multiply(const Work& work, Sums& sums, WeightRing& w, XRing& x, int warp) {
  RowTile row_tile(16 * warp);
  Fragments buffers[2];
  XRing running = x;  // With IS_AHEAD, this is the stage that the unfinished wgmmas read.
#pragma unroll 1
  for (int step = work.first_step; step < work.end_step; ++step) {
    w.wait_full();
    row_tile.begin_step({w.data()}, step, sums);
#pragma unroll
    for (int panel = 0; panel < STEP_PANELS; ++panel) {
      const bool opens = panel % X_PANELS == 0, closes = (panel + 1) % X_PANELS == 0;
      Fragments& weights = buffers[IS_AHEAD ? panel % 2 : 0];
      row_tile.dequantize(weights, panel);
      pin_all(weights);
      if (opens) x.wait_full();
      if (opens && IS_GROUPED) fence_async_shared();
      Sums of_panel;
      if constexpr (!IS_AHEAD && !IS_PRECISE) pin(sums);
      start_products<ROWS>(IS_PRECISE ? of_panel : sums, weights, {x.data()}, panel % X_PANELS);
      // Only a wgmma that has taken the last fragments proves that ldmatrix has finished reading the stage.
      if (panel == STEP_PANELS - 1) w.release();
      wgmma_wait<IS_AHEAD>();
      if constexpr (IS_AHEAD) {
        pin_all(buffers[1 - panel % 2]);
        if (opens) running.release_if(panel > 0 || step > work.first_step);
        running = x;
        if (closes) x.advance();
      } else {
        pin_all(weights);
        pin(IS_PRECISE ? of_panel : sums);
        if (closes) x.release();
        if constexpr (IS_PRECISE) add_to(sums, of_panel);
      }
    }
  }
  if constexpr (IS_AHEAD) {
    wgmma_wait<0>();
    pin(sums);
    running.release();
  }
  row_tile.finish(sums);
}

// Experts have unequal numbers of rows, so there is a main loop for each quarter of an x tile.
template <int ROWS = X_ROWS>
DEVICE void multiply_present_rows(const Work& work, Sums& sums, WeightRing& w, XRing& x, int warp) {
  constexpr int FEWER = ROWS - round_up(X_ROWS / 4, 16);
  if constexpr (IS_GROUPED && !IS_PRECISE && FEWER > 0) {
    if (warp_uniform(work.x.rows) <= FEWER) return multiply_present_rows<FEWER>(work, sums, w, x, warp);
  }
  multiply<ROWS>(work, sums, w, x, warp);
}

DEVICE void consume(const Gemm& p, int warp) {
  WeightRing w;
  XRing x;
  for (Schedule schedule(p); schedule.has_work();) {
    const Work work = schedule.take();
    Sums sums[1] = {};
    pin(sums[0]);
    multiply_present_rows(work, sums[0], w, x, warp);
    Epilogue<1>(p, sums, warp).run(schedule, work);
  }
}

KERNEL(THREADS, 1) jaxattn_quant_matmul_sm90_gemm(PARAMS(Params) p) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    prefetch_map(p.quants);
    prefetch_map(p.headers);
    if constexpr (!IS_GROUPED) prefetch_map(p.x);
    WeightRing::init(1, CONSUMER_WARPS);
    XRing::init(IS_GROUPED ? 32 * GATHER_WARPS : 1, CONSUMER_WARPS);
    fence_barrier_init();
  }
  sync_block();
  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
    if (warp == CONSUMER_WARPS) {
      if (elect_one()) produce<WeightRing, WeightLoader>(p);
    } else if constexpr (IS_GROUPED) {
      produce<XRing, XGatherer>(p);
    } else if (warp == CONSUMER_WARPS + 1 && elect_one()) {
      produce<XRing, XLoader>(p);
    }
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(p.gemm, warp);
  }
}
