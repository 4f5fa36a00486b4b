// Computes P and dS of one chunk, for head dims above 256. A tile is 128 queries by 256 keys; see backward.cuh.
//
// One accumulator holds S and then dP. dS is (dP - delta) times a factor, which is P in the plain case. That factor
// waits in registers, rounded. dS then takes its place there, and is stored while the next tile's QK^T runs.
//
// Barriers: those of backward.cuh. Named barrier 1 keeps the second warpgroup behind the first, so that the tensor
// cores serve one while the other does arithmetic.
//
// Constants: HEAD_DIM, VALUE_DIM, and those of attention/scores.cuh.
#include "attention/sm90/packed_stats.cuh"
#include "attention/sm90_large_head/backward.cuh"
#include "ptx/sm80.cuh"

struct Params {
  LoadMap query, key, d_out, value;
  const PackedStats* statistics;  // [batch, heads, padded_q_len]
  u8 *probs, *d_scores;           // The scratch buffers of P and dS.
  ScoreParams scores;
  BlockListParams block_lists;
  Chunk chunk;
  TileSchedule schedule;  // A "head" of it is a row of tiles, and a "tile" of it is every n-th tile of such a row.
  int padded_q_len, heads_per_kv;
};

struct alignas(16) Work {
  bool exists;
  int query, head, batch;
  SeqInfo seq;
  BlockEntry entry;
};

using Left = Operand<TILE_ROWS, Sum::OVER_COLUMNS, TILE_K>;
using Right = Operand<TILE_COLUMNS, Sum::OVER_COLUMNS, TILE_K>;
// A tile's arithmetic is done a panel at a time.
constexpr int SLICES = panels_of(TILE_COLUMNS), SLICE_SCORES = accumulators(PANEL_COLUMNS);
// The first warpgroup leads by this many steps. That saves 2% over no lead (H100, head dim 512, 8192 tokens).
constexpr int LEAD_STEPS = 2;

// ---------------------------------------------------------------- producer

template <int WIDTH>
DEVICE void load_operands(Pipeline<Work>& pipeline, const LoadMap& left_map, Coordinates rows, const LoadMap& right_map,
                          Coordinates columns) {
#pragma unroll 1
  for (int column = 0; column < WIDTH; column += TILE_K) {
    rows.column = columns.column = column;
    pipeline.fill(LEFT_BYTES + RIGHT_BYTES, [&](u32 left, u32 right, Barrier full) {
      tma_load(left, left_map, rows, full);
      tma_load(right, right_map, columns, full);
    });
  }
}

// Loads every n-th tile of one row of tiles. Rows are ordered by head, and then from the last queries to the first.
DEVICE void load_strided_tiles(const Params& p, Pipeline<Work>& pipeline, u32 index) {
  const TileCoord coord = tile_coord_of(p.schedule, index);
  const int heads_before = floor_div(coord.head, p.chunk.tiles), flat_head = p.chunk.first_head + heads_before;
  const int tile = p.chunk.first_tile + (heads_before + 1) * p.chunk.tiles - 1 - coord.head, query = tile * TILE_ROWS;
  const int batch = floor_div(flat_head, p.scores.heads), head = flat_head - batch * p.scores.heads;
  const Mask mask = Mask::of(p.scores.mask, batch);
  const Span range = mask.keys_seen_by({query, query + TILE_ROWS}).blocks(TILE_COLUMNS);
  const BlockList block_list = BlockList::of(p.block_lists, batch, head, tile, range);
  const SeqStart queries = query_start(mask, batch), keys = key_start(mask, batch);
  const int kv_head = floor_div(head, p.heads_per_kv);
#pragma unroll 1
  for (int list_index = block_list.indices.begin + coord.rank; list_index < block_list.indices.end;
       list_index += p.schedule.tiles_per_head) {
    const BlockEntry entry = block_list.at(p.block_lists, list_index);
    pipeline.publish_work({true, query, head, batch, mask.seq, entry});
    const Coordinates rows = {0, queries.row + query, head, queries.batch};
    const Coordinates columns = {0, keys.row + entry.block * TILE_COLUMNS, kv_head, keys.batch};
    load_operands<HEAD_DIM>(pipeline, p.query, rows, p.key, columns);
    load_operands<VALUE_DIM>(pipeline, p.d_out, rows, p.value, columns);
  }
}

// ---------------------------------------------------------------- consumers

struct Consumer {
  using Slice = float[SLICE_SCORES];
  using RoundedSlice = u32[SLICE_SCORES / 2];

  const Params& p;
  Pipeline<Work>& pipeline;
  const int warp;  // The warp owns rows 16 warp to 16 warp + 15 of a tile.
  float acc[SLICES * SLICE_SCORES];
  RoundedSlice saved[SLICES];  // These hold the factors for dS, and later dS itself.

  DEVICE Consumer(const Params& p, Pipeline<Work>& pipeline, int warp) : p(p), pipeline(pipeline), warp(warp) {}

  // Stores a slice of the warp's rows to the scratch. Slices use the two staging panels in turn.
  DEVICE void store_slice(u8* to, int slice, const RoundedSlice& packed) const {
    constexpr int BYTES = WARP_ROWS * ROW_BYTES;
    const u32 staging = pipeline.staging(warp) + slice % STAGING_PANELS * BYTES;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      store_matrices(staging + swizzled(lane_index() % 16, 2 * k + lane_index() / 16), packed + 4 * k);
    }
    fence_async_shared();
    wait_stores_read();  // This frees the other panel.
    sync_warp();
    if (elect_one()) {
      bulk_store(to + slice * SCRATCH_PANEL_BYTES, staging, BYTES);
      commit_stores();
    }
    sync_warp();
  }

  // Runs a GEMM into `acc`. Unless `pending` is null, it also stores the saved slices there, one after each step.
  template <int WIDTH>
  DEVICE void gemm(u8* pending) {
    constexpr int STEPS = panels_of(WIDTH);
    // In a shorter GEMM, the first warpgroup could come to the barrier twice before the second had come once.
    constexpr bool STAGGERS = STEPS > STAGES;
    clear(acc);
    pin(acc);
    sync_named(1, 2 * WARPGROUP_THREADS, STAGGERS && warp >= 4);
    // Unrolled, this would let ptxas move the arithmetic before it in among its wgmmas, and spill.
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step) {
      pipeline.step<Left, Right>(acc, warp, step == 0);
      arrive_named(1, 2 * WARPGROUP_THREADS, STAGGERS && step == LEAD_STEPS - 1 && warp < 4);
#pragma unroll
      for (int i = 0; i < SLICES; ++i) {
        if (pending && step == min(i, STEPS - 1)) store_slice(pending, i, saved[i]);
      }
    }
    pipeline.finish(acc);
  }

  // The compiler must not relate one use to another, or it would keep what options derive from positions, and spill.
  static DEVICE FragmentOrigin<false> origin_of(FragmentOrigin<false> first, int slice) {
    return {opaque(first.warp_row), opaque(first.warp_column) + slice * PANEL_COLUMNS};
  }

  // Turns S into the factors for dS, and saves them. If they differ from P, it stores P to `to`.
  DEVICE void compute_p(const Scores& scores, FragmentOrigin<false> origin, BlockKind kind, const RowStats (&stats)[2],
                        u8* to) {
    BiasFragment<SLICE_SCORES, false> bias[SLICES];
    constexpr int AHEAD = sizeof(Bias) == 2;  // There are no registers for two slices of float32.
    if (AHEAD) scores.load_bias(bias[0], origin);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice + AHEAD < SLICES) scores.load_bias(bias[slice + AHEAD], origin_of(origin, slice + AHEAD));
      Slice factors, probs;
#pragma unroll
      for (int i = 0; i < SLICE_SCORES; ++i) factors[i] = acc[slice * SLICE_SCORES + i];
      const FragmentOrigin<false> at = origin_of(origin, slice);
      scores.recompute_probs(factors, probs, bias[slice], at, kind, [&](int i) { return stats[i / 2 % 2]; });
#pragma unroll
      for (int i = 0; i < SLICE_SCORES; ++i) probs[i] = scores.dropped(probs[i], at.query(i), at.key(i));
      round_into(saved[slice], factors);
      pin(saved[slice]);
      if constexpr (!DS_FACTOR_IS_P) {
        RoundedSlice rounded;
        round_into(rounded, probs);
        store_slice(to, slice, rounded);
      }
    }
  }

  DEVICE void compute_ds(const Scores& scores, FragmentOrigin<false> origin, const RowStats (&stats)[2]) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const FragmentOrigin<false> at = origin_of(origin, slice);
      Slice ds;
#pragma unroll
      for (int i = 0; i < SLICE_SCORES; ++i) {
        const float dp = scores.dropped(acc[slice * SLICE_SCORES + i], at.query(i), at.key(i));
        ds[i] = unpack<Element>(saved[slice][i / 2], i % 2) * (dp - stats[i / 2 % 2].delta);
      }
      round_into(saved[slice], ds);
      pin(saved[slice]);
    }
  }

  // Returns the scratch address of the tile's dS, which is left in `saved`. `pending` is that of the previous tile.
  DEVICE u8* run_tile(const Work& work, u8* pending) {
    const int batch = warp_uniform(work.batch), head = warp_uniform(work.head);
    const int flat_head = batch * p.scores.heads + head;
    const BlockEntry entry = work.entry.uniform();
    const FragmentOrigin<false> origin = {warp_uniform(work.query) + WARP_ROWS * warp, entry.block * TILE_COLUMNS};
    const u64 offset_bytes = scratch_offset_bytes(p.chunk, flat_head, origin.warp_row, origin.warp_column);
    const Scores scores(p.scores, work.seq.uniform(), batch, head);
    const PackedStats* statistics = p.statistics + u64(flat_head) * p.padded_q_len + origin.row();
    auto stats_of = [&](const PackedStats* row) {
      return row->to_row_stats<IS_PLAIN_SOFTMAX, HAS_DROPOUT>(p.scores.unit_log2);
    };
    const RowStats stats[2] = {stats_of(statistics), stats_of(statistics + 8)};

    gemm<HEAD_DIM>(pending);
    compute_p(scores, origin, entry.kind, stats, p.probs + offset_bytes);
    gemm<VALUE_DIM>(DS_FACTOR_IS_P ? p.probs + offset_bytes : nullptr);
    compute_ds(scores, origin, stats);
    return p.d_scores + offset_bytes;
  }

  DEVICE void run() {
    u8* pending = nullptr;
    for (Work work; work = pipeline.next_work(), warp_uniform(work.exists);) pending = run_tile(work, pending);
    if (!pending) return;
#pragma unroll
    for (int i = 0; i < SLICES; ++i) store_slice(pending, i, saved[i]);
  }
};

KERNEL(THREADS, 1) jaxattn_attention_sm90_large_head_backward_scores(PARAMS(Params) p) {
  Pipeline<Work>::run(
      p.chunk.counters + p.chunk.counter, tile_count(p.schedule),
      [&](auto& pipeline, u32 index) { load_strided_tiles(p, pipeline, index); },
      [&](auto& pipeline, int warp) { Consumer(p, pipeline, warp).run(); });
}
