// FlashAttention's forward pass on Hopper, for head dims up to 256. CTAs are persistent; a tile is up to BLOCK_Q
// queries of one head.
//
//   warp 0       the producer: one thread claims tiles and loads Q, K and V by TMA
//   warps 4...   the consumer warpgroups of forward_consumer.cuh, which gives the barriers
//
// Constants: VALUE_DIM; those of attention/packed_mask.cuh, attention/scores.cuh and rotary.cuh; and ForwardTiles in
// jaxattn/_backends/cuda/attention/sm90/tiles.py.
#include "attention/packed_mask.cuh"
#include "attention/sm90/forward_consumer.cuh"
#include "attention/sm90/rotary.cuh"
#include "attention/sm90/staged_bias.cuh"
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
  TensorMap bias;  // For STAGES_BIAS.
};

DEVICE JoinedMap<TensorMap> query_map(const Params& p) { return {p.query, p.query_pe}; }
DEVICE JoinedMap<LoadMap> key_map(const Params& p) { return {p.key, p.key_pe, SHARES_ROTARY_KEY}; }

// A tile's description, which reaches the consumers as the stage metadata of its Q. An empty block list means that no
// tiles are left.
struct alignas(16) Work {
  int row, head, batch;
  SeqInfo seq;
  BlockList block_list;
  BlockEntry first;  // With a pre-pass, the entry to visit first, which the consumers then need not wait for.
};

using QueryRing = Ring<SharedStart, Q_STAGES, QueryTile::BYTES, Work>;
using KeyRing = Ring<QueryRing, KV_STAGES, KeyTile::BYTES>;
using ValueRing = Ring<KeyRing, KV_STAGES, ValueTile::BYTES>;
using OutRegion = Region<ValueRing, OUT_PANELS * BLOCK_Q * ROW_BYTES>;
using BiasBuffers = Ring<OutRegion, 4 * WARPGROUPS, STAGES_BIAS ? WARP_ROWS * BLOCK_KV * sizeof(Bias) : 0>;

DEVICE int active_warpgroups(const Params& p) { return WARPGROUPS == 2 ? 2 : p.warpgroups; }
DEVICE int tile_rows(const Params& p) { return active_warpgroups(p) * WARPGROUP_ROWS; }

// ---------------------------------------------------------------- producer

DEVICE Work work_at(const Params& p, u32 tile_index) {
  const TileCoord coord = MAY_HAVE_GLOBAL_TOKENS
                              ? tile_coord_with_lead(p.schedule, tile_index, p.schedule.tiles_per_head - 1)
                              : tile_coord_of(p.schedule, tile_index);
  const int row = p.q_end - (coord.rank + 1) * tile_rows(p);
  const Mask mask = Mask::of(p.scores.mask, coord.batch);
  const Span range = mask.keys_seen_by({max(row, 0), row + tile_rows(p)}).blocks(BLOCK_KV);
  BlockList block_list = BlockList::of(p.block_lists, coord.batch, coord.head, row / tile_rows(p), range);
  // A tile that sees no key still has zeros to write. It visits one block, all of which is masked.
  block_list.indices.end = max(block_list.indices.end, 1);
  return {row, coord.head, coord.batch, mask.seq, block_list, block_list.last(p.block_lists)};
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
    int listed = work.first.block;
#pragma unroll 1
    for (int index = indices.end - 1; index >= indices.begin; --index) {
      const int row = start.row + (HAS_PREPASS ? listed : index) * BLOCK_KV;
      listed = work.block_list.at(p.block_lists, index - 1).block;  // Before the first entry lies the header.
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

// The Policy of forward_consumer.cuh for a tile of one head's queries.
struct DensePolicy {
  using Queries = QueryRing;
  using Keys = KeyRing;
  using Values = ValueRing;
  static constexpr bool ALWAYS_HAS_TILE = true;  // There are no more CTAs than tiles.
  static constexpr bool KNOWS_FULL_BLOCKS = !HAS_PREPASS, MAY_SKIP = SKIPS_BLOCKS;

  const Params& p;
  const int warp;  // This warp owns rows 16 warp to 16 warp + 15 of a tile.
  Work work;
  BlockEntry entry;  // With a pre-pass, the next block to score, to which `bias` and `mask_bits` belong.
  BiasFragment<BLOCK_KV / 2, false> bias;
  StagedBias<BiasBuffers, BLOCK_KV / 2> staged_bias{warp};  // With STAGES_BIAS, this takes the place of `bias`.
  MaskFragment<BLOCK_KV / 2> mask_bits;

  DEVICE DensePolicy(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE int warpgroups() const { return active_warpgroups(p); }
  DEVICE Span indices() const { return work.block_list.indices; }
  DEVICE Scores scores_of(const Work& tile) const { return {p.scores, tile.seq, tile.batch, tile.head}; }
  DEVICE FragmentOrigin<false> origin_of(int block) const { return {work.row + WARP_ROWS * warp, block * BLOCK_KV}; }

  DEVICE bool open(const Queries& queries) {
    work = queries.metadata();
    work.row = warp_uniform(work.row);
    work.seq = work.seq.uniform();
    work.block_list = work.block_list.uniform();
    if (indices().empty()) return false;
    if (HAS_PREPASS) load_bias_and_mask(scores_of(work), work.first);
    return true;
  }

  // A block's bias and mask are loaded a whole step ahead, because they may have to come from device memory.
  DEVICE void load_bias_and_mask(const Scores& scores, BlockEntry next) {
    entry = next.uniform();
    if constexpr (STAGES_BIAS) {
      staged_bias.load(p.bias, p.scores.bias, work.batch, work.head, origin_of(entry.block));
    } else {
      scores.load_bias(bias, origin_of(entry.block));
    }
    mask_bits.load(p.packed_mask, work.batch, work.head, origin_of(entry.block));
  }

  // Looks up the block that follows this one.
  DEVICE BlockEntry begin_block(int index) const {
    return work.block_list.at(p.block_lists, index == indices().begin ? index : index - 1);
  }
  DEVICE void note_keys(BlockEntry, const Keys&) const {}

  DEVICE bool skips(const Scores& scores, int index) {
    const FragmentOrigin<false> origin = origin_of(entry.block);
    if (!entry.kind.hides_quadrant(origin.warp_row, origin.warp_column)) return false;
    load_bias_and_mask(scores, begin_block(index));
    return true;
  }

  DEVICE bool is_full(const Scores& scores, int index) const {
    return !scores.crosses_range<HAS_LENGTHS, BLOCK_KV / 2>(origin_of(index));
  }

  DEVICE FragmentOrigin<false> evaluate(ScoreBlock& s, const Scores& scores, int index, BlockEntry next) {
    const BlockEntry current = HAS_PREPASS ? entry : work.block_list.at(p.block_lists, index);
    const FragmentOrigin<false> origin = origin_of(current.block);
    if constexpr (STAGES_BIAS) {
      scores.evaluate(s, staged_bias, origin, current.kind);
      pin(s);  // The buffer must have been read before it is loaded again.
    } else {
      scores.evaluate(s, bias, origin, current.kind);
    }
    if (PACKS_MASK && current.kind.is_partial()) mask_bits.hide(s, origin);
    if (HAS_PREPASS && !(STAGES_BIAS && index == indices().begin)) load_bias_and_mask(scores, next);
    return origin;
  }

  // Stores the normalised output and the log-sum-exp. Each warp stores its own rows, so the warps need not sync.
  DEVICE void epilogue(const Work& tile, const Softmax& softmax, const Output& out) const {
    const int row = tile.row + WARP_ROWS * warp, q_len = p.scores.mask.q_len;
    if (row < 0) return;
    const Scores scores = scores_of(tile);
    const RowResult rows[2] = {softmax.finish(0, scores), softmax.finish(1, scores)};
    const Staging<OUT_PANELS> staging{OutRegion::address() + warp * OUT_PANELS * WARP_ROWS * ROW_BYTES};
    const float factors[2] = {rows[0].factor, rows[1].factor};
    staging.store(p.out, row, tile.head, tile.batch, out, factors);
    check_for_repair(p.scores.repair_flag, out, factors);
    write_lse(p.lse, p.lse_lo, p.scores.max_logits, u64(tile.batch * p.schedule.heads + tile.head) * q_len, row, q_len,
              rows);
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
    if (STAGES_BIAS) BiasBuffers::init(1, 1);
    fence_barrier_init();
  }
  sync_block();

  if (warp < 4) {
    shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
    if (warp == 0 && elect_one()) produce(p);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    if (WARPGROUPS == 2 || warp / 4 <= active_warpgroups(p)) {
      Consumer<DensePolicy>(p, warp - 4).run();
      wait_stores_read();  // Shared memory must outlive the last store.
    }
  }
}
