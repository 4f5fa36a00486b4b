// dV = P^T dO, dK = dS^T Q and dQ = dS K from one chunk's scratch, for widths above 256; see backward.cuh.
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
  const u8 *weights, *d_scores;              // The scratch.
  float *d_key_partials, *d_value_partials;  // Instead of d_key and d_value, unless null; see head_parts.py.
  ScoreParams scores;
  BlockListParams query_lists, key_lists;
  Chunk chunk;
  TileSchedule query_schedule, key_schedule;  // Of the chunk's heads. Each part of a key head counts.
  int first_key;                              // Of the key schedule's tiles.
  int heads_per_kv;
  int heads_per_split;  // The heads of a part.
  int adds;             // Whether the parts already hold the sums of earlier chunks.
};

enum class Of { NOTHING, VALUE, KEY, QUERY };

struct alignas(16) Work {
  Of gradient;
  int steps, row, column, head, batch;
};

template <Of GRADIENT>
struct Shape {
  static constexpr bool ROWS_ARE_KEYS = GRADIENT != Of::QUERY;
  static constexpr int WIDTH = GRADIENT == Of::VALUE ? VALUE_DIM : HEAD_DIM;
  static constexpr int TILES_ACROSS = ceil_div(WIDTH, TILE_COLUMNS);
  static constexpr int COLUMNS = ceil_div(panels_of(WIDTH), TILES_ACROSS) * PANEL_COLUMNS;
};

// ---------------------------------------------------------------- producer

// load_left(address, barrier) starts the left operands. Panels past the width are left out: what comes of them is never
// stored.
template <Of GRADIENT, typename LoadLeft>
DEVICE void load_step(Pipeline<Work>& pipeline, const LoadMap& map, Coordinates c, LoadLeft load_left) {
  using S = Shape<GRADIENT>;
  constexpr int PANEL_BYTES = DEPTH * ROW_BYTES, PANELS = panels_of(S::COLUMNS);
  const int panels = panels_of(S::WIDTH) % PANELS ? min(panels_of(S::WIDTH - c.column), PANELS) : PANELS;
  pipeline.fill(LEFT_BYTES + panels * PANEL_BYTES, [&](u32 left, u32 right, Barrier full) {
    load_left(left, full);
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
      if (i < panels)
        tma_load(right + i * PANEL_BYTES, map, {c.column + i * PANEL_COLUMNS, c.row, c.head, c.batch}, full);
    }
  });
}

// The steps of a tile, DEPTH rows each, among blocks of BLOCK_ROWS. With a pattern they are all the steps of the blocks
// that backward_scores.cu has visited; otherwise just those that the range needs.
template <int BLOCK_ROWS>
struct Steps {
  static constexpr int STOP_ROWS = HAS_BLOCK_MASK ? BLOCK_ROWS : DEPTH, PER_STOP = STOP_ROWS / DEPTH;

  const BlockListParams& block_lists;
  BlockList block_list;

  DEVICE Steps(const BlockListParams& block_lists, int batch, int head, int tile, Span rows)
      : block_lists(block_lists) {
    const Span range = rows.blocks(STOP_ROWS);
    block_list = BlockList::of(block_lists, batch, head, tile, range);
    if (HAS_BLOCK_MASK) block_list.indices = {first_stop_from(range.begin), first_stop_from(range.end)};
  }

  DEVICE int count() const { return (block_list.indices.end - block_list.indices.begin) * PER_STOP; }
  DEVICE int row(u32 step) const {
    return block_list.at(block_lists, block_list.indices.begin + step / PER_STOP).block * STOP_ROWS +
           step % PER_STOP * DEPTH;
  }

 private:
  DEVICE int first_stop_from(int block) const {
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
template <Of GRADIENT>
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
  if (p.adds && steps.count() == 0) return;
  pipeline.announce(
      {GRADIENT, steps.count() * p.heads_per_split, key, column, floor_div(head, p.heads_per_split), batch});

  const u8* scratch = GRADIENT == Of::VALUE ? p.weights : p.d_scores;
  const LoadMap& map = GRADIENT == Of::VALUE ? p.d_out : p.query;
  const SeqStart start = query_start(mask, batch);
#pragma unroll 1
  for (int step = steps.count() - 1; step >= 0; --step) {
    const int query = steps.row(step);
#pragma unroll 1
    for (int member = 0; member < p.heads_per_split; ++member) {
      const u8* from = scratch + scratch_offset_bytes(p.chunk, flat_head + member, query, key);
      const Coordinates at = {column, start.row + query, head + member, start.batch};
      load_step<GRADIENT>(pipeline, map, at, [&](u32 left, Barrier full) {
        bulk_load(left, from, LEFT_BYTES / 2, full);
        bulk_load(left + LEFT_BYTES / 2, from + SCRATCH_PANEL_BYTES, LEFT_BYTES / 2, full);
      });
    }
  }
}

DEVICE void load_query_tile(const Params& p, Pipeline<Work>& pipeline, u32 index) {
  using S = Shape<Of::QUERY>;
  const TileCoord coord = tile_coord_of(p.query_schedule, index / S::TILES_ACROSS);
  const int tile = p.chunk.first_tile + p.chunk.tiles - 1 - coord.rank, query = tile * TILE_ROWS;
  const int column = index % S::TILES_ACROSS * S::COLUMNS, flat_head = p.chunk.first_head + coord.head;
  const int batch = floor_div(flat_head, p.scores.heads), head = flat_head - batch * p.scores.heads;
  const Mask mask = Mask::of(p.scores.mask, batch);
  const Steps<TILE_COLUMNS> steps(p.query_lists, batch, head, tile, mask.keys_seen_by({query, query + TILE_ROWS}));
  pipeline.announce({Of::QUERY, steps.count(), query, column, head, batch});

  const int kv_head = floor_div(head, p.heads_per_kv);
  const SeqStart start = key_start(mask, batch);
#pragma unroll 1
  for (int step = 0; step < steps.count(); ++step) {
    const int key = steps.row(step);
    const u8* from = p.d_scores + scratch_offset_bytes(p.chunk, flat_head, query, key);
    load_step<Of::QUERY>(pipeline, p.key, {column, start.row + key, kv_head, start.batch},
                         [&](u32 left, Barrier full) { bulk_load(left, from, LEFT_BYTES, full); });
  }
}

// ---------------------------------------------------------------- consumers

template <int WIDTH, int R>
DEVICE void add_to_parts(const Params& p, float* parts, const Work& work, int first_row, const float (&x)[R],
                         float scale) {
  using Pair = Vector<float, 2>;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = first_row + lane_index() / 4 + 8 * r;
    if (row >= p.scores.mask.kv_len) continue;
    const u64 flat_row =
        (u64(work.batch) * p.scores.mask.kv_len + row) * floor_div(p.scores.heads, p.heads_per_split) + work.head;
    Pair* to = reinterpret_cast<Pair*>(parts + flat_row * WIDTH + work.column) + lane_index() % 4;
    auto is_inside = [&](int i) { return WIDTH % (2 * R) == 0 || work.column + 8 * i < WIDTH; };
    Pair sums[R / 4];  // All the loads are issued before any is used.
#pragma unroll
    for (int i = 0; i < R / 4; ++i) sums[i] = p.adds && is_inside(i) ? to[4 * i] : Pair{};
#pragma unroll
    for (int i = 0; i < R / 4; ++i) {
      const float* from = x + 4 * i + 2 * r;
      if (is_inside(i)) to[4 * i] = {{fmaf(from[0], scale, sums[i].at[0]), fmaf(from[1], scale, sums[i].at[1])}};
    }
  }
  sync_warp();
}

template <Of GRADIENT>
DEVICE void multiply_tile(const Params& p, Pipeline<Work>& pipeline, int warp, const Work& work) {
  using S = Shape<GRADIENT>;
  using Left = Operand<DEPTH, S::ROWS_ARE_KEYS ? Sum::OVER_ROWS : Sum::OVER_COLUMNS, DEPTH>;
  using Right = Operand<DEPTH, Sum::OVER_ROWS, DEPTH>;
  const int steps = warp_uniform(work.steps), row = work.row + WARP_ROWS * warp;
  float gradient[accumulators(S::COLUMNS)];
  clear(gradient);
  pin(gradient);
#pragma unroll 1
  for (int i = 0; i < steps; ++i) pipeline.step<Left, Right>(gradient, warp, i == 0);
  pipeline.finish(gradient, steps > 0);
  check_for_repair(p.scores.repair_flag, gradient);

  const float scale = GRADIENT == Of::VALUE ? 1.f : Scores::scale_of(p.scores, work.batch);
  if (S::ROWS_ARE_KEYS && p.d_key_partials) {
    add_to_parts<S::WIDTH>(p, GRADIENT == Of::VALUE ? p.d_value_partials : p.d_key_partials, work, row, gradient,
                           scale);
  } else {
    const TensorMap& map = GRADIENT == Of::VALUE ? p.d_value : GRADIENT == Of::KEY ? p.d_key : p.d_query;
    const Staging<STAGING_PANELS> staging{pipeline.staging(warp)};
    staging.store(map, row, work.head, work.batch, gradient, {scale, scale}, work.column);
  }
}

DEVICE void consume(const Params& p, Pipeline<Work>& pipeline, int warp) {
  for (;;) {
    const Work work = pipeline.next_work();
    const Of gradient = Of(warp_uniform(int(work.gradient)));
    if (gradient == Of::NOTHING) return;
    if (gradient == Of::VALUE) multiply_tile<Of::VALUE>(p, pipeline, warp, work);
    if (gradient == Of::KEY) multiply_tile<Of::KEY>(p, pipeline, warp, work);
    if (gradient == Of::QUERY) multiply_tile<Of::QUERY>(p, pipeline, warp, work);
  }
}

KERNEL(THREADS, 1) jaxattn_attention_sm90_large_head_backward_gradients(PARAMS(Params) p) {
  const u32 values_end = tile_count(p.key_schedule) * Shape<Of::VALUE>::TILES_ACROSS;
  const u32 keys_end = values_end + tile_count(p.key_schedule) * Shape<Of::KEY>::TILES_ACROSS;
  const u32 end = keys_end + tile_count(p.query_schedule) * Shape<Of::QUERY>::TILES_ACROSS;
  auto produce = [&](Pipeline<Work>& pipeline, u32 index) {
    if (index < values_end) {
      load_key_tile<Of::VALUE>(p, pipeline, index);
    } else if (index < keys_end) {
      load_key_tile<Of::KEY>(p, pipeline, index - values_end);
    } else {
      load_query_tile(p, pipeline, index - keys_end);
    }
  };
  Pipeline<Work>::run(p.chunk, end, produce, [&](auto& pipeline, int warp) { consume(p, pipeline, warp); });
}
