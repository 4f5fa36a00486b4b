// Flash attention's forward pass on Hopper. Blocks are persistent; a tile is BLOCK_Q queries of one head.
//
//   warp 0       one thread claims tiles and loads Q, K and V by TMA
//   warps 4...   consumer warpgroups of 64 queries each. A step starts this block's QK^T and the PV of the block
//                before, then does this block's softmax. Warpgroups take turns to start their products, so the tensor
//                cores serve one while the others do arithmetic.
//
// Barriers: `full` and `empty` for each buffer of Q, K and V; named barrier 1 + g is warpgroup g's turn.
// A tile visits its key blocks last to first, so the diagonal comes first and the loop that follows needs no mask.
//
// Constants: HEAD_DIM, VALUE_DIM, and those of ForwardTiles in jaxattn/_backends/cuda/sm90/tiles.py.
#include "common/mask.cuh"
#include "common/schedule.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/softmax.cuh"

struct Params {
  TensorMap query, key, value, out;
  float* lse;    // [batch, heads, q_len]
  u32* claimed;  // Counts tiles from zero, where they differ in length. Equal ones are dealt out in turn.
  MaskParams mask;
  Schedule schedule;
  int heads_per_kv;
  int q_end;  // Tiles are laid back from this row, so the one that is cut short is the cheapest of a causal head.
  float scale_log2;
};

// A tile, as it travels to the consumers beside its queries. With no blocks it means that the work is done.
struct alignas(16) Work {
  int row, head, batch, q_offset;
  Span blocks;
};

constexpr int WARPGROUPS = BLOCK_Q / WARPGROUP_ROWS, CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr bool CLAIMS_TILES = HAS_LEFT_EDGE || HAS_RIGHT_EDGE;
// With a second buffer for Q, a tile's first QK^T runs beside the last PV of the tile before.
constexpr bool CHAINS_TILES = Q_STAGES > 1;

using QueryTile = Tile<BLOCK_Q, HEAD_DIM>;
using KeyTile = Tile<BLOCK_KV, HEAD_DIM>;
using ValueTile = Tile<BLOCK_KV, VALUE_DIM>;
using QueryRing = Ring<SharedStart, Q_STAGES, QueryTile::BYTES, Work>;
using KeyRing = Ring<QueryRing, 2, KeyTile::BYTES>;
using ValueRing = Ring<KeyRing, 2, ValueTile::BYTES>;
using OutRegion = Region<ValueRing, OUT_PANELS * BLOCK_Q * ROW_BYTES>;

// ---------------------------------------------------------------- producer

DEVICE Work work_at(const Params& p, u32 index) {
  const Place place = place_of(p.schedule, index);
  const int row = p.q_end - (place.rank + 1) * BLOCK_Q;
  const Mask mask = Mask::of(p.mask, place.batch);
  const Span blocks = mask.keys_seen_by({max(row, 0), row + BLOCK_Q}).blocks(BLOCK_KV);
  // A tile that sees no key still has zeros to write. It visits one block, all of which the mask hides.
  return {row, place.head, place.batch, mask.q_offset, {blocks.begin, max(blocks.end, 1)}};
}

template <typename TileType, typename RingType>
DEVICE void fill(RingType& ring, const TensorMap& map, int row, int head, int batch) {
  ring.full().arrive_expecting(TileType::BYTES);
  TileType{ring.data()}.load(map, row, head, batch, ring.full());
  ring.advance();
}

// Loads in the order of use: each block's values come after the next block's keys.
DEVICE void produce(const Params& p) {
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  int owed_row = -1, owed_head = 0, owed_batch = 0;
  auto load_owed_values = [&] {
    if (owed_row < 0) return;
    values.wait_empty();
    fill<ValueTile>(values, p.value, owed_row, owed_head, owed_batch);
  };
  auto load_queries = [&](const Work& work) {
    queries.wait_empty();
    queries.set_note(work);
    fill<QueryTile>(queries, p.query, work.row, work.head, work.batch);
  };

  for (u32 index = block_index(); index < tile_count(p.schedule);) {
    const Work work = work_at(p, index);
    const int kv_head = floor_div(work.head, p.heads_per_kv);
    if constexpr (CHAINS_TILES) {
      load_queries(work);
    } else {
      QueryTile::prefetch(p.query, work.row, work.head, work.batch);
    }
#pragma unroll 1
    for (int block = work.blocks.end - 1; block >= work.blocks.begin; --block) {
      // Claimed as late as possible, but with a wait left to hide the atomic's latency.
      if (block == work.blocks.begin) index = block_count() + (CLAIMS_TILES ? fetch_increment(p.claimed) : index);
      keys.wait_empty();
      fill<KeyTile>(keys, p.key, block * BLOCK_KV, kv_head, work.batch);
      load_owed_values();
      if (!CHAINS_TILES && block == work.blocks.end - 1) load_queries(work);
      owed_row = block * BLOCK_KV;
      owed_head = kv_head;
      owed_batch = work.batch;
    }
  }
  load_owed_values();
  queries.wait_empty();
  queries.set_note({});
  queries.full().arrive();
  if (WATCHDOG) values.drain();
}

// ---------------------------------------------------------------- consumers

struct Consumer {
  const Params& p;
  const int warp;  // Owns rows 16 warp to 16 warp + 15 of a tile.
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  Work work;
  Softmax softmax;
  float scores[BLOCK_KV / 2];
  u32 weights[BLOCK_KV / 4];
  float out[accumulators(VALUE_DIM)];

  DEVICE Consumer(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE void wait_turn() const { sync_named(1 + warp / 4, 2 * WARPGROUP_THREADS); }
  DEVICE void pass_turn() const { arrive_named(warp / 4 == WARPGROUPS - 1 ? 1 : 2 + warp / 4, 2 * WARPGROUP_THREADS); }

  DEVICE bool next_tile() {
    queries.wait_full();
    work = queries.note();
    work.row = warp_uniform(work.row);
    work.q_offset = warp_uniform(work.q_offset);
    work.blocks = {warp_uniform(work.blocks.begin), warp_uniform(work.blocks.end)};
    return !work.blocks.empty();
  }

  DEVICE void start_scores() {
    keys.wait_full();
    wait_turn();
    start_product(scores, QueryTile{queries.data()}.over_columns(warp / 4 * WARPGROUP_ROWS),
                  KeyTile{keys.data()}.over_columns());
  }
  // Every change to a score belongs here.
  template <int PENDING>
  DEVICE void finish_scores(int block) {
    wgmma_wait<PENDING>();
    pin(scores);
    keys.release();
    queries.release_if(block == work.blocks.begin);
    const Mask mask{p.mask, work.q_offset};
    const int query = work.row + WARP_ROWS * warp, key = block * BLOCK_KV;
    if (mask.is_partial({query, query + WARP_ROWS}, {key, key + BLOCK_KV})) {
      mask.apply(scores, query + lane_index() / 4, key + lane_index() % 4 * 2);
    }
  }

  DEVICE void start_values() {
    values.wait_full();
    start_accumulating(out, weights, ValueTile{values.data()}.over_rows());
  }
  DEVICE void finish_values() {
    wgmma_wait<0>();
    pin(out);
    pin(weights);
    values.release();
  }

  // A tile's first weights stay in `scores`, because `weights` may still be in use for the tile before.
  DEVICE void first_softmax() {
    softmax = {};
    float unused[2];
    softmax.search(scores, p.scale_log2, unused);
#pragma unroll
    for (int i = 0; i < BLOCK_KV / 2; ++i) {
      scores[i] = softmax.weight(scores, i, p.scale_log2);
      softmax.sum[i / 2 % 2] += scores[i];
    }
  }

  DEVICE void open_tile() {
    start_scores();
    pass_turn();
    finish_scores<0>(work.blocks.end - 1);
    first_softmax();
    round_into(weights, scores);
    clear(out);
  }

  DEVICE void step(int block) {
    start_scores();
    start_values();
    pass_turn();
    finish_scores<1>(block);

    auto weight = [&](int i) { return softmax.weight(scores, i, p.scale_log2); };
    float factor[2] = {1.f, 1.f}, added[2];
    if (softmax.searching) softmax.search(scores, p.scale_log2, factor);

    // `weights` is busy until PV ends, so the first few wait in spare registers.
    float early[EARLY_WEIGHTS ? EARLY_WEIGHTS : 1];
    if constexpr (EARLY_WEIGHTS > 0) {
#pragma unroll
      for (int i = 0; i < EARLY_WEIGHTS; ++i) early[i] = weight(i);
      values.finish_first(early);
    }
    finish_values();
    round_and_sum(weights, added, [&](int i) { return i < EARLY_WEIGHTS ? early[i] : weight(i); });

    const bool overflowed = fmaxf(added[0], added[1]) > Softmax::SUM_LIMIT;
    if (any_in_warp(overflowed || factor[0] != 1.f || factor[1] != 1.f)) {
      if (!softmax.sharp && any_in_warp(overflowed)) {
        float again[2];
        softmax.sharp = true;
        softmax.search(scores, p.scale_log2, again);
        round_and_sum(weights, added, weight);
        factor[0] *= again[0];
        factor[1] *= again[1];
      }
#pragma unroll
      for (int i = 0; i < accumulators(VALUE_DIM); ++i) out[i] *= factor[i / 2 % 2];
    }
    softmax.sum[0] += added[0];
    softmax.sum[1] += added[1];
  }

  // Each warp stores its own rows, so the warps need not meet.
  DEVICE void write(const Work& tile, const Softmax& rows) {
    const int row = tile.row + WARP_ROWS * warp, lane = lane_index();
    if (row < 0) return;
    float inverse[2], lse[2];
    rows.finish(0, inverse[0], lse[0]);
    rows.finish(1, inverse[1], lse[1]);
    const Staging<OUT_PANELS> staging{OutRegion::address() + warp * OUT_PANELS * WARP_ROWS * ROW_BYTES};
    staging.store(p.out, row, tile.head, tile.batch, out, inverse);
    const int query = row + lane / 4 + lane % 2 * 8;
    if (lane % 4 < 2 && query < p.mask.q_len) {
      p.lse[u64(tile.batch * p.schedule.heads + tile.head) * p.mask.q_len + query] = lane % 2 ? lse[1] : lse[0];
    }
    sync_warp();
  }

  DEVICE void close_tile(const Work& tile) {
    start_values();
    finish_values();
    write(tile, softmax);
  }

  // Closes `tile` and opens the next in one turn.
  DEVICE void chain_tiles(const Work& tile) {
    const Softmax rows = softmax;
    start_scores();
    start_values();
    pass_turn();
    finish_scores<1>(work.blocks.end - 1);
    first_softmax();
    values.finish_first(scores);
    finish_values();
    round_into(weights, scores);
    write(tile, rows);
    clear(out);
  }

  DEVICE void run() {
    if (warp / 4 == WARPGROUPS - 1) pass_turn();
    next_tile();  // There are no more blocks than tiles.
    open_tile();
    for (;;) {
#pragma unroll 1
      for (int block = work.blocks.end - 2; block >= work.blocks.begin; --block) step(block);
      const Work finished = work;
      queries.advance();
      if (CHAINS_TILES && next_tile()) {
        chain_tiles(finished);
        continue;
      }
      close_tile(finished);
      if (CHAINS_TILES || !next_tile()) break;
      open_tile();
    }
    if (warp / 4 == 0) wait_turn();  // Takes up the last turn that was passed.
    wait_stores_read();              // Shared memory must outlive the last store.
  }
};

KERNEL(THREADS, 1) jaxattn_sm90_forward(PARAMS(Params) p) {
  static_assert(THREADS == WARPGROUP_THREADS * (1 + WARPGROUPS));
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    prefetch_map(p.query);
    prefetch_map(p.key);
    prefetch_map(p.value);
    prefetch_map(p.out);
    QueryRing::init(1, CONSUMER_WARPS);
    KeyRing::init(1, CONSUMER_WARPS);
    ValueRing::init(1, CONSUMER_WARPS);
    fence_barrier_init();
  }
  sync_block();

  if (warp < 4) {
    shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
    if (warp == 0 && elect_one()) produce(p);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, warp - 4).run();
  }
}
