// What Hopper's three backward kernels share: their parameters, their producer, and the first two products of a step.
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
// Constants: HEAD_DIM, VALUE_DIM, and those of BackwardTiles in jaxattn/_backends/cuda/sm90/tiles.py.
#pragma once

#include "common/mask.cuh"
#include "common/schedule.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/statistics.cuh"
#include "sm90/tile.cuh"

struct Params {
  TensorMap held_score, held_value, streamed_score, streamed_value;
  TensorMap d_query, d_key, d_value;
  float *d_key_parts, *d_value_parts;  // Instead of d_key and d_value, if parts > 1; see head_parts.py.
  const Statistics* statistics;        // [batch, heads, padded_q_len]
  u32* counters;                       // From zero: tiles claimed, for each kind of tile; then dq_sum.cuh's.
  float* dq_sum;                       // See dq_sum.cuh.
  MaskParams mask;
  Schedule schedule;  // Its heads are those of the held gradients, so each part of a key head counts.
  int padded_q_len, heads, heads_per_kv, parts;
  int members;  // The heads that are streamed past one tile.
  int upward;   // 1: tiles are claimed last to first and visit their blocks first to last. 0: the opposite.
  float scale, scale_log2;
};

// A tile, as it is announced. With no steps it means that the work is done.
struct alignas(16) Work {
  int row, head, batch, q_offset;
  int first_block, steps;
};

// Walks a tile's steps: block by block and, within a block, through the members.
struct Cursor {
  int block, member, left;

  DEVICE explicit Cursor(const Work& work) : block(work.first_block), member(0), left(work.steps) {}
  DEVICE bool is_last() const { return left == 1; }
  DEVICE bool advance(const Params& p) {
    if (!HOLDS_KEYS || ++member == p.members) {
      member = 0;
      block += 2 * p.upward - 1;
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
    prefetch_map(p.held_score);
    prefetch_map(p.held_value);
    prefetch_map(p.streamed_score);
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
  const Mask mask = Mask::of(p.mask, place.batch);
  const Span rows = {row, row + HELD_ROWS};
  const Span blocks = (HOLDS_KEYS ? mask.queries_seeing(rows) : mask.keys_seen_by(rows)).blocks(STEP_ROWS);
  const int steps = (blocks.end - blocks.begin) * p.members;
  return {row, place.head, place.batch, mask.q_offset, p.upward ? blocks.begin : blocks.end - 1, steps};
}

template <typename TileType, typename RingType>
DEVICE void fill(const RingType& ring, const TensorMap& map, int row, int head, int batch, int more_bytes = 0) {
  ring.wait_empty();
  ring.full().arrive_expecting(TileType::BYTES + more_bytes);
  TileType{ring.data()}.load(map, row, head, batch, ring.full());
}

// Tiles with no steps are passed over; the plan zeroes the gradients first wherever there can be any.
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
    fill<HeldScoreTile>(rings.held_score, p.held_score, row, head, batch);
    if (!VALUE_FREES_FIRST) fill<HeldValueTile>(rings.held_value, p.held_value, row, head, batch);
    rings.held_score.advance();
    rings.held_value.advance();
  };

  for (u32 index; (index = fetch_increment(p.counters + HOLDS_KEYS)) < tile_count(p.schedule);) {
    const Work work = work_at(p, index);
    if (work.steps == 0) continue;
    announce(work);
    const int held_head = HOLDS_KEYS ? floor_div(work.head, p.parts) : work.head;
    const int first_head = HOLDS_KEYS ? work.head * p.members : floor_div(work.head, p.heads_per_kv);
    HeldScoreTile::prefetch(p.held_score, work.row, held_head, work.batch);
    HeldValueTile::prefetch(p.held_value, work.row, held_head, work.batch);

    Cursor cursor(work);
    bool opening = true;
#pragma unroll 1
    do {
      const int row = cursor.block * STEP_ROWS, head = first_head + cursor.member;
      fill<StreamedScoreTile>(rings.streamed_score, p.streamed_score, row, head, work.batch, STATISTICS_BYTES);
      if constexpr (HOLDS_KEYS) {
        const Statistics* from = p.statistics + u64(work.batch * p.heads + head) * p.padded_q_len + row;
        bulk_load(rings.statistics(), from, STATISTICS_BYTES, rings.streamed_score.full());
      }
      fill<StreamedValueTile>(rings.streamed_value, p.streamed_value, row, head, work.batch);
      rings.streamed_score.advance();
      rings.streamed_value.advance();
      if (opening) load_held(work.row, held_head, work.batch);  // These buffers come free after the streamed ones.
      opening = false;
    } while (cursor.advance(p));
  }
  announce({});
  if (WATCHDOG) rings.held_score.drain();
}

// ---------------------------------------------------------------- consumers

// A warp that owns held rows 16 warp to 16 warp + 15.
struct Consumer {
  using Scores = float[STEP_ROWS / 2];
  using Rounded = u32[STEP_ROWS / 4];

  const Params& p;
  const int warp;
  Rings rings;
  Work work;

  DEVICE Consumer(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE int first_row() const { return work.row + WARP_ROWS * warp; }
  DEVICE Mask mask() const { return {p.mask, work.q_offset}; }

  DEVICE bool next_tile() {
    rings.work.wait_full();
    const Work w = rings.work.note();
    work = {warp_uniform(w.row),      warp_uniform(w.head),        warp_uniform(w.batch),
            warp_uniform(w.q_offset), warp_uniform(w.first_block), warp_uniform(w.steps)};
    rings.work.release();
    return work.steps > 0;
  }

  // Start S and dP. Where keys are held, they come out with -lse / scale and -delta added.
  DEVICE void start_scores(Scores& s) const {
    start_with_term<0>(s, rings.held_score_tile(), rings.streamed_score_tile());
  }
  DEVICE void start_dp(Scores& dp) const {
    start_with_term<1>(dp, rings.held_value_tile(), rings.streamed_value_tile());
  }

  // Every change to a score belongs here. Keys past the last are zeros, but exp(0 - lse) could overflow.
  DEVICE void finish_scores(Scores& s, int block) const {
    pin(s);
    const Span held = {first_row(), first_row() + WARP_ROWS}, streamed = {block * STEP_ROWS, (block + 1) * STEP_ROWS};
    const int row = held.begin + lane_index() / 4, column = streamed.begin + lane_index() % 4 * 2;
    if constexpr (HOLDS_KEYS) {
      if (mask().is_partial(streamed, held)) mask().apply_transposed(s, row, column);
    } else {
      if (mask().is_partial(held, streamed)) mask().apply(s, row, column);
    }
  }

  // Turns S^T into P^T.
  DEVICE void exponentiate(Scores& s) const {
#pragma unroll
    for (int i = 0; i < STEP_ROWS / 2; ++i) s[i] = fast_exp2(s[i] * p.scale_log2);
  }

  // Stores this warp's rows of dK or dV.
  template <int WIDTH, typename StagingType>
  DEVICE void write_gradient(const TensorMap& map, float* parts, StagingType staging,
                             const float (&x)[accumulators(WIDTH)], float scale) const {
    if (p.parts == 1) return staging.store(map, first_row(), work.head, work.batch, x, {scale, scale});
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row() + lane_index() / 4 + 8 * r;
      if (row >= p.mask.kv_len) continue;
      const u64 flat_row = (u64(work.batch) * p.mask.kv_len + row) * p.schedule.heads + work.head;
      auto* to = reinterpret_cast<Vector<float, 2>*>(parts + flat_row * WIDTH) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < WIDTH / 8; ++i) to[4 * i] = {{x[4 * i + 2 * r] * scale, x[4 * i + 2 * r + 1] * scale}};
    }
    sync_warp();
  }

  // Lends `write` this warp's rows of a held tile as its staging, and then releases the tile.
  template <typename TileType, typename RingType, typename Write>
  DEVICE void write_through(RingType& ring, int warpgroup_barrier, Write write) {
    sync_named(warpgroup_barrier, WARPGROUP_THREADS);  // All of the warpgroup's products have finished reading it.
    write(Staging<TileType::PANELS, TileType::PANEL_BYTES>{ring.data() + warp * WARP_ROWS * ROW_BYTES});
    wait_stores_read();
    sync_warp();
    ring.release();
  }

 private:
  // One more wgmma adds a term to each column: its A has ones that pick half of that query's statistics. Loading the
  // terms into registers is 11 to 14% slower (H100, 4096 tokens), because the products keep shared memory busy.
  template <int TERM, typename Held, typename Streamed>
  DEVICE void start_with_term(Scores& d, Held held, Streamed streamed) const {
    constexpr u32 TWO_ONES = 0x3f803f80;
    const u32 ones = lane_index() / 2 % 2 == TERM ? TWO_ONES : 0;
    u32 selector[4] = {ones, ones, 0, 0};
    if (HOLDS_KEYS) pin(selector);
    issue_product(d, held.over_columns(warp / 4 * WARPGROUP_ROWS), streamed.over_columns());
    if constexpr (HOLDS_KEYS) {
      // Unswizzled rows of 16 bytes. The leading offset is zero, so columns 8 to 15 repeat the first eight.
      const u64 statistics = wgmma_descriptor<8 * sizeof(Statistics) / 16>((rings.statistics() & 0x3ffff) >> 4);
      Wgmma<bf16, STEP_ROWS>::from_registers<false>(d, selector, statistics, true);
    }
    wgmma_commit();
  }
};
