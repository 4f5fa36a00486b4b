// Flash attention's forward pass on Hopper. Blocks are persistent; a tile is up to BLOCK_Q queries of one head.
//
//   warp 0       one thread claims tiles and loads Q, K and V by TMA
//   warps 4...   consumer warpgroups of 64 queries each. A step starts this block's QK^T and the PV of the block
//                before, then does this block's softmax. Warpgroups take turns to start their products, so the tensor
//                cores serve one while the others do arithmetic.
//
// Barriers: `full` and `empty` for each buffer of Q, K and V; named barrier 1 + g is warpgroup g's turn.
// A tile visits its key blocks last to first, so the diagonal comes first and the loop that follows needs no mask.
//
// Constants: VALUE_DIM, those of attention/packed_mask.cuh, rotary.cuh and attention/scores.cuh, and ForwardTiles in
// jaxattn/_backends/cuda/attention/sm90/tiles.py.
#include "arch/sm90/pipeline.cuh"
#include "attention/packed_mask.cuh"
#include "attention/sm90/rotary.cuh"
#include "attention/sm90/softmax.cuh"
#include "attention/tile_scheduler.cuh"

struct Params {
  TensorMap query;
  LoadMap key, value;
  TensorMap out;
  float *lse, *lse_lo;  // [batch, heads, q_len]
  u32* claimed;         // Counts tiles from zero, where they differ in length. Equal ones are dealt out in turn.
  ScoreParams scores;
  BlockListParams block_lists;
  TileSchedule schedule;
  int heads_per_kv;
  int q_end;  // Tiles are laid back from this row, so the one that is cut short is the cheapest of a causal head.
  TensorMap query_pe;
  LoadMap key_pe;
  BroadcastTensor packed_mask;
  int warpgroups;  // Of three, two may do all the work, where shorter tiles fit the call better.
};

DEVICE JoinedMap<TensorMap> query_map(const Params& p) { return {p.query, p.query_pe}; }
DEVICE JoinedMap<LoadMap> key_map(const Params& p) { return {p.key, p.key_pe, SHARES_ROTARY_KEY}; }

// A tile, as it travels to the consumers beside its queries. With no stops it means that the work is done.
struct alignas(16) Work {
  int row, head, batch;
  SeqInfo seq;
  BlockList block_list;
};

constexpr int WARPGROUPS = BLOCK_Q / WARPGROUP_ROWS;
// With a second buffer for Q, a tile's first QK^T runs beside the last PV of the tile before.
constexpr bool CHAINS_TILES = Q_STAGES > 1;

using QueryTile = Tile<BLOCK_Q, HEAD_DIM>;
using KeyTile = Tile<BLOCK_KV, HEAD_DIM>;
using ValueTile = Tile<BLOCK_KV, VALUE_DIM>;
using QueryRing = Ring<SharedStart, Q_STAGES, QueryTile::BYTES, Work>;
using KeyRing = Ring<QueryRing, 2, KeyTile::BYTES>;
using ValueRing = Ring<KeyRing, 2, ValueTile::BYTES>;
using OutRegion = Region<ValueRing, OUT_PANELS * BLOCK_Q * ROW_BYTES>;

DEVICE int working_groups(const Params& p) { return WARPGROUPS == 2 ? 2 : p.warpgroups; }
DEVICE int tile_rows(const Params& p) { return working_groups(p) * WARPGROUP_ROWS; }

// ---------------------------------------------------------------- producer

DEVICE Work work_at(const Params& p, u32 index) {
  const TileCoord coord = tile_coord_of(p.schedule, index);
  const int row = p.q_end - (coord.rank + 1) * tile_rows(p);
  const Mask mask = Mask::of(p.scores.mask, coord.batch);
  const Span range = mask.keys_seen_by({max(row, 0), row + tile_rows(p)}).blocks(BLOCK_KV);
  BlockList block_list = BlockList::of(p.block_lists, coord.batch, coord.head, row / BLOCK_Q, range);
  // A tile that sees no key still has zeros to write. It visits one block, all of which is hidden.
  block_list.indices.end = max(block_list.indices.end, 1);
  return {row, coord.head, coord.batch, mask.seq, block_list};
}

template <typename TileType, typename RingType, typename Map>
DEVICE void fill(RingType& ring, const Map& map, int row, int head, int batch, int bytes = TileType::BYTES) {
  ring.full().arrive_expecting(bytes);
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
  // Padded queries need no zeros: all their scores are replaced.
  auto load_queries = [&](const Work& work) {
    queries.wait_empty();
    queries.set_metadata(work);
    fill<QueryTile>(queries, query_map(p), work.row, work.head, work.batch, QueryTile::BYTES / BLOCK_Q * tile_rows(p));
  };

  for (u32 index = block_index(); index < tile_count(p.schedule);) {
    const Work work = work_at(p, index);
    const int kv_head = floor_div(work.head, p.heads_per_kv);
    if constexpr (CHAINS_TILES) {
      load_queries(work);
    } else {
      QueryTile::prefetch(query_map(p), work.row, work.head, work.batch);
    }
    const SeqStart start = SeqStart::of(work.batch, p.scores.mask.kv_len, work.seq.kv_len);
    const Span indices = work.block_list.indices;
#pragma unroll 1
    for (int stop = indices.end - 1; stop >= indices.begin; --stop) {
      const int row = start.row + work.block_list.at(p.block_lists, stop).block * BLOCK_KV;
      // Claimed as late as possible, but with a wait left to hide the atomic's latency.
      if (stop == indices.begin) index = block_count() + (TILES_DIFFER ? fetch_increment(p.claimed) : index);
      keys.wait_empty();
      fill<KeyTile>(keys, key_map(p), row, kv_head, start.batch);
      load_owed_values();
      if (!CHAINS_TILES && stop == indices.end - 1) load_queries(work);
      owed_row = row;
      owed_head = kv_head;
      owed_batch = start.batch;
    }
  }
  load_owed_values();
  queries.wait_empty();
  queries.set_metadata({});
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
  BlockEntry entry;  // With a pattern: the block whose scores come next, and its bias and mask.
  BiasFragment<BLOCK_KV / 2, false> bias;
  MaskFragment<BLOCK_KV / 2> kept;
  float s[BLOCK_KV / 2];
  u32 weights[BLOCK_KV / 4];
  float out[accumulators(VALUE_DIM)];

  DEVICE Consumer(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE void wait_turn() const { sync_named(1 + warp / 4, 2 * WARPGROUP_THREADS); }
  DEVICE bool goes_last() const { return warp / 4 == working_groups(p) - 1; }
  DEVICE void pass_turn() const { arrive_named(goes_last() ? 1 : 2 + warp / 4, 2 * WARPGROUP_THREADS); }

  DEVICE Scores scores_of(const Work& tile) const { return {p.scores, tile.seq, tile.batch, tile.head}; }
  DEVICE FragmentOrigin<false> origin_of(int block) const { return {work.row + WARP_ROWS * warp, block * BLOCK_KV}; }
  DEVICE int first_stop() const { return work.block_list.indices.end - 1; }

  DEVICE bool next_tile() {
    queries.wait_full();
    work = queries.metadata();
    work.row = warp_uniform(work.row);
    work.seq = work.seq.uniform();
    work.block_list = work.block_list.uniform();
    if (work.block_list.indices.empty()) return false;
    if (HAS_BLOCK_MASK) approach(scores_of(work), work.block_list.at(p.block_lists, first_stop()));
    return true;
  }

  // A bias or mask is loaded a whole step ahead, because it may have to come from device memory.
  DEVICE void approach(const Scores& scores, BlockEntry next) {
    entry = next.uniform();
    scores.load_bias(bias, origin_of(entry.block));
    kept.load(p.packed_mask, work.batch, work.head, origin_of(entry.block));
  }

  // Starts a block's QK^T and, WITH_VALUES, the PV of the block before. Returns with the block's scores in `s`.
  template <bool WITH_VALUES>
  DEVICE FragmentOrigin<false> compute_scores(const Scores& scores, int stop) {
    const bool is_last = stop == work.block_list.indices.begin;
    const BlockEntry next = work.block_list.at(p.block_lists, is_last ? stop : stop - 1);
    keys.wait_full();
    wait_turn();
    start_mma(s, QueryTile{queries.data()}.over_columns(warp / 4 * WARPGROUP_ROWS),
              KeyTile{keys.data()}.over_columns());
    if (WITH_VALUES) start_values();
    pass_turn();
    wgmma_wait<WITH_VALUES ? 1 : 0>();
    pin(s);
    keys.release();
    queries.release_if(is_last);

    const BlockEntry current = HAS_BLOCK_MASK ? entry : work.block_list.at(p.block_lists, stop);
    const FragmentOrigin<false> origin = origin_of(current.block);
    scores.evaluate(s, bias, origin, current.kind);
    if (PACKS_MASK && current.kind.is_partial()) kept.hide(s, origin);
    if (HAS_BLOCK_MASK) approach(scores, next);
    return origin;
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

  // A tile's first block. With CHAINED, the tile before still has its last PV to run.
  template <bool CHAINED>
  DEVICE void first_step() {
    const Scores scores = scores_of(work);
    const FragmentOrigin<false> origin = compute_scores<CHAINED>(scores, first_stop());
    softmax = {};
    float unused[2];
    softmax.search(s, scores, unused);
#pragma unroll
    for (int i = 0; i < BLOCK_KV / 2; ++i) s[i] = softmax.weight(s, i);
    if (CHAINED) {
      values.finish_first(s);
      finish_values();
    }
    round_and_sum(weights, softmax.sum, [&](int i) { return s[i]; });
    drop(weights, scores, origin);
  }

  DEVICE void step(int stop) {
    const Scores scores = scores_of(work);
    const FragmentOrigin<false> origin = compute_scores<true>(scores, stop);
    auto weight = [&](int i) { return softmax.weight(s, i); };
    float factor[2] = {1.f, 1.f}, added[2];
    if (softmax.searching) softmax.search(s, scores, factor);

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
      if (!softmax.tracks_max && any_in_warp(overflowed)) {
        float again[2];
        softmax.tracks_max = true;
        softmax.search(s, scores, again);
        round_and_sum(weights, added, weight);
        factor[0] *= again[0];
        factor[1] *= again[1];
      }
#pragma unroll
      for (int i = 0; i < accumulators(VALUE_DIM); ++i) out[i] *= factor[i / 2 % 2];
    }
    softmax.sum[0] += added[0];
    softmax.sum[1] += added[1];
    drop(weights, scores, origin);
  }

  // Each warp stores its own rows, so the warps need not meet.
  DEVICE void write(const Work& tile, const Softmax& sums) {
    const int row = tile.row + WARP_ROWS * warp, q_len = p.scores.mask.q_len;
    if (row < 0) return;
    const Scores scores = scores_of(tile);
    const RowResult rows[2] = {sums.finish(0, scores), sums.finish(1, scores)};
    const Staging<OUT_PANELS> staging{OutRegion::address() + warp * OUT_PANELS * WARP_ROWS * ROW_BYTES};
    const float factors[2] = {rows[0].factor, rows[1].factor};
    staging.store(p.out, row, tile.head, tile.batch, out, factors);
    check_for_repair(p.scores.repair_flag, out, factors);
    write_lse(p.lse, p.lse_lo, u64(tile.batch * p.schedule.heads + tile.head) * q_len, row, q_len, rows);
  }

  DEVICE void run() {
    if (goes_last()) pass_turn();
    next_tile();  // There are no more blocks than tiles.
    first_step<false>();
    for (;;) {
      clear(out);
#pragma unroll 1
      for (int stop = first_stop() - 1; stop >= work.block_list.indices.begin; --stop) step(stop);
      const Work finished = work;
      const Softmax sums = softmax;
      queries.advance();
      if (CHAINS_TILES && next_tile()) {
        first_step<true>();
        write(finished, sums);
        continue;
      }
      start_values();
      finish_values();
      write(finished, sums);
      if (CHAINS_TILES || !next_tile()) break;
      first_step<false>();
    }
    if (warp / 4 == 0) wait_turn();  // Takes up the last turn that was passed.
    wait_stores_read();              // Shared memory must outlive the last store.
  }
};

KERNEL(THREADS, 1) jaxattn_attention_sm90_forward(PARAMS(Params) p) {
  static_assert(THREADS == WARPGROUP_THREADS * (1 + WARPGROUPS));
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    prefetch_map(query_map(p));
    prefetch_map(key_map(p));
    prefetch_map(p.value);
    prefetch_map(p.out);
    QueryRing::init(1, 4 * working_groups(p));
    KeyRing::init(1, 4 * working_groups(p));
    ValueRing::init(1, 4 * working_groups(p));
    fence_barrier_init();
  }
  sync_block();

  if (warp < 4) {
    shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
    if (warp == 0 && elect_one()) produce(p);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    if (WARPGROUPS == 2 || warp / 4 <= working_groups(p)) Consumer(p, warp - 4).run();
  }
}
