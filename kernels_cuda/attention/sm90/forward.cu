// FlashAttention's forward pass on Hopper, for head dims up to 256. CTAs are persistent; a tile is up to BLOCK_Q
// queries of one head.
//
//   warp 0       the producer: one thread claims tiles and loads Q, K and V by TMA
//   warps 4...   consumer warpgroups of 64 queries each. A step starts this block's QK^T and the previous block's PV,
//                then does this block's softmax. Warpgroups take turns to start their GEMMs (ping-pong), so the tensor
//                cores serve one while the others do their softmax.
//
// Barriers: `full` and `empty` for each buffer of Q, K and V; named barrier 1 + g is warpgroup g's turn.
//
// A tile visits its KV blocks last to first, so the diagonal comes first and the loop that follows needs no mask.
//
// Constants: VALUE_DIM; those of attention/packed_mask.cuh, attention/scores.cuh and rotary.cuh; and ForwardTiles in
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
  u32* tile_counter;    // Counts claimed tiles from zero, if TILE_WORK_VARIES. Equal tiles go round-robin.
  ScoreParams scores;
  BlockListParams block_lists;
  TileSchedule schedule;
  int heads_per_kv;
  // Tiles are laid out backwards from this row, so that the partial tile is the cheapest one of a causal head.
  int q_end;
  TensorMap query_pe;
  LoadMap key_pe;
  BroadcastTensor packed_mask;
  int warpgroups;  // The active consumer warpgroups: two of three, where shorter tiles fit the call better.
};

DEVICE JoinedMap<TensorMap> query_map(const Params& p) { return {p.query, p.query_pe}; }
DEVICE JoinedMap<LoadMap> key_map(const Params& p) { return {p.key, p.key_pe, SHARES_ROTARY_KEY}; }

// A tile's description, which reaches the consumers as the stage metadata of its Q. An empty block list means that no
// tiles are left.
struct alignas(16) Work {
  int row, head, batch;
  SeqInfo seq;
  BlockList block_list;
};

constexpr int WARPGROUPS = BLOCK_Q / WARPGROUP_ROWS;
// With a second buffer for Q, a tile's first QK^T overlaps the previous tile's last PV.
constexpr bool CHAINS_TILES = Q_STAGES > 1;

using QueryTile = Tile<BLOCK_Q, HEAD_DIM>;
using KeyTile = Tile<BLOCK_KV, HEAD_DIM>;
using ValueTile = Tile<BLOCK_KV, VALUE_DIM>;
using QueryRing = Ring<SharedStart, Q_STAGES, QueryTile::BYTES, Work>;
using KeyRing = Ring<QueryRing, 2, KeyTile::BYTES>;
using ValueRing = Ring<KeyRing, 2, ValueTile::BYTES>;
using OutRegion = Region<ValueRing, OUT_PANELS * BLOCK_Q * ROW_BYTES>;

DEVICE int active_warpgroups(const Params& p) { return WARPGROUPS == 2 ? 2 : p.warpgroups; }
DEVICE int tile_rows(const Params& p) { return active_warpgroups(p) * WARPGROUP_ROWS; }

// ---------------------------------------------------------------- producer

DEVICE Work work_at(const Params& p, u32 tile_index) {
  const TileCoord coord = tile_coord_of(p.schedule, tile_index);
  const int row = p.q_end - (coord.rank + 1) * tile_rows(p);
  const Mask mask = Mask::of(p.scores.mask, coord.batch);
  const Span range = mask.keys_seen_by({max(row, 0), row + tile_rows(p)}).blocks(BLOCK_KV);
  BlockList block_list = BlockList::of(p.block_lists, coord.batch, coord.head, row / tile_rows(p), range);
  // A tile that sees no key still has zeros to write. It visits one block, all of which is masked.
  block_list.indices.end = max(block_list.indices.end, 1);
  return {row, coord.head, coord.batch, mask.seq, block_list};
}

template <typename TileType, typename RingType, typename Map>
DEVICE void load_stage(RingType& ring, const Map& map, int row, int head, int batch, int bytes = TileType::BYTES) {
  ring.full().arrive_expecting(bytes);
  TileType{ring.data()}.load(map, row, head, batch, ring.full());
  ring.advance();
}

// Loads in the order of use, so each block's V stays pending until the next block's K has been requested.
DEVICE void produce(const Params& p) {
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  int pending_row = -1, pending_head = 0, pending_batch = 0;
  auto load_pending_values = [&] {
    if (pending_row < 0) return;
    values.wait_empty();
    load_stage<ValueTile>(values, p.value, pending_row, pending_head, pending_batch);
  };
  // Padded queries need not be loaded as zeros, because all their scores are masked.
  auto load_queries = [&](const Work& work) {
    queries.wait_empty();
    queries.set_metadata(work);
    load_stage<QueryTile>(queries, query_map(p), work.row, work.head, work.batch,
                          QueryTile::BYTES / BLOCK_Q * tile_rows(p));
  };

  for (u32 tile_index = block_index(); tile_index < tile_count(p.schedule);) {
    const Work work = work_at(p, tile_index);
    const int kv_head = floor_div(work.head, p.heads_per_kv);
    if constexpr (CHAINS_TILES) {
      load_queries(work);
    } else {
      QueryTile::prefetch(query_map(p), work.row, work.head, work.batch);
    }
    const SeqStart start = SeqStart::of(work.batch, p.scores.mask.kv_len, work.seq.kv_len);
    const Span indices = work.block_list.indices;
#pragma unroll 1
    for (int index = indices.end - 1; index >= indices.begin; --index) {
      const int row = start.row + work.block_list.at(p.block_lists, index).block * BLOCK_KV;
      // The next tile is claimed as late as possible, but with one wait left to hide the atomic's latency.
      if (index == indices.begin) {
        tile_index = block_count() + (TILE_WORK_VARIES ? fetch_increment(p.tile_counter) : tile_index);
      }
      keys.wait_empty();
      load_stage<KeyTile>(keys, key_map(p), row, kv_head, start.batch);
      load_pending_values();
      if (!CHAINS_TILES && index == indices.end - 1) load_queries(work);
      pending_row = row;
      pending_head = kv_head;
      pending_batch = start.batch;
    }
  }
  load_pending_values();
  queries.wait_empty();
  queries.set_metadata({});
  queries.full().arrive();
  if (WATCHDOG) values.drain();
}

// ---------------------------------------------------------------- consumers

struct Consumer {
  const Params& p;
  const int warp;  // This warp owns rows 16 warp to 16 warp + 15 of a tile.
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  Work work;
  Softmax softmax;
  BlockEntry entry;  // With a block mask, the next block to score, to which `bias` and `mask_bits` belong.
  BiasFragment<BLOCK_KV / 2, false> bias;
  MaskFragment<BLOCK_KV / 2> mask_bits;
  float s[BLOCK_KV / 2];
  u32 probs[BLOCK_KV / 4];  // P, rounded, as the A operand of the PV GEMM.
  float out[accumulators(VALUE_DIM)];

  DEVICE Consumer(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE void wait_turn() const { sync_named(1 + warp / 4, 2 * WARPGROUP_THREADS); }
  DEVICE bool goes_last() const { return warp / 4 == active_warpgroups(p) - 1; }
  DEVICE void pass_turn() const { arrive_named(goes_last() ? 1 : 2 + warp / 4, 2 * WARPGROUP_THREADS); }

  DEVICE Scores scores_of(const Work& tile) const { return {p.scores, tile.seq, tile.batch, tile.head}; }
  DEVICE FragmentOrigin<false> origin_of(int block) const { return {work.row + WARP_ROWS * warp, block * BLOCK_KV}; }
  DEVICE int first_index() const { return work.block_list.indices.end - 1; }

  DEVICE bool next_tile() {
    queries.wait_full();
    work = queries.metadata();
    work.row = warp_uniform(work.row);
    work.seq = work.seq.uniform();
    work.block_list = work.block_list.uniform();
    if (work.block_list.indices.empty()) return false;
    if (HAS_BLOCK_MASK) load_bias_and_mask(scores_of(work), work.block_list.at(p.block_lists, first_index()));
    return true;
  }

  // A block's bias and mask are loaded a whole step ahead, because they may have to come from device memory.
  DEVICE void load_bias_and_mask(const Scores& scores, BlockEntry next) {
    entry = next.uniform();
    scores.load_bias(bias, origin_of(entry.block));
    mask_bits.load(p.packed_mask, work.batch, work.head, origin_of(entry.block));
  }

  // Starts a block's QK^T and, if WITH_PV, the previous block's PV. Returns with the block's scores in `s`.
  template <bool WITH_PV>
  DEVICE FragmentOrigin<false> compute_scores(const Scores& scores, int index) {
    const bool is_last = index == work.block_list.indices.begin;
    const BlockEntry next = work.block_list.at(p.block_lists, is_last ? index : index - 1);
    keys.wait_full();
    wait_turn();
    start_mma(s, QueryTile{queries.data()}.over_columns(warp / 4 * WARPGROUP_ROWS),
              KeyTile{keys.data()}.over_columns());
    if (WITH_PV) start_pv();
    pass_turn();
    wgmma_wait<WITH_PV ? 1 : 0>();
    pin(s);
    keys.release();
    queries.release_if(is_last);

    const BlockEntry current = HAS_BLOCK_MASK ? entry : work.block_list.at(p.block_lists, index);
    const FragmentOrigin<false> origin = origin_of(current.block);
    scores.evaluate(s, bias, origin, current.kind);
    if (PACKS_MASK && current.kind.is_partial()) mask_bits.hide(s, origin);
    if (HAS_BLOCK_MASK) load_bias_and_mask(scores, next);
    return origin;
  }

  DEVICE void start_pv() {
    values.wait_full();
    start_accumulating(out, probs, ValueTile{values.data()}.over_rows());
  }
  DEVICE void finish_pv() {
    wgmma_wait<0>();
    pin(out);
    pin(probs);
    values.release();
  }

  // Handles a tile's first block. With CHAINED, the previous tile still has its last PV to run.
  template <bool CHAINED>
  DEVICE void first_step() {
    const Scores scores = scores_of(work);
    const FragmentOrigin<false> origin = compute_scores<CHAINED>(scores, first_index());
    softmax = {};
    float unused[2];
    softmax.update_max(s, scores, unused);
#pragma unroll
    for (int i = 0; i < BLOCK_KV / 2; ++i) s[i] = softmax.probability(s, i);
    if (CHAINED) {
      values.finish_first(s);
      finish_pv();
    }
    round_and_sum(probs, softmax.sum, [&](int i) { return s[i]; });
    drop(probs, scores, origin);
  }

  // Handles each later block.
  DEVICE void step(int index) {
    const Scores scores = scores_of(work);
    const FragmentOrigin<false> origin = compute_scores<true>(scores, index);
    auto probability = [&](int i) { return softmax.probability(s, i); };
    float factor[2] = {1.f, 1.f}, block_sum[2];
    if (softmax.needs_max) softmax.update_max(s, scores, factor);

    // The PV GEMM reads `probs` until it ends, so the first few new probabilities wait in spare registers.
    float early[EARLY_PROBS ? EARLY_PROBS : 1];
    if constexpr (EARLY_PROBS > 0) {
#pragma unroll
      for (int i = 0; i < EARLY_PROBS; ++i) early[i] = probability(i);
      values.finish_first(early);
    }
    finish_pv();
    round_and_sum(probs, block_sum, [&](int i) { return i < EARLY_PROBS ? early[i] : probability(i); });

    // If `row_max` lagged too far, the block is redone; see softmax.cuh. `out` is rescaled only if `row_max` moved.
    const bool overflowed = fmaxf(block_sum[0], block_sum[1]) > Softmax::SUM_LIMIT;
    if (any_in_warp(overflowed || factor[0] != 1.f || factor[1] != 1.f)) {
      if (!softmax.tracks_max && any_in_warp(overflowed)) {
        float redo_factor[2];
        softmax.tracks_max = true;
        softmax.update_max(s, scores, redo_factor);
        round_and_sum(probs, block_sum, probability);
        factor[0] *= redo_factor[0];
        factor[1] *= redo_factor[1];
      }
#pragma unroll
      for (int i = 0; i < accumulators(VALUE_DIM); ++i) out[i] *= factor[i / 2 % 2];
    }
    softmax.sum[0] += block_sum[0];
    softmax.sum[1] += block_sum[1];
    drop(probs, scores, origin);
  }

  // Stores the normalised output and the log-sum-exp. Each warp stores its own rows, so the warps need not sync.
  DEVICE void epilogue(const Work& tile, const Softmax& tile_softmax) {
    const int row = tile.row + WARP_ROWS * warp, q_len = p.scores.mask.q_len;
    if (row < 0) return;
    const Scores scores = scores_of(tile);
    const RowResult rows[2] = {tile_softmax.finish(0, scores), tile_softmax.finish(1, scores)};
    const Staging<OUT_PANELS> staging{OutRegion::address() + warp * OUT_PANELS * WARP_ROWS * ROW_BYTES};
    const float factors[2] = {rows[0].factor, rows[1].factor};
    staging.store(p.out, row, tile.head, tile.batch, out, factors);
    check_for_repair(p.scores.repair_flag, out, factors);
    write_lse(p.lse, p.lse_lo, p.scores.max_logits, u64(tile.batch * p.schedule.heads + tile.head) * q_len, row, q_len,
              rows);
  }

  DEVICE void run() {
    if (goes_last()) pass_turn();
    next_tile();  // This finds a tile, because there are no more CTAs than tiles.
    first_step<false>();
    for (;;) {
      clear(out);
#pragma unroll 1
      for (int index = first_index() - 1; index >= work.block_list.indices.begin; --index) step(index);
      const Work finished = work;
      const Softmax tile_softmax = softmax;
      queries.advance();
      if (CHAINS_TILES && next_tile()) {
        first_step<true>();
        epilogue(finished, tile_softmax);
        continue;
      }
      start_pv();
      finish_pv();
      epilogue(finished, tile_softmax);
      if (CHAINS_TILES || !next_tile()) break;
      first_step<false>();
    }
    if (warp / 4 == 0) wait_turn();  // This consumes the last turn that was passed.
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
    QueryRing::init(1, 4 * active_warpgroups(p));
    KeyRing::init(1, 4 * active_warpgroups(p));
    ValueRing::init(1, 4 * active_warpgroups(p));
    fence_barrier_init();
  }
  sync_block();

  if (warp < 4) {
    shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
    if (warp == 0 && elect_one()) produce(p);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    if (WARPGROUPS == 2 || warp / 4 <= active_warpgroups(p)) Consumer(p, warp - 4).run();
  }
}
