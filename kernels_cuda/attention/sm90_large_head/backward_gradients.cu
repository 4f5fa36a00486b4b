// Computes dV = P^T dO, dK = dS^T Q and dQ = dS K from one chunk's scratch, for head dims above 256; see backward.cuh.
//
// A tile is 128 rows by some of the columns of one gradient. Tiles of dV are claimed first and those of dQ, which are
// the shortest, last. A tile of dQ is complete within its chunk. One of dK or dV may be shared with other chunks, which
// add to it in float32, one after the other.
//
// Constants: HEAD_DIM, VALUE_DIM, and those of attention/scores.cuh.
#include "attention/sm90_large_head/backward.cuh"

struct Params {
  LoadMap query, key, d_out;
  TensorMap d_query, d_key, d_value;
  const u8 *probs, *d_scores;                // The scratch buffers of P and dS.
  float *d_key_partials, *d_value_partials;  // Unless null, these replace d_key and d_value; see gqa_split.py.
  ScoreParams scores;
  BlockListParams query_lists, key_lists;
  Chunk chunk;
  TileSchedule query_schedule, key_schedule;  // They cover the chunk. Each GQA split counts as a KV head.
  int first_key;                              // The key at which the key schedule's tiles start.
  int heads_per_kv;
  int heads_per_split;  // The query heads in a GQA split.
  int accumulates;      // Whether the partials already hold the sums of earlier chunks.
};

enum class Gradient { NONE, VALUE, KEY, QUERY };

struct alignas(16) Work {
  Gradient gradient;
  int steps, row, column, head, batch;
};

template <Gradient GRADIENT>
struct Shape {
  static constexpr bool ROWS_ARE_KEYS = GRADIENT != Gradient::QUERY;
  static constexpr int WIDTH = GRADIENT == Gradient::VALUE ? VALUE_DIM : HEAD_DIM;
  static constexpr int TILES_ACROSS = ceil_div(WIDTH, TILE_COLUMNS);
  static constexpr int COLUMNS = ceil_div(panels_of(WIDTH), TILES_ACROSS) * PANEL_COLUMNS;
};

// ---------------------------------------------------------------- producer

// Fills one stage; load_left(address, barrier) starts to load the left operands. Panels past the head dim are not
// loaded, because the columns that they yield are never stored.
template <Gradient GRADIENT, typename LoadLeft>
DEVICE void load_step(Pipeline<Work>& pipeline, const LoadMap& map, Coordinates c, LoadLeft load_left) {
  using S = Shape<GRADIENT>;
  constexpr int PANEL_BYTES = TILE_K * ROW_BYTES, PANELS = panels_of(S::COLUMNS);
  const int panels = panels_of(S::WIDTH) % PANELS ? min(panels_of(S::WIDTH - c.column), PANELS) : PANELS;
  pipeline.fill(LEFT_BYTES + panels * PANEL_BYTES, [&](u32 left, u32 right, Barrier full) {
    load_left(left, full);
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
      if (i < panels)
        tma_load(right + i * PANEL_BYTES, map, {c.column + i * PANEL_COLUMNS, c.row, c.matrix, c.batch}, full);
    }
  });
}

// The steps of a tile's GEMM, TILE_K rows each, among blocks of BLOCK_ROWS. With a pre-pass they are all the steps of
// the blocks that backward_scores.cu has visited; otherwise just those that the range needs.
template <int BLOCK_ROWS>
struct Steps {
  static constexpr int ENTRY_ROWS = HAS_PREPASS ? BLOCK_ROWS : TILE_K, STEPS_PER_ENTRY = ENTRY_ROWS / TILE_K;

  const BlockListParams& block_lists;
  BlockList block_list;

  DEVICE Steps(const BlockListParams& block_lists, int batch, int head, int tile, Span rows)
      : block_lists(block_lists) {
    const Span range = rows.blocks(ENTRY_ROWS);
    block_list = BlockList::of(block_lists, batch, head, tile, range);
    if (HAS_PREPASS) block_list.indices = {lower_bound(range.begin), lower_bound(range.end)};
  }

  DEVICE int count() const { return (block_list.indices.end - block_list.indices.begin) * STEPS_PER_ENTRY; }
  DEVICE int row(u32 step) const {
    return block_list.at(block_lists, block_list.indices.begin + step / STEPS_PER_ENTRY).block * ENTRY_ROWS +
           step % STEPS_PER_ENTRY * TILE_K;
  }

 private:
  // Returns the index of the first entry of the block list whose block is at least `block`.
  DEVICE int lower_bound(int block) const {
    Span indices = block_list.indices;
    while (!indices.empty()) {
      const int middle = (indices.begin + indices.end) / 2;
      indices = block_list.at(block_lists, middle).block < block ? Span{middle + 1, indices.end}
                                                                 : Span{indices.begin, middle};
    }
    return indices.begin;
  }
};

// All tiles start at the last queries, so that those which run together find each other's loads in L2.
template <Gradient GRADIENT>
DEVICE void load_key_tile(const Params& p, Pipeline<Work>& pipeline, u32 index) {
  using S = Shape<GRADIENT>;
  const TileCoord coord = tile_coord_of(p.key_schedule, index / S::TILES_ACROSS);
  const int key = p.first_key + coord.rank * TILE_ROWS, column = index % S::TILES_ACROSS * S::COLUMNS;
  const int flat_head = p.chunk.first_head + coord.head * p.heads_per_split;
  const int batch = floor_div(flat_head, p.scores.heads), head = flat_head - batch * p.scores.heads;
  const Mask mask = Mask::of(p.scores.mask, batch);
  const Span seeing = mask.queries_seeing({key, key + TILE_ROWS});
  const int begin = p.chunk.first_tile * TILE_ROWS, end = begin + p.chunk.tiles * TILE_ROWS;
  const Steps<TILE_ROWS> steps(p.key_lists, batch, head, floor_div(key, TILE_COLUMNS),
                               {max(seeing.begin, begin), min(seeing.end, end)});
  if (p.accumulates && steps.count() == 0) return;
  pipeline.publish_work(
      {GRADIENT, steps.count() * p.heads_per_split, key, column, floor_div(head, p.heads_per_split), batch});

  const u8* scratch = GRADIENT == Gradient::VALUE ? p.probs : p.d_scores;
  const LoadMap& map = GRADIENT == Gradient::VALUE ? p.d_out : p.query;
  const SeqStart start = query_start(mask, batch);
#pragma unroll 1
  for (int step = steps.count() - 1; step >= 0; --step) {
    const int query = steps.row(step);
#pragma unroll 1
    for (int split_head = 0; split_head < p.heads_per_split; ++split_head) {
      const u8* from = scratch + scratch_offset_bytes(p.chunk, flat_head + split_head, query, key);
      const Coordinates at = {column, start.row + query, head + split_head, start.batch};
      load_step<GRADIENT>(pipeline, map, at, [&](u32 left, Barrier full) {
        bulk_load(left, from, LEFT_BYTES / 2, full);
        bulk_load(left + LEFT_BYTES / 2, from + SCRATCH_PANEL_BYTES, LEFT_BYTES / 2, full);
      });
    }
  }
}

DEVICE void load_query_tile(const Params& p, Pipeline<Work>& pipeline, u32 index) {
  using S = Shape<Gradient::QUERY>;
  const TileCoord coord = tile_coord_of(p.query_schedule, index / S::TILES_ACROSS);
  const int tile = p.chunk.first_tile + p.chunk.tiles - 1 - coord.rank, query = tile * TILE_ROWS;
  const int column = index % S::TILES_ACROSS * S::COLUMNS, flat_head = p.chunk.first_head + coord.head;
  const int batch = floor_div(flat_head, p.scores.heads), head = flat_head - batch * p.scores.heads;
  const Mask mask = Mask::of(p.scores.mask, batch);
  const Steps<TILE_COLUMNS> steps(p.query_lists, batch, head, tile, mask.keys_seen_by({query, query + TILE_ROWS}));
  pipeline.publish_work({Gradient::QUERY, steps.count(), query, column, head, batch});

  const int kv_head = floor_div(head, p.heads_per_kv);
  const SeqStart start = key_start(mask, batch);
#pragma unroll 1
  for (int step = 0; step < steps.count(); ++step) {
    const int key = steps.row(step);
    const u8* from = p.d_scores + scratch_offset_bytes(p.chunk, flat_head, query, key);
    load_step<Gradient::QUERY>(pipeline, p.key, {column, start.row + key, kv_head, start.batch},
                               [&](u32 left, Barrier full) { bulk_load(left, from, LEFT_BYTES, full); });
  }
}

// ---------------------------------------------------------------- consumers

template <int WIDTH, int R>
DEVICE void add_to_partials(const Params& p, float* partials, const Work& work, int first_row, const float (&x)[R],
                            float scale) {
  using Pair = Vector<float, 2>;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = first_row + lane_index() / 4 + 8 * r;
    if (row >= p.scores.mask.kv_len) continue;
    const u64 flat_row =
        (u64(work.batch) * p.scores.mask.kv_len + row) * floor_div(p.scores.heads, p.heads_per_split) + work.head;
    Pair* to = reinterpret_cast<Pair*>(partials + flat_row * WIDTH + work.column) + lane_index() % 4;
    auto is_inside = [&](int i) { return WIDTH % (2 * R) == 0 || work.column + 8 * i < WIDTH; };
    Pair sums[R / 4];  // All the loads are issued before any is used.
#pragma unroll
    for (int i = 0; i < R / 4; ++i) sums[i] = p.accumulates && is_inside(i) ? to[4 * i] : Pair{};
#pragma unroll
    for (int i = 0; i < R / 4; ++i) {
      const float* from = x + 4 * i + 2 * r;
      if (is_inside(i)) to[4 * i] = {{fmaf(from[0], scale, sums[i].at[0]), fmaf(from[1], scale, sums[i].at[1])}};
    }
  }
  sync_warp();
}

template <Gradient GRADIENT>
DEVICE void compute_tile(const Params& p, Pipeline<Work>& pipeline, int warp, const Work& work) {
  using S = Shape<GRADIENT>;
  using Left = Operand<TILE_K, S::ROWS_ARE_KEYS ? Sum::OVER_ROWS : Sum::OVER_COLUMNS, TILE_K>;
  using Right = Operand<TILE_K, Sum::OVER_ROWS, TILE_K>;
  const int steps = warp_uniform(work.steps), row = work.row + WARP_ROWS * warp;
  float gradient[accumulators(S::COLUMNS)];
  clear(gradient);
  pin(gradient);
#pragma unroll 1
  for (int i = 0; i < steps; ++i) pipeline.step<Left, Right>(gradient, warp, i == 0);
  pipeline.finish(gradient, steps > 0);
  check_for_repair(p.scores.repair_flag, gradient);

  const float scale = GRADIENT == Gradient::VALUE ? 1.f : HeadTerms::scale_of(p.scores, work.batch);
  if (S::ROWS_ARE_KEYS && p.d_key_partials) {
    add_to_partials<S::WIDTH>(p, GRADIENT == Gradient::VALUE ? p.d_value_partials : p.d_key_partials, work, row,
                              gradient, scale);
  } else {
    const TensorMap& map = GRADIENT == Gradient::VALUE ? p.d_value : GRADIENT == Gradient::KEY ? p.d_key : p.d_query;
    const Staging<STAGING_PANELS> staging{pipeline.staging(warp)};
    staging.store(map, row, work.head, work.batch, gradient, {scale, scale}, work.column);
  }
}

DEVICE void consume(const Params& p, Pipeline<Work>& pipeline, int warp) {
  for (;;) {
    const Work work = pipeline.next_work();
    const Gradient gradient = Gradient(warp_uniform(int(work.gradient)));
    if (gradient == Gradient::NONE) return;
    if (gradient == Gradient::VALUE) compute_tile<Gradient::VALUE>(p, pipeline, warp, work);
    if (gradient == Gradient::KEY) compute_tile<Gradient::KEY>(p, pipeline, warp, work);
    if (gradient == Gradient::QUERY) compute_tile<Gradient::QUERY>(p, pipeline, warp, work);
  }
}

KERNEL(THREADS, 1) jaxattn_attention_sm90_large_head_backward_gradients(PARAMS(Params) p) {
  const u32 values_end = tile_count(p.key_schedule) * Shape<Gradient::VALUE>::TILES_ACROSS;
  const u32 keys_end = values_end + tile_count(p.key_schedule) * Shape<Gradient::KEY>::TILES_ACROSS;
  const u32 end = keys_end + tile_count(p.query_schedule) * Shape<Gradient::QUERY>::TILES_ACROSS;
  auto produce = [&](Pipeline<Work>& pipeline, u32 index) {
    if (index < values_end) {
      load_key_tile<Gradient::VALUE>(p, pipeline, index);
    } else if (index < keys_end) {
      load_key_tile<Gradient::KEY>(p, pipeline, index - values_end);
    } else {
      load_query_tile(p, pipeline, index - keys_end);
    }
  };
  Pipeline<Work>::run(p.chunk.counters + p.chunk.counter, end, produce,
                      [&](auto& pipeline, int warp) { consume(p, pipeline, warp); });
}
