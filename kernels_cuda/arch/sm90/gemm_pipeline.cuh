// A persistent, warp-specialised GEMM whose operands both pass through shared memory. A tile has 128 rows and up to 256
// columns. The kernel says what a tile is, what to load for it, and where its result goes.
//
//   warp 0         the producer: one thread claims tiles and loads, TILE_K = 64 of the reduction axis to a stage
//   warps 4..11    two consumer warpgroups, each with 64 of a tile's rows
//
// Barriers: `full` and `empty` for each stage, and for each entry of the ring that tells consumers their next tile.
#pragma once

#include "arch/sm90/mma.cuh"
#include "arch/sm90/pipeline.cuh"

constexpr int TILE_ROWS = 128, TILE_COLUMNS = 256, TILE_K = PANEL_COLUMNS;
constexpr int CONSUMER_WARPS = 8, STAGES = 4;
static_assert(THREADS == 3 * WARPGROUP_THREADS);

// A stage holds the left operands of both warpgroups, then the right one.
constexpr int LEFT_BYTES = TILE_ROWS * TILE_K * sizeof(Element), RIGHT_BYTES = TILE_COLUMNS * TILE_K * sizeof(Element);
constexpr int STAGING_PANELS = 2, STAGING_BYTES = STAGING_PANELS * WARP_ROWS * ROW_BYTES;  // Each warp has its own.

// `Work` is the metadata that describes a tile to the consumers. All zeros mean that no tile is left.
template <typename Work>
struct Pipeline {
  using WorkRing = Ring<SharedStart, 2, 0, Work>;
  using StageRing = Ring<WorkRing, STAGES, LEFT_BYTES + RIGHT_BYTES>;
  using StagingRegion = Region<StageRing, CONSUMER_WARPS * STAGING_BYTES>;

  WorkRing work_ring;
  StageRing stages;

  // Runs one CTA: produce(pipeline, index) in one thread, for each index below `count` that it claims, and
  // consume(pipeline, warp) in each of the consumer warps. The counter `claimed` must start at zero.
  template <typename Produce, typename Consume>
  static DEVICE void run(u32* claimed, u32 count, Produce produce, Consume consume) {
    const int warp = warp_uniform(thread_index() / 32);
    if (thread_index() == 0) {
      WorkRing::init(1, CONSUMER_WARPS);
      StageRing::init(1, CONSUMER_WARPS);
      fence_barrier_init();
    }
    sync_block();

    Pipeline pipeline;
    if (warp < 4) {
      shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
      if (warp == 0 && elect_one()) {
        for (u32 i = block_index(); i < count; i = block_count() + fetch_increment(claimed)) produce(pipeline, i);
        pipeline.publish_work({});
        if (WATCHDOG) pipeline.stages.drain();
      }
    } else {
      grow_registers<CONSUMER_REGISTERS>();
      consume(pipeline, warp - 4);
      wait_stores_read();  // Shared memory must outlive the last store.
    }
  }

  DEVICE void publish_work(const Work& work) {
    work_ring.wait_empty();
    work_ring.set_metadata(work);
    work_ring.full().arrive();
    work_ring.advance();
  }
  // Fills the next stage. load(left, right, barrier) must start copies of `bytes` in all.
  template <typename Load>
  DEVICE void fill(int bytes, Load load) {
    stages.wait_empty();
    stages.full().arrive_expecting(bytes);
    load(stages.data(), stages.data() + LEFT_BYTES, stages.full());
    stages.advance();
  }

  DEVICE Work next_work() {
    work_ring.wait_full();
    const Work work = work_ring.metadata();
    sync_warp();
    work_ring.release();
    return work;
  }
  static DEVICE u32 staging(int warp) { return StagingRegion::address() + warp * STAGING_BYTES; }

  // Starts d += left * right on the next stage, and releases the previous stage unless this is the `first` step.
  template <typename Left, typename Right, int R>
  DEVICE void step(float (&d)[R], int warp, bool first) {
    stages.wait_full();
    const Left left(stages.data() + warp / 4 * LEFT_BYTES / 2);
    const Right right(stages.data() + LEFT_BYTES);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < TILE_K / 16; ++k) {
      Wgmma<Element, 2 * R>::template from_shared<Left::TRANSPOSED, Right::TRANSPOSED>(d, left.slice(k), right.slice(k),
                                                                                       true);
    }
    wgmma_commit();
    wgmma_wait<1>();
    in_use.arrive(!first && lane_index() == 0);
    in_use = stages.empty();
    stages.advance();
  }
  // Waits for a GEMM to end, and releases its last stage if it had `any` steps.
  template <int R>
  DEVICE void finish(float (&d)[R], bool any = true) {
    wgmma_wait<0>();
    pin(d);
    in_use.arrive(any && lane_index() == 0);
  }
  // Passes over stages that only the other warpgroup needs.
  DEVICE void skip(int count) {
    for (int i = 0; i < count; ++i) {
      stages.wait_full();
      sync_warp();
      stages.release();
    }
  }

 private:
  Barrier in_use = {};  // The `empty` barrier of the stage that the latest step reads.
};
