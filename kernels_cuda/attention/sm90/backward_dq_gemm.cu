// Computes dQ = dS K for head dims above 128, from the dS that backward_dkv.cu has stored. That is one GEMM where
// backward_dq.cu has three. A tile is 128 queries; see arch/sm90/gemm_pipeline.cuh.
//
// The call has neither a pre-pass nor a left bound, so each warpgroup's queries see the first few blocks of keys.
//
// Constants: those of attention/scores.cuh and rotary.cuh.
#include "arch/sm90/gemm_pipeline.cuh"
#include "attention/scores.cuh"
#include "attention/sm90/ds_scratch.cuh"
#include "attention/sm90/rotary.cuh"
#include "attention/tile_scheduler.cuh"

static_assert(!HAS_PREPASS && !HAS_LEFT_BOUND);

struct Params {
  LoadMap key, key_pe;
  TensorMap d_query, d_query_pe;
  DsScratch ds_scratch;
  u32* counters;  // This launch's CTAs claim tiles from counters[tile_counter], which starts at zero.
  int tile_counter;
  ScoreParams scores;
  TileSchedule schedule;
  int heads_per_kv;
};

struct alignas(16) Work {
  int row, head, batch;
  int is_tile;
  int steps[2];  // The blocks of keys that each warpgroup sees. The others were never stored.
};

using KeyTile = Tile<TILE_K, HEAD_DIM>;

DEVICE void load_tile(const Params& p, Pipeline<Work>& pipeline, u32 index) {
  const TileCoord coord = tile_coord_of(p.schedule, index);
  const int row = (p.schedule.tiles_per_head - 1 - coord.rank) * TILE_ROWS;  // The last queries see the most keys.
  const Mask mask = Mask::of(p.scores.mask, coord.batch);
  auto steps_from = [&](int query) { return mask.keys_seen_by({query, query + DS_BLOCK}).blocks(DS_BLOCK).end; };
  const Work work = {row, coord.head, coord.batch, true, {steps_from(row), steps_from(row + DS_BLOCK)}};
  pipeline.publish_work(work);

  const JoinedMap<LoadMap> keys = {p.key, p.key_pe, SHARES_ROTARY_KEY};
  const SeqStart start = SeqStart::of(work.batch, p.scores.mask.kv_len, mask.kv_len());
  const int flat_head = work.batch * p.scores.heads + work.head, kv_head = floor_div(work.head, p.heads_per_kv);
#pragma unroll 1
  for (int step = 0; step < max(work.steps[0], work.steps[1]); ++step) {
    const int blocks = (step < work.steps[0]) + (step < work.steps[1]);
    pipeline.fill(blocks * DS_BLOCK_BYTES + KeyTile::BYTES, [&](u32 left, u32 right, Barrier full) {
#pragma unroll
      for (int g = 0; g < 2; ++g) {
        const u8* block = ds_block(p.ds_scratch, flat_head, floor_div(row, DS_BLOCK) + g, step);
        if (step < work.steps[g]) bulk_load(left + g * DS_BLOCK_BYTES, block, DS_BLOCK_BYTES, full);
      }
      KeyTile{right}.load(keys, start.row + step * TILE_K, kv_head, start.batch, full);
    });
  }
}

DEVICE void consume(const Params& p, Pipeline<Work>& pipeline, int warp) {
  using Transposed = Operand<TILE_K, Sum::OVER_ROWS, TILE_K>;  // The keys are the rows of both operands.
  for (;;) {
    const Work work = pipeline.next_work();
    if (!warp_uniform(work.is_tile)) return;
    const int steps = warp_uniform(warp < 4 ? work.steps[0] : work.steps[1]);
    float dq[accumulators(HEAD_DIM)];
    clear(dq);
    pin(dq);
#pragma unroll 1
    for (int i = 0; i < steps; ++i) pipeline.step<Transposed, Transposed>(dq, warp, i == 0);
    pipeline.finish(dq, steps > 0);
    pipeline.skip(warp_uniform(max(work.steps[0], work.steps[1])) - steps);

    const float scale = HeadTerms::scale_of(p.scores, work.batch);
    const Staging<STAGING_PANELS> staging{pipeline.staging(warp)};
    staging.store(JoinedMap<TensorMap>{p.d_query, p.d_query_pe}, work.row + WARP_ROWS * warp, work.head, work.batch, dq,
                  {scale, scale});
  }
}

KERNEL(THREADS, 1) jaxattn_attention_sm90_backward_dq_gemm(PARAMS(Params) p) {
  Pipeline<Work>::run(
      p.counters + p.tile_counter, tile_count(p.schedule),
      [&](auto& pipeline, u32 index) { load_tile(p, pipeline, index); },
      [&](auto& pipeline, int warp) { consume(p, pipeline, warp); });
}
