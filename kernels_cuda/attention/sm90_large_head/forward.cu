// Flash attention's forward pass on Hopper, for head dims above 256. CTAs are persistent. A tile is 64 queries of one
// head, and visits its key blocks last to first. roles.cuh gives the warp roles, and slots.cuh the barriers.
//
// Constants: those of slots.cuh and attention/scores.cuh.
#include "attention/sm90/load_map.cuh"
#include "attention/sm90_large_head/roles.cuh"
#include "attention/tile_scheduler.cuh"

struct Params {
  TensorMap query;
  LoadMap key, value;
  TensorMap out;
  float *lse, *lse_lo;  // [batch, heads, q_len]
  u32* claimed;         // The CTAs claim tiles from this counter, which starts at zero.
  ScoreParams scores;
  BlockListParams block_lists;
  TileSchedule schedule;
  int heads_per_kv;
};

struct alignas(16) Work {
  int row, head, batch;
  SeqInfo seq;

  DEVICE Work uniform() const { return {warp_uniform(row), warp_uniform(head), warp_uniform(batch), seq.uniform()}; }
};

struct alignas(16) KeyBlock {
  Coordinates at;  // The block's coordinates in the tensor maps of K and V.
  BlockEntry entry;
};

// The first warp of one PV warpgroup claims tiles and loads Q and K; the first warp of the other loads V.
struct Loader {
  static constexpr int ARRIVALS = 1;
  static constexpr bool GATHERS = false;
  using TileMetadata = Work;
  static constexpr int KEY_WARP = 0, VALUE_WARP = 4;

  const Params& p;
  const int warp;
  u32 next_tile = block_index();  // Only lane 0 keeps this up to date.
  int kv_head = 0;
  SeqStart start = {};
  BlockList block_list = {};  // The tile's blocks that are still to be loaded.
  bool ended = false;

  DEVICE Loader(const Params& p, int warp) : p(p), warp(warp) {}

  template <typename Metadata, typename Map>
  static DEVICE void load(const Slot& slot, SlotKind kind, const Metadata& metadata, const Map& map, Coordinates at) {
    slot.wait_empty();
    if (elect_one()) {
      slot.set_metadata(kind, metadata);
      kind == SlotKind::END ? slot.keys_full(0).arrive() : slot.expect_keys();
#pragma unroll
      for (int i = 0; i < KEY_PANELS && kind != SlotKind::END; ++i) {
        tma_load(slot.panel(i), map, {i * PANEL_COLUMNS, at.row, at.matrix, at.batch}, slot.panel_full(i));
      }
    }
    sync_warp();
  }

  // Padded queries need not be loaded as zeros, because all their scores are replaced.
  DEVICE void open_tile(const Slot& slot) {
    const u32 index = warp_uniform(next_tile);
    ended = index >= tile_count(p.schedule);
    if (ended) return load(slot, SlotKind::END, 0, p.query, {});
    const TileCoord coord = tile_coord_of(p.schedule, index);
    const int tile = p.schedule.tiles_per_head - 1 - coord.rank, row = tile * BLOCK;
    const Mask mask = Mask::of(p.scores.mask, coord.batch);
    load(slot, SlotKind::QUERIES, Work{row, coord.head, coord.batch, mask.seq}, p.query,
         {0, row, coord.head, coord.batch});
    const Span range = mask.keys_seen_by({row, row + BLOCK}).blocks(BLOCK);
    block_list = BlockList::of(p.block_lists, coord.batch, coord.head, tile, range).uniform();
    kv_head = warp_uniform(floor_div(coord.head, p.heads_per_kv));
    start = SeqStart::of(warp_uniform(coord.batch), p.scores.mask.kv_len, mask.seq.uniform().kv_len);
  }

  DEVICE void refill(const Slot& slot) {
    if (warp != KEY_WARP || ended) return;
    if (block_list.indices.empty()) {
      open_tile(slot);
    } else {
      const BlockEntry entry = block_list.at(p.block_lists, --block_list.indices.end);
      const Coordinates at = {0, start.row + entry.block * BLOCK, kv_head, start.batch};
      load(slot, SlotKind::KEYS, KeyBlock{at, entry}, p.key, at);
    }
    // The next tile is claimed as late as possible, but with a block left to hide the atomic's latency.
    if (!block_list.indices.empty()) return;
    if (lane_index() == 0) next_tile = block_count() + fetch_increment(p.claimed);
    sync_warp();
  }

  DEVICE void after_keys(const Slot& slot) const {
    if (warp != VALUE_WARP) return;
    using ValueTile = Tile<BLOCK, VALUE_DIM>;  // A PV warpgroup may have columns past these, which it never stores.
    producer_wait(slot.qk_done(), slot.parity);
    const bool has_values = slot.kind() == SlotKind::KEYS;
    const Coordinates at = slot.metadata<KeyBlock>().at;
    const int row = warp_uniform(at.row), head = warp_uniform(at.matrix), batch = warp_uniform(at.batch);
    if (elect_one()) {
      slot.values_full().arrive_expecting(has_values ? ValueTile::BYTES : 0);
      if (has_values) ValueTile{slot.panel(0)}.load(p.value, row, head, batch, slot.values_full());
    }
    sync_warp();
  }

  DEVICE void wait_values(const Slot& slot) const { producer_wait(slot.values_full(), slot.parity); }
};

struct ScorePolicy {
  const Params& p;
  const Work work;
  const int first_query;  // The first of the warp's 16 queries.
  const Scores scores;
  BlockEntry entry;
  BiasFragment<BLOCK / 2, false> bias;

  DEVICE ScorePolicy(const Params& p, int warp, const Slot& slot)
      : p(p),
        work(slot.metadata<Work>().uniform()),
        first_query(work.row + WARP_ROWS * warp),
        scores(p.scores, work.seq, work.batch, work.head) {}

  DEVICE FragmentOrigin<false> origin() const { return {first_query, entry.block * BLOCK}; }

  DEVICE void begin_block(const Slot& slot) {
    entry = slot.metadata<KeyBlock>().entry.uniform();
    scores.load_bias(bias, origin());
  }

  DEVICE FragmentOrigin<false> evaluate(float (&s)[BLOCK / 2], const Slot&) {
    scores.evaluate(s, bias, origin(), entry.kind);
    return origin();
  }

  DEVICE void finish_tile(const Softmax& softmax, float (&factors)[2]) const {
    const RowResult rows[2] = {softmax.finish(0, scores), softmax.finish(1, scores)};
    const int q_len = p.scores.mask.q_len;
    write_lse(p.lse, p.lse_lo, p.scores.max_logits, u64(work.batch * p.schedule.heads + work.head) * q_len, first_query,
              q_len, rows);
    factors[0] = rows[0].factor;
    factors[1] = rows[1].factor;
  }
};

KERNEL(THREADS, 1) jaxattn_attention_sm90_large_head_forward(PARAMS(Params) p) {
  if (thread_index() == 32) {
    prefetch_map(p.query);
    prefetch_map(p.key);
    prefetch_map(p.value);
    prefetch_map(p.out);
  }
  run_roles<ScorePolicy, Loader>(
      p, [&](const Work& work, int warp, const PvOutput& out, const float (&factors)[2], PvStaging staging) {
        const int row = work.row + warp % 4 * WARP_ROWS;
        check_for_repair(p.scores.repair_flag, out, factors);
        staging.store(p.out, row, work.head, work.batch, out, factors, warp / 4 * PV_COLUMNS);
      });
}
