// The parameters and buffers that Hopper's backward kernels share. Their shared code is in backward_producer.cuh
// and backward_consumer.cuh.
//
// A CTA keeps a tile of RESIDENT_ROWS rows of two arrays resident in shared memory, and streams two others past it,
// STEP_ROWS at a time. In each pair, the "score" array has HEAD_DIM columns and is an operand of S; the "value" array
// has VALUE_DIM columns and is an operand of dP.
//
//                    resident          streamed
//                    score   value     score   value     a step's accumulators
//   KV_IS_RESIDENT   K       V         Q       dO        S^T and dP^T, keys by queries
//   otherwise        Q       dO        K       V         S and dP
//
// Either way, P = exp(scale S - lse) and dS = P (dP - delta) come out as the register operands of the GEMMs that
// accumulate the resident arrays' gradients.
//
// Barriers: `full` and `empty` for each buffer of the four arrays, and for each stage of the ring that describes tiles.
//
// Constants: VALUE_DIM; those of attention/packed_mask.cuh, attention/scores.cuh and rotary.cuh; and BackwardTiles in
// jaxattn/_backends/cuda/attention/sm90/tiles.py.
#pragma once

#include "arch/sm90/mma.cuh"
#include "arch/sm90/pipeline.cuh"
#include "attention/captured/exact_sums.cuh"
#include "attention/packed_mask.cuh"
#include "attention/scores.cuh"
#include "attention/sm90/ds_scratch.cuh"
#include "attention/sm90/load_map.cuh"
#include "attention/sm90/packed_stats.cuh"
#include "attention/sm90/rotary.cuh"
#include "attention/tile_scheduler.cuh"

struct Params {
  LoadMap resident_score, resident_value, streamed_score, streamed_value;
  TensorMap d_query, d_key, d_value;
  float *d_key_partials, *d_value_partials;  // These replace d_key and d_value if splits > 1; see gqa_split.py.
  const PackedStats* statistics;             // [batch, heads, padded_q_len]
  u32* counters;                             // From zero: the tiles that each launch has claimed, then dq_sum.cuh's.
  float* dq_sum;                             // See dq_sum.cuh.
  ScoreParams scores;
  BlockListParams block_lists;
  TileSchedule schedule;  // Its heads are those of the resident gradients, so each GQA split counts as one.
  int padded_q_len, heads, heads_per_kv, splits;
  int heads_per_split;  // The query heads that are streamed past one tile of keys.
  int upward;           // 1: tiles are claimed last to first and visit their blocks first to last. 0: the opposite.
  LoadMap resident_pe, streamed_pe;
  TensorMap d_query_pe, d_key_pe;  // d_key_pe has all KV heads, even if they share the rotary key.
  BroadcastTensor packed_mask;
  int query_splits;    // How many consecutive splits have the same query heads, and divide their query blocks.
  TensorMap d_scores;  // Where the fused kernel STORES_DS, as [batch, heads, q_len, kv_len].
  CapturedSums captured;
  DsScratch ds_scratch;  // Where backward_dkv.cu does.
  int tile_counter;      // This launch's place in `counters`.
};

DEVICE JoinedMap<LoadMap> resident_score_map(const Params& p) {
  return {p.resident_score, p.resident_pe, KV_IS_RESIDENT && SHARES_ROTARY_KEY};
}
DEVICE JoinedMap<LoadMap> streamed_score_map(const Params& p) {
  return {p.streamed_score, p.streamed_pe, !KV_IS_RESIDENT && SHARES_ROTARY_KEY};
}
DEVICE JoinedMap<TensorMap> d_query_map(const Params& p) { return {p.d_query, p.d_query_pe}; }
DEVICE JoinedMap<TensorMap> d_key_map(const Params& p) { return {p.d_key, p.d_key_pe}; }

// A tile's description, as the producer publishes it. Zero steps mean that no tiles are left.
struct alignas(16) Work {
  int row, head, batch, steps;
  int first_streamed_head;  // The first head of the streamed arrays that this tile reads.
  SeqInfo seq;
  BlockList block_list;
};

// Walks a tile's steps: through its block list and, for each entry, through the query heads of its GQA split.
//
// Under a narrow window it takes the whole list for one head after another instead. Neighbouring tiles then meet a
// block a few steps apart, while its sum of dQ is still in L2, which saves up to half of the time. Under a wide one
// they start at the same block anyway, and that order would make the shorter tiles wait for the longer (H200).
struct Cursor {
  static constexpr bool HAS_WINDOW = KV_IS_RESIDENT && HAS_LEFT_BOUND && HAS_RIGHT_BOUND && !HAS_PREPASS;

  int index, head_in_split, steps_left;
  int blocks = 0, blocks_left = 0;  // These count one head's steps, if the window is narrow.

  DEVICE Cursor(const Params& p, const Work& work)
      : index(p.upward ? work.block_list.indices.begin : work.block_list.indices.end - 1),
        head_in_split(0),
        steps_left(work.steps) {
    const Mask mask{p.scores.mask, work.seq};
    if (HAS_WINDOW && work.seq.window.left(mask.p) + work.seq.window.right(mask.p) <= mask.q_len() / 2)
      blocks = blocks_left = work.block_list.indices.end - work.block_list.indices.begin;
  }
  DEVICE bool is_last() const { return steps_left == 1; }
  DEVICE bool advance(const Params& p) {
    if (HAS_WINDOW && blocks > 0) {
      int move = 1;
      if (--blocks_left == 0) blocks_left = blocks, move -= blocks, ++head_in_split;
      index += p.upward ? move : -move;
    } else if (!KV_IS_RESIDENT || ++head_in_split == p.heads_per_split) {
      head_in_split = 0;
      index += 2 * p.upward - 1;
    }
    return --steps_left > 0;
  }
};

constexpr int CONSUMER_WARPS = 8;
static_assert(THREADS == 3 * WARPGROUP_THREADS);

using ResidentScoreTile = Tile<RESIDENT_ROWS, HEAD_DIM>;
using ResidentValueTile = Tile<RESIDENT_ROWS, VALUE_DIM>;
using StreamedScoreTile = Tile<STEP_ROWS, HEAD_DIM>;
using StreamedValueTile = Tile<STEP_ROWS, VALUE_DIM>;
constexpr int STATISTICS_BYTES = KV_IS_RESIDENT ? STEP_ROWS * sizeof(PackedStats) : 0;

using WorkRing = Ring<SharedStart, 2, 0, Work>;
using ResidentScoreRing = Ring<WorkRing, 1, ResidentScoreTile::BYTES>;
using ResidentValueRing = Ring<ResidentScoreRing, 1, ResidentValueTile::BYTES>;
using StreamedScoreRing = Ring<ResidentValueRing, SCORE_STAGES, StreamedScoreTile::BYTES + STATISTICS_BYTES>;
using StreamedValueRing = Ring<StreamedScoreRing, VALUE_STAGES, StreamedValueTile::BYTES>;

struct Rings {
  WorkRing work;
  ResidentScoreRing resident_score;
  ResidentValueRing resident_value;
  StreamedScoreRing streamed_score;  // If this streams Q, each stage ends with its rows' statistics.
  StreamedValueRing streamed_value;

  static DEVICE void init(const Params& p, int work_readers, int resident_readers) {
    prefetch_map(resident_score_map(p));
    prefetch_map(p.resident_value);
    prefetch_map(streamed_score_map(p));
    prefetch_map(p.streamed_value);
    WorkRing::init(1, work_readers);
    ResidentScoreRing::init(1, resident_readers);
    ResidentValueRing::init(1, resident_readers);
    StreamedScoreRing::init(1, CONSUMER_WARPS);
    StreamedValueRing::init(1, CONSUMER_WARPS);
  }

  DEVICE ResidentScoreTile resident_score_tile() const { return {resident_score.data()}; }
  DEVICE ResidentValueTile resident_value_tile() const { return {resident_value.data()}; }
  DEVICE StreamedScoreTile streamed_score_tile() const { return {streamed_score.data()}; }
  DEVICE StreamedValueTile streamed_value_tile() const { return {streamed_value.data()}; }
  DEVICE u32 statistics() const { return streamed_score.data() + StreamedScoreTile::BYTES; }
};
