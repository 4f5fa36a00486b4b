// What Hopper's three backward kernels share: their parameters, their buffers and their producer.
//
// A block holds a tile of HELD_ROWS rows of two arrays in shared memory and streams two others past it, STEP_ROWS at a
// time. One array of each pair is HEAD_DIM wide and makes the scores; the other is VALUE_DIM wide and makes dP.
//
//                      held: score, value     streamed: score, value     a step's accumulators
//   HOLDS_KEYS               K      V                   Q      dO        S^T and dP^T, keys by queries
//   otherwise                Q      dO                  K      V         S and dP
//
// Either way P = exp(scale S - lse) and dS = P (dP - delta) come out as register operands for the held gradients.
//
// Barriers: `full` and `empty` for each of the four arrays' buffers, and for the notes that announce tiles.
//
// Constants: VALUE_DIM, those of packed_mask.cuh, rotary.cuh and scores.cuh, and BackwardTiles in
// jaxattn/_backends/cuda/sm90/tiles.py.
#pragma once

#include "common/packed_mask.cuh"
#include "common/schedule.cuh"
#include "common/scores.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/rotary.cuh"
#include "sm90/statistics.cuh"
#include "sm90/tile.cuh"

struct Params {
  LoadMap held_score, held_value, streamed_score, streamed_value;
  TensorMap d_query, d_key, d_value;
  float *d_key_parts, *d_value_parts;  // Instead of d_key and d_value, if parts > 1; see head_parts.py.
  const Statistics* statistics;        // [batch, heads, padded_q_len]
  u32* counters;                       // From zero: tiles claimed, for each kind of tile; then dq_sum.cuh's.
  float* dq_sum;                       // See dq_sum.cuh.
  ScoreParams scores;
  RouteParams routes;
  Schedule schedule;  // Its heads are those of the held gradients, so each part of a key head counts.
  int padded_q_len, heads, heads_per_kv, parts;
  int members;  // The heads that are streamed past one tile.
  int upward;   // 1: tiles are claimed last to first and visit their blocks first to last. 0: the opposite.
  LoadMap held_pe, streamed_pe;
  TensorMap d_query_pe, d_key_pe;  // The latter has all key heads, even if they share the rotary key.
  Planes packed_mask;
  int query_parts;     // Neighbouring parts that have the same members, and each a run of their blocks.
  TensorMap d_scores;  // With STORES_DS: [batch, heads, q_len, kv_len].
};

DEVICE JoinedMap<LoadMap> held_score_map(const Params& p) {
  return {p.held_score, p.held_pe, HOLDS_KEYS && SHARES_ROTARY_KEY};
}
DEVICE JoinedMap<LoadMap> streamed_score_map(const Params& p) {
  return {p.streamed_score, p.streamed_pe, !HOLDS_KEYS && SHARES_ROTARY_KEY};
}
DEVICE JoinedMap<TensorMap> d_query_map(const Params& p) { return {p.d_query, p.d_query_pe}; }
DEVICE JoinedMap<TensorMap> d_key_map(const Params& p) { return {p.d_key, p.d_key_pe}; }

// A tile, as it is announced. With no steps it means that the work is done.
struct alignas(16) Work {
  int row, head, batch, steps;
  int first_member;  // Its head among the streamed arrays'.
  Extent extent;
  Route route;
};

// Walks a tile's steps: stop by stop and, within a stop, through the members.
struct Cursor {
  int stop, member, left;

  DEVICE Cursor(const Params& p, const Work& work)
      : stop(p.upward ? work.route.stops.begin : work.route.stops.end - 1), member(0), left(work.steps) {}
  DEVICE bool is_last() const { return left == 1; }
  DEVICE bool advance(const Params& p) {
    if (!HOLDS_KEYS || ++member == p.members) {
      member = 0;
      stop += 2 * p.upward - 1;
    }
    return --left > 0;
  }
};

constexpr int CONSUMER_WARPS = 8;
static_assert(THREADS == 3 * WARPGROUP_THREADS);

using HeldScoreTile = Tile<HELD_ROWS, HEAD_DIM>;
using HeldValueTile = Tile<HELD_ROWS, VALUE_DIM>;
using StreamedScoreTile = Tile<STEP_ROWS, HEAD_DIM>;
using StreamedValueTile = Tile<STEP_ROWS, VALUE_DIM>;
constexpr int STATISTICS_BYTES = HOLDS_KEYS ? STEP_ROWS * sizeof(Statistics) : 0;

using WorkRing = Ring<SharedStart, 2, 0, Work>;
using HeldScoreRing = Ring<WorkRing, 1, HeldScoreTile::BYTES>;
using HeldValueRing = Ring<HeldScoreRing, 1, HeldValueTile::BYTES>;
using StreamedScoreRing = Ring<HeldValueRing, 2, StreamedScoreTile::BYTES + STATISTICS_BYTES>;
using StreamedValueRing = Ring<StreamedScoreRing, VALUE_STAGES, StreamedValueTile::BYTES>;

struct Rings {
  WorkRing work;
  HeldScoreRing held_score;
  HeldValueRing held_value;
  StreamedScoreRing streamed_score;  // The streamed queries' statistics follow each tile.
  StreamedValueRing streamed_value;

  static DEVICE void init(const Params& p, int work_readers, int held_readers) {
    prefetch_map(held_score_map(p));
    prefetch_map(p.held_value);
    prefetch_map(streamed_score_map(p));
    prefetch_map(p.streamed_value);
    WorkRing::init(1, work_readers);
    HeldScoreRing::init(1, held_readers);
    HeldValueRing::init(1, held_readers);
    StreamedScoreRing::init(1, CONSUMER_WARPS);
    StreamedValueRing::init(1, CONSUMER_WARPS);
  }

  DEVICE HeldScoreTile held_score_tile() const { return {held_score.data()}; }
  DEVICE HeldValueTile held_value_tile() const { return {held_value.data()}; }
  DEVICE StreamedScoreTile streamed_score_tile() const { return {streamed_score.data()}; }
  DEVICE StreamedValueTile streamed_value_tile() const { return {streamed_value.data()}; }
  DEVICE u32 statistics() const { return streamed_score.data() + StreamedScoreTile::BYTES; }
};

// ---------------------------------------------------------------- producer

DEVICE Work work_at(const Params& p, u32 index) {
  const Place place = place_of(p.schedule, index);
  const int row = HELD_ROWS * (p.upward ? p.schedule.tiles_per_head - 1 - place.rank : place.rank);
  const Mask mask = Mask::of(p.scores.mask, place.batch);
  const Span rows = {row, row + HELD_ROWS};
  Span range = (HOLDS_KEYS ? mask.queries_seeing(rows) : mask.keys_seen_by(rows)).blocks(STEP_ROWS);
  int head = place.head * p.members;
  if (HOLDS_KEYS && !TILES_DIFFER) {
    const int whole = floor_div(place.head, p.query_parts), part = place.head - whole * p.query_parts;
    range = {floor_div(range.end * part, p.query_parts), floor_div(range.end * (part + 1), p.query_parts)};
    head = whole * p.members;
  }
  const Route route = Route::of(p.routes, place.batch, head, floor_div(row, HELD_ROWS), range);
  const int steps = (route.stops.end - route.stops.begin) * p.members;
  return {row, place.head, place.batch, steps, HOLDS_KEYS ? head : floor_div(head, p.heads_per_kv), mask.extent, route};
}

template <typename TileType, typename RingType, typename Map>
DEVICE void fill(const RingType& ring, const Map& map, int row, int head, int batch, int more_bytes = 0) {
  ring.wait_empty();
  ring.full().arrive_expecting(TileType::BYTES + more_bytes);
  TileType{ring.data()}.load(map, row, head, batch, ring.full());
}

// Tiles with no steps are passed over; their gradients are cleared beforehand.
// VALUE_FREES_FIRST says which of the held buffers the consumers release first.
template <bool VALUE_FREES_FIRST>
DEVICE void produce(const Params& p) {
  Rings rings;
  auto announce = [&](const Work& work) {
    rings.work.wait_empty();
    rings.work.set_note(work);
    rings.work.full().arrive();
    rings.work.advance();
  };
  auto load_held = [&](int row, int head, int batch) {
    if (VALUE_FREES_FIRST) fill<HeldValueTile>(rings.held_value, p.held_value, row, head, batch);
    fill<HeldScoreTile>(rings.held_score, held_score_map(p), row, head, batch);
    if (!VALUE_FREES_FIRST) fill<HeldValueTile>(rings.held_value, p.held_value, row, head, batch);
    rings.held_score.advance();
    rings.held_value.advance();
  };

  for (u32 index; (index = fetch_increment(p.counters + HOLDS_KEYS)) < tile_count(p.schedule);) {
    const Work work = work_at(p, index);
    if (work.steps == 0) continue;
    announce(work);
    const int held_head = HOLDS_KEYS ? floor_div(work.head, p.parts) : work.head;
    const Origin queries = Origin::of(work.batch, p.scores.mask.q_len, work.extent.q_len);
    const Origin keys = Origin::of(work.batch, p.scores.mask.kv_len, work.extent.kv_len);
    const Origin held = HOLDS_KEYS ? keys : queries, streamed = HOLDS_KEYS ? queries : keys;
    HeldScoreTile::prefetch(held_score_map(p), held.row + work.row, held_head, held.batch);
    HeldValueTile::prefetch(p.held_value, held.row + work.row, held_head, held.batch);

    Cursor cursor(p, work);
    bool opening = true;
#pragma unroll 1
    do {
      const int row = work.route.at(p.routes, cursor.stop).block * STEP_ROWS, head = work.first_member + cursor.member;
      fill<StreamedScoreTile>(rings.streamed_score, streamed_score_map(p), streamed.row + row, head, streamed.batch,
                              STATISTICS_BYTES);
      if constexpr (HOLDS_KEYS) {
        const Statistics* from = p.statistics + u64(work.batch * p.heads + head) * p.padded_q_len + row;
        bulk_load(rings.statistics(), from, STATISTICS_BYTES, rings.streamed_score.full());
      }
      fill<StreamedValueTile>(rings.streamed_value, p.streamed_value, streamed.row + row, head, streamed.batch);
      rings.streamed_score.advance();
      rings.streamed_value.advance();
      // These buffers come free after the streamed ones.
      if (opening) load_held(held.row + work.row, held_head, held.batch);
      opening = false;
    } while (cursor.advance(p));
  }
  announce({});
  if (WATCHDOG) rings.held_score.drain();
}
