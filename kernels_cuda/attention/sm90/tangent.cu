// The tangent pass on Hopper, for head dims up to 256; attention/tangent.cuh gives the formulas. CTAs are persistent,
// and a tile is 128 queries of one head. Each buffer holds a tile of an array and, behind it, that of its tangent.
//
//   warp 0        the producer: one thread claims tiles and loads by TMA
//   warps 4..11   two consumer warpgroups of 64 queries each. A step runs the previous block's W V and P dV and this
//                 block's S and dS, and then computes P and W. The warpgroups take turns to start their GEMMs.
//
// Barriers: `full` and `empty` for each buffer of queries, keys and values; named barrier 1 + g is warpgroup g's turn.
//
// Constants: HEAD_DIM; those of attention/packed_mask.cuh and attention/tangent.cuh; and Tiles in
// jaxattn/_backends/cuda/attention/sm90/tangent.py.
#include "arch/sm90/mma.cuh"
#include "arch/sm90/pipeline.cuh"
#include "attention/packed_mask.cuh"
#include "attention/sm90/load_map.cuh"
#include "attention/tangent.cuh"
#include "attention/tile_scheduler.cuh"

// The tensor maps of an array and of its tangent, if it has one.
struct DualMap {
  LoadMap primal, tangent;
};

struct Params {
  DualMap query, key, value;
  TensorMap out, d_out;  // The first serves only to prefetch.
  TangentParams tangents;
  u32* tile_counter;  // Counts claimed tiles from zero, if TILE_WORK_VARIES. Equal tiles go round-robin.
  ScoreParams scores;
  BlockListParams block_lists;
  TileSchedule schedule;
  int heads_per_kv;
  BroadcastTensor packed_mask;
};

// The stage metadata of a tile's queries. An empty block list means that no tiles are left.
struct alignas(16) Work {
  int row, head, batch;
  SeqInfo seq;
  BlockList block_list;
};

constexpr int BLOCK_Q = 2 * WARPGROUP_ROWS, CONSUMER_WARPS = BLOCK_Q / WARP_ROWS;

// A ring whose stages hold a tile and, if HAS_TANGENT, its tangent.
template <typename Before, int STAGES, typename TileType, bool HAS_TANGENT, typename Metadata = u64>
struct DualRing : Ring<Before, STAGES, (1 + HAS_TANGENT) * TileType::BYTES, Metadata> {
  DEVICE TileType primal() const { return {this->data()}; }
  DEVICE TileType tangent() const { return {this->data() + TileType::BYTES}; }

  // Fills the current stage, which must be empty, and moves on.
  DEVICE void load(const DualMap& maps, SeqStart start, int row, int head) {
    this->full().arrive_expecting((1 + HAS_TANGENT) * TileType::BYTES);
    primal().load(maps.primal, start.row + row, head, start.batch, this->full());
    if constexpr (HAS_TANGENT) tangent().load(maps.tangent, start.row + row, head, start.batch, this->full());
    this->advance();
  }
};

using QueryTile = Tile<BLOCK_Q, HEAD_DIM>;
using KeyTile = Tile<BLOCK_KV, HEAD_DIM>;
using QueryRing = DualRing<SharedStart, 1, QueryTile, HAS_D_QUERY, Work>;
using KeyRing = DualRing<QueryRing, KEY_STAGES, KeyTile, HAS_D_KEY>;
using ValueRing = DualRing<KeyRing, VALUE_STAGES, Tile<BLOCK_KV, VALUE_DIM>, HAS_D_VALUE>;
using StagingRegion = Region<ValueRing, BLOCK_Q * ROW_BYTES>;

// ---------------------------------------------------------------- producer

DEVICE Work work_at(const Params& p, u32 tile_index) {
  const TileCoord coord = tile_coord_of(p.schedule, tile_index);
  const int tile = p.schedule.tiles_per_head - 1 - coord.rank, row = tile * BLOCK_Q;
  const Mask mask = Mask::of(p.scores.mask, coord.batch);
  const Span range = mask.keys_seen_by({row, row + BLOCK_Q}).blocks(BLOCK_KV);
  Work work = {row, coord.head, coord.batch, mask.seq,
               BlockList::of(p.block_lists, coord.batch, coord.head, tile, range)};
  // A tile that sees no key still has results to write, so it visits one block, all of which is masked.
  work.block_list.indices.end = max(work.block_list.indices.end, 1);
  return work;
}

DEVICE void produce(const Params& p) {
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  for (u32 tile_index = block_index(); tile_index < tile_count(p.schedule);) {
    const Work work = work_at(p, tile_index);
    const int kv_head = floor_div(work.head, p.heads_per_kv);
    const SeqStart q_start = SeqStart::of(work.batch, p.scores.mask.q_len, work.seq.q_len);
    const SeqStart kv_start = SeqStart::of(work.batch, p.scores.mask.kv_len, work.seq.kv_len);
    QueryTile::prefetch(p.query.primal, q_start.row + work.row, work.head, q_start.batch);
    if (HAS_D_QUERY) QueryTile::prefetch(p.query.tangent, q_start.row + work.row, work.head, q_start.batch);
    const Span indices = work.block_list.indices;
#pragma unroll 1
    for (int index = indices.begin; index < indices.end; ++index) {
      const int row = work.block_list.at(p.block_lists, index).block * BLOCK_KV;
      if (index == indices.end - 1) {
        tile_index = block_count() + (TILE_WORK_VARIES ? fetch_increment(p.tile_counter) : tile_index);
        Tile<BLOCK_Q, VALUE_DIM>::prefetch(p.out, work.row, work.head, work.batch);
      }
      keys.wait_empty();
      keys.load(p.key, kv_start, row, kv_head);
      // The queries follow the first keys, because their one buffer may come free later.
      if (index == indices.begin) {
        queries.wait_empty();
        queries.set_metadata(work);
        queries.load(p.query, q_start, work.row, work.head);
      }
      values.wait_empty();
      values.load(p.value, kv_start, row, kv_head);
    }
  }
  queries.wait_empty();
  queries.set_metadata({});
  queries.full().arrive();
  if (WATCHDOG) values.drain();
}

// ---------------------------------------------------------------- consumers

struct Consumer {
  static constexpr bool HAS_D_QK = HAS_D_QUERY || HAS_D_KEY;

  const Params& p;
  const int warp;  // This warp owns rows 16 warp to 16 warp + 15 of a tile.
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  Work work;
  BlockEntry next;  // The block of the next step, which is looked up a step ahead.
  TangentRows<BLOCK_KV / 2> rows;
  u32 probs[BLOCK_KV / 4], weighted[BLOCK_KV / 4];  // P and W, rounded, as A operands.
  float d_out[accumulators(VALUE_DIM)];

  DEVICE Consumer(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE int first_row() const { return work.row + WARP_ROWS * warp; }
  DEVICE void wait_turn() const { sync_named(1 + warp / 4, 2 * WARPGROUP_THREADS); }
  DEVICE void pass_turn() const { arrive_named(2 - warp / 4, 2 * WARPGROUP_THREADS); }

  DEVICE bool next_tile() {
    queries.wait_full();
    const Work w = queries.metadata();
    work = {warp_uniform(w.row), w.head, w.batch, w.seq.uniform(), w.block_list.uniform()};
    return !work.block_list.indices.empty();
  }

  DEVICE void start_scores(float (&s)[BLOCK_KV / 2], float (&d_s)[BLOCK_KV / 2]) const {
    const auto issue = [&](float* d, QueryTile q, KeyTile k, bool accumulate) {
      const auto a = q.over_columns(warp / 4 * WARPGROUP_ROWS);
#pragma unroll
      for (int i = 0; i < a.STEPS; ++i) {
        Wgmma<Element, BLOCK_KV>::from_shared<false, false>(d, a.slice(i), k.over_columns().slice(i), accumulate || i);
      }
    };
    wgmma_fence();
    issue(s, queries.primal(), keys.primal(), false);
    if (HAS_D_QUERY) issue(d_s, queries.tangent(), keys.primal(), false);
    if (HAS_D_KEY) issue(d_s, queries.primal(), keys.tangent(), HAS_D_QUERY);
    wgmma_commit();
  }

  DEVICE void start_values() {
    if (HAS_D_VALUE) pin(probs);
    start_accumulating(d_out, weighted, values.primal().over_rows());
    if constexpr (HAS_D_VALUE) start_accumulating(d_out, probs, values.tangent().over_rows());
  }
  template <int PENDING>
  DEVICE void finish_values() {
    wgmma_wait<PENDING>();
    pin(d_out);
    pin(weighted);
    if (HAS_D_VALUE) pin(probs);
    values.release();
  }

  // Leaves a block's P and W in `probs` and `weighted`. Unless it IS_FIRST, it first multiplies the previous block's.
  template <bool IS_FIRST>
  DEVICE void step(const Tangents& tangents, int index) {
    const bool is_last = index == work.block_list.indices.end - 1;
    const BlockEntry entry = HAS_PREPASS ? next.uniform() : next;
    next = work.block_list.at(p.block_lists, is_last ? index : index + 1);
    const FragmentOrigin<false> origin = {first_row(), entry.block * BLOCK_KV};
    MaskFragment<BLOCK_KV / 2> mask_bits;
    mask_bits.load(p.packed_mask, work.batch, work.head, origin);
    rows.load_bias(tangents, origin);

    float s[BLOCK_KV / 2], d_s[BLOCK_KV / 2];
    // The GEMMs overwrite these. Left undefined, they make ptxas serialise the GEMMs of some calls with a pre-pass.
    if (HAS_PREPASS) clear(s);
    if (HAS_PREPASS || !HAS_D_QK) clear(d_s);
    pin(s);
    if (HAS_D_QK) pin(d_s);
    if (!IS_FIRST) values.wait_full();
    keys.wait_full();
    wait_turn();
    if (!IS_FIRST) start_values();
    start_scores(s, d_s);
    pass_turn();
    if (!IS_FIRST) finish_values<1>();
    wgmma_wait<0>();
    pin(s);
    if (HAS_D_QK) pin(d_s);
    keys.release();
    queries.release_if(is_last);

    if (PACKS_MASK && entry.kind.is_partial()) mask_bits.hide(s, origin);
    rows.evaluate(tangents, s, d_s, origin, entry.kind);
    round_into(weighted, d_s);
    round_into(probs, s);
    pin(weighted);
    if (HAS_D_VALUE) pin(probs);
  }

  DEVICE void run_tile() {
    const Tangents tangents(p.tangents, Scores(p.scores, work.seq, work.batch, work.head), work.batch, work.head);
    rows.start(tangents, first_row());
    const Span indices = work.block_list.indices;
    next = work.block_list.at(p.block_lists, indices.begin);
    step<true>(tangents, indices.begin);
    clear(d_out);
#pragma unroll 1
    for (int index = indices.begin + 1; index < indices.end; ++index) step<false>(tangents, index);
    queries.advance();

    const OutFragment<accumulators(VALUE_DIM)> out(tangents, {first_row(), 0});
    values.wait_full();
    wait_turn();
    start_values();
    pass_turn();
    finish_values<0>();
    rows.finish_rows(tangents, first_row());
    rows.finish(tangents, d_out, out);
    const Staging<1> staging{StagingRegion::address() + warp * WARP_ROWS * ROW_BYTES};
    staging.store(p.d_out, first_row(), work.head, work.batch, d_out, {1.f, 1.f});
    check_for_repair(p.scores.repair_flag, d_out);
  }

  DEVICE void run() {
    if (warp / 4 == 1) pass_turn();
    while (next_tile()) run_tile();
    if (warp / 4 == 0) wait_turn();  // This consumes the last turn that was passed.
    wait_stores_read();              // Shared memory must outlive the last store.
  }
};

KERNEL(THREADS, 1) jaxattn_attention_sm90_tangent(PARAMS(Params) p) {
  static_assert(THREADS == WARPGROUP_THREADS + 32 * CONSUMER_WARPS);
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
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
