// Flash attention's forward pass on Hopper for widths above 256. Blocks are persistent; a tile is 64 queries of one
// head, and visits its key blocks last to first. roles.cuh says who does what, and slots.cuh names the barriers.
//
// Constants: those of slots.cuh and scores.cuh.
#include "common/schedule.cuh"
#include "sm90/wide/roles.cuh"

struct Params {
  TensorMap query;
  LoadMap key, value;
  TensorMap out;
  float *lse, *lse_rest;  // [batch, heads, q_len]
  u32* claimed;           // Counts tiles from zero.
  ScoreParams scores;
  RouteParams routes;
  Schedule schedule;
  int heads_per_kv;
};

struct alignas(16) Work {
  int row, head, batch;
  Extent extent;

  DEVICE Work uniform() const { return {warp_uniform(row), warp_uniform(head), warp_uniform(batch), extent.uniform()}; }
};

struct alignas(16) KeyBlock {
  Coordinates at;  // In the maps of K and V.
  Visit visit;
};

// The first warp of one mixer claims tiles and loads Q and K; that of the other loads V.
struct Loader {
  static constexpr int ARRIVALS = 1;
  static constexpr bool GATHERS = false;
  using TileNote = Work;
  static constexpr int KEY_WARP = 0, VALUE_WARP = 4;

  const Params& p;
  const int warp;
  u32 upcoming = block_index();  // The next tile; in lane 0.
  int kv_head = 0;
  Origin origin = {};
  Route route = {};  // What is left of it.
  bool ended = false;

  DEVICE Loader(const Params& p, int warp) : p(p), warp(warp) {}

  template <typename Note, typename Map>
  static DEVICE void load(const Slot& slot, Kind kind, const Note& note, const Map& map, Coordinates at) {
    slot.wait_empty();
    if (elect_one()) {
      slot.describe(kind, note);
      kind == Kind::END ? slot.keys_full(0).arrive() : slot.expect_keys();
#pragma unroll
      for (int i = 0; i < KEY_PANELS && kind != Kind::END; ++i) {
        tma_load(slot.panel(i), map, {i * PANEL_COLUMNS, at.row, at.head, at.batch}, slot.panel_full(i));
      }
    }
    sync_warp();
  }

  // Padded queries need no zeros: all their scores are replaced.
  DEVICE void open_tile(const Slot& slot) {
    const u32 index = warp_uniform(upcoming);
    ended = index >= tile_count(p.schedule);
    if (ended) return load(slot, Kind::END, 0, p.query, {});
    const Place place = place_of(p.schedule, index);
    const int tile = p.schedule.tiles_per_head - 1 - place.rank, row = tile * BLOCK;
    const Mask mask = Mask::of(p.scores.mask, place.batch);
    load(slot, Kind::QUERIES, Work{row, place.head, place.batch, mask.extent}, p.query,
         {0, row, place.head, place.batch});
    const Span range = mask.keys_seen_by({row, row + BLOCK}).blocks(BLOCK);
    route = Route::of(p.routes, place.batch, place.head, tile, range).uniform();
    kv_head = warp_uniform(floor_div(place.head, p.heads_per_kv));
    origin = Origin::of(warp_uniform(place.batch), p.scores.mask.kv_len, mask.extent.uniform().kv_len);
  }

  DEVICE void refill(const Slot& slot) {
    if (warp != KEY_WARP || ended) return;
    if (route.stops.empty()) {
      open_tile(slot);
    } else {
      const Visit visit = route.at(p.routes, --route.stops.end);
      const Coordinates at = {0, origin.row + visit.block * BLOCK, kv_head, origin.batch};
      load(slot, Kind::KEYS, KeyBlock{at, visit}, p.key, at);
    }
    // Claimed as late as possible, but with a block left to hide the atomic's latency.
    if (!route.stops.empty()) return;
    if (lane_index() == 0) upcoming = block_count() + fetch_increment(p.claimed);
    sync_warp();
  }

  DEVICE void after_keys(const Slot& slot) const {
    if (warp != VALUE_WARP) return;
    using ValueTile = Tile<BLOCK, VALUE_DIM>;  // A mixer may have columns past these, which it never stores.
    producer_wait(slot.scored(), slot.parity);
    const bool has_values = slot.kind() == Kind::KEYS;
    const Coordinates at = slot.note<KeyBlock>().at;
    const int row = warp_uniform(at.row), head = warp_uniform(at.head), batch = warp_uniform(at.batch);
    if (elect_one()) {
      slot.values_full().arrive_expecting(has_values ? ValueTile::BYTES : 0);
      if (has_values) ValueTile{slot.panel(0)}.load(p.value, row, head, batch, slot.values_full());
    }
    sync_warp();
  }

  DEVICE void wait_values(const Slot& slot) const { producer_wait(slot.values_full(), slot.parity); }
};

struct Rule {
  const Params& p;
  const Work work;
  const int first_query;  // Of the warp.
  const Scores scores;
  Visit visit;
  BiasFragment<BLOCK / 2, false> bias;

  DEVICE Rule(const Params& p, int warp, const Slot& slot)
      : p(p),
        work(slot.note<Work>().uniform()),
        first_query(work.row + WARP_ROWS * warp),
        scores(p.scores, work.extent, work.batch, work.head) {}

  DEVICE Corner<false> corner() const { return {first_query, visit.block * BLOCK}; }

  DEVICE void approach(const Slot& slot) {
    visit = slot.note<KeyBlock>().visit.uniform();
    scores.load_bias(bias, corner());
  }

  DEVICE Corner<false> evaluate(float (&s)[BLOCK / 2], const Slot&) {
    scores.evaluate(s, bias, corner(), visit.cell);
    return corner();
  }

  DEVICE void close(const Softmax& softmax, float (&factors)[2]) const {
    const RowResult rows[2] = {softmax.finish(0, scores), softmax.finish(1, scores)};
    const int q_len = p.scores.mask.q_len;
    write_lse(p.lse, p.lse_rest, u64(work.batch * p.schedule.heads + work.head) * q_len, first_query, q_len, rows);
    factors[0] = rows[0].factor;
    factors[1] = rows[1].factor;
  }
};

KERNEL(THREADS, 1) jaxattn_sm90_wide_forward(PARAMS(Params) p) {
  if (thread_index() == 32) {
    prefetch_map(p.query);
    prefetch_map(p.key);
    prefetch_map(p.value);
    prefetch_map(p.out);
  }
  run_roles<Rule, Loader>(
      p, [&](const Work& work, int warp, const MixerOutput& out, const float (&factors)[2], MixerStaging staging) {
        const int row = work.row + warp % 4 * WARP_ROWS;
        check_for_repair(p.scores.repair_flag, out, factors);
        staging.store(p.out, row, work.head, work.batch, out, factors, warp / 4 * MIXER_COLUMNS);
      });
}
