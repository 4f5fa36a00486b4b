// What Hopper's three backward kernels share: their parameters, their buffers and their producer.
//
// A block holds a tile of RESIDENT_ROWS rows of two arrays in shared memory and streams two others past it, STEP_ROWS
// at a time. One array of each pair is HEAD_DIM wide and makes the scores; the other is VALUE_DIM wide and makes dP.
//
//                      held: score, value     streamed: score, value     a step's accumulators
//   KV_IS_RESIDENT               K      V                   Q      dO        S^T and dP^T, keys by queries
//   otherwise                Q      dO                  K      V         S and dP
//
// Either way P = exp(scale S - lse) and dS = P (dP - delta) come out as register operands for the held gradients.
//
// Barriers: `full` and `empty` for each of the four arrays' buffers, and for the notes that announce tiles.
//
// Constants: VALUE_DIM, those of attention/packed_mask.cuh, rotary.cuh and attention/scores.cuh, and BackwardTiles in
// jaxattn/_backends/cuda/attention/sm90/tiles.py.
#pragma once

#include "arch/sm90/mma.cuh"
#include "arch/sm90/pipeline.cuh"
#include "attention/packed_mask.cuh"
#include "attention/scores.cuh"
#include "attention/sm90/load_map.cuh"
#include "attention/sm90/packed_stats.cuh"
#include "attention/sm90/rotary.cuh"
#include "attention/tile_scheduler.cuh"

struct Params {
  LoadMap resident_score, resident_value, streamed_score, streamed_value;
  TensorMap d_query, d_key, d_value;
  float *d_key_partials, *d_value_partials;  // Instead of d_key and d_value, if parts > 1; see head_parts.py.
  const Statistics* statistics;              // [batch, heads, padded_q_len]
  u32* counters;                             // From zero: tiles claimed, for each kind of tile; then dq_sum.cuh's.
  float* dq_sum;                             // See dq_sum.cuh.
  ScoreParams scores;
  BlockListParams block_lists;
  TileSchedule schedule;  // Its heads are those of the held gradients, so each part of a key head counts.
  int padded_q_len, heads, heads_per_kv, parts;
  int heads_per_split;  // The heads that are streamed past one tile.
  int upward;           // 1: tiles are claimed last to first and visit their blocks first to last. 0: the opposite.
  LoadMap resident_pe, streamed_pe;
  TensorMap d_query_pe, d_key_pe;  // The latter has all key heads, even if they share the rotary key.
  BroadcastTensor packed_mask;
  int query_splits;    // Neighbouring parts that have the same members, and each a run of their blocks.
  TensorMap d_scores;  // With STORES_DS: [batch, heads, q_len, kv_len].
};

DEVICE JoinedMap<LoadMap> resident_score_map(const Params& p) {
  return {p.resident_score, p.resident_pe, KV_IS_RESIDENT && SHARES_ROTARY_KEY};
}
DEVICE JoinedMap<LoadMap> streamed_score_map(const Params& p) {
  return {p.streamed_score, p.streamed_pe, !KV_IS_RESIDENT && SHARES_ROTARY_KEY};
}
DEVICE JoinedMap<TensorMap> d_query_map(const Params& p) { return {p.d_query, p.d_query_pe}; }
DEVICE JoinedMap<TensorMap> d_key_map(const Params& p) { return {p.d_key, p.d_key_pe}; }

// A tile, as it is announced. With no steps it means that the work is done.
struct alignas(16) Work {
  int row, head, batch, steps;
  int first_member;  // Its head among the streamed arrays'.
  SeqInfo seq;
  BlockList block_list;
};

// Walks a tile's steps: stop by stop and, within a stop, through the members.
struct Cursor {
  int stop, member, left;

  DEVICE Cursor(const Params& p, const Work& work)
      : stop(p.upward ? work.block_list.indices.begin : work.block_list.indices.end - 1), member(0), left(work.steps) {}
  DEVICE bool is_last() const { return left == 1; }
  DEVICE bool advance(const Params& p) {
    if (!KV_IS_RESIDENT || ++member == p.heads_per_split) {
      member = 0;
      stop += 2 * p.upward - 1;
    }
    return --left > 0;
  }
};

constexpr int CONSUMER_WARPS = 8;
static_assert(THREADS == 3 * WARPGROUP_THREADS);

using HeldScoreTile = Tile<RESIDENT_ROWS, HEAD_DIM>;
using HeldValueTile = Tile<RESIDENT_ROWS, VALUE_DIM>;
using StreamedScoreTile = Tile<STEP_ROWS, HEAD_DIM>;
using StreamedValueTile = Tile<STEP_ROWS, VALUE_DIM>;
constexpr int STATISTICS_BYTES = KV_IS_RESIDENT ? STEP_ROWS * sizeof(Statistics) : 0;

using WorkRing = Ring<SharedStart, 2, 0, Work>;
using HeldScoreRing = Ring<WorkRing, 1, HeldScoreTile::BYTES>;
using HeldValueRing = Ring<HeldScoreRing, 1, HeldValueTile::BYTES>;
using StreamedScoreRing = Ring<HeldValueRing, 2, StreamedScoreTile::BYTES + STATISTICS_BYTES>;
using StreamedValueRing = Ring<StreamedScoreRing, VALUE_STAGES, StreamedValueTile::BYTES>;

struct Rings {
  WorkRing work;
  HeldScoreRing resident_score;
  HeldValueRing resident_value;
  StreamedScoreRing streamed_score;  // The streamed queries' statistics follow each tile.
  StreamedValueRing streamed_value;

  static DEVICE void init(const Params& p, int work_readers, int held_readers) {
    prefetch_map(resident_score_map(p));
    prefetch_map(p.resident_value);
    prefetch_map(streamed_score_map(p));
    prefetch_map(p.streamed_value);
    WorkRing::init(1, work_readers);
    HeldScoreRing::init(1, held_readers);
    HeldValueRing::init(1, held_readers);
    StreamedScoreRing::init(1, CONSUMER_WARPS);
    StreamedValueRing::init(1, CONSUMER_WARPS);
  }

  DEVICE HeldScoreTile held_score_tile() const { return {resident_score.data()}; }
  DEVICE HeldValueTile held_value_tile() const { return {resident_value.data()}; }
  DEVICE StreamedScoreTile streamed_score_tile() const { return {streamed_score.data()}; }
  DEVICE StreamedValueTile streamed_value_tile() const { return {streamed_value.data()}; }
  DEVICE u32 statistics() const { return streamed_score.data() + StreamedScoreTile::BYTES; }
};

// ---------------------------------------------------------------- producer

DEVICE Work work_at(const Params& p, u32 index) {
  const TileCoord coord = tile_coord_of(p.schedule, index);
  const int row = RESIDENT_ROWS * (p.upward ? p.schedule.tiles_per_head - 1 - coord.rank : coord.rank);
  const Mask mask = Mask::of(p.scores.mask, coord.batch);
  const Span rows = {row, row + RESIDENT_ROWS};
  Span range = (KV_IS_RESIDENT ? mask.queries_seeing(rows) : mask.keys_seen_by(rows)).blocks(STEP_ROWS);
  int head = coord.head * p.heads_per_split;
  if (KV_IS_RESIDENT && !TILES_DIFFER) {
    const int whole = floor_div(coord.head, p.query_splits), part = coord.head - whole * p.query_splits;
    range = {floor_div(range.end * part, p.query_splits), floor_div(range.end * (part + 1), p.query_splits)};
    head = whole * p.heads_per_split;
  }
  const BlockList block_list = BlockList::of(p.block_lists, coord.batch, head, floor_div(row, RESIDENT_ROWS), range);
  const int steps = (block_list.indices.end - block_list.indices.begin) * p.heads_per_split;
  return {row,      coord.head, coord.batch, steps, KV_IS_RESIDENT ? head : floor_div(head, p.heads_per_kv),
          mask.seq, block_list};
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
    rings.work.set_metadata(work);
    rings.work.full().arrive();
    rings.work.advance();
  };
  auto load_held = [&](int row, int head, int batch) {
    if (VALUE_FREES_FIRST) fill<HeldValueTile>(rings.resident_value, p.resident_value, row, head, batch);
    fill<HeldScoreTile>(rings.resident_score, resident_score_map(p), row, head, batch);
    if (!VALUE_FREES_FIRST) fill<HeldValueTile>(rings.resident_value, p.resident_value, row, head, batch);
    rings.resident_score.advance();
    rings.resident_value.advance();
  };

  for (u32 index; (index = fetch_increment(p.counters + KV_IS_RESIDENT)) < tile_count(p.schedule);) {
    const Work work = work_at(p, index);
    if (work.steps == 0) continue;
    announce(work);
    const int held_head = KV_IS_RESIDENT ? floor_div(work.head, p.parts) : work.head;
    const SeqStart queries = SeqStart::of(work.batch, p.scores.mask.q_len, work.seq.q_len);
    const SeqStart keys = SeqStart::of(work.batch, p.scores.mask.kv_len, work.seq.kv_len);
    const SeqStart held = KV_IS_RESIDENT ? keys : queries, streamed = KV_IS_RESIDENT ? queries : keys;
    HeldScoreTile::prefetch(resident_score_map(p), held.row + work.row, held_head, held.batch);
    HeldValueTile::prefetch(p.resident_value, held.row + work.row, held_head, held.batch);

    Cursor cursor(p, work);
    bool opening = true;
#pragma unroll 1
    do {
      const int row = work.block_list.at(p.block_lists, cursor.stop).block * STEP_ROWS,
                head = work.first_member + cursor.member;
      fill<StreamedScoreTile>(rings.streamed_score, streamed_score_map(p), streamed.row + row, head, streamed.batch,
                              STATISTICS_BYTES);
      if constexpr (KV_IS_RESIDENT) {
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
  if (WATCHDOG) rings.resident_score.drain();
}
