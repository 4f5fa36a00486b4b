// What the kernels for short sequences share. A CTA takes one query head of a run of sequences, one whole sequence at a
// time, and a warp 16 of its queries. So the CTA's setup is paid once, a sequence loads while the one before it is
// computed, and a bias that the run shares stays in L1.
//
// There is no pre-pass and no block list: a sequence is a single block, which is always visited.
//
// Constants: BLOCK_Q and BLOCK_KV, which cover a sequence; KEY_STEP, the keys whose scores a warp holds at a time.
#pragma once

#include "arch/sm80/narrow_tile.cuh"
#include "attention/sm80/score_tile.cuh"
#include "attention/sm80/work.cuh"

// The sequences that share a slice of the bias are a group. Run r of a group takes its members r, r + runs and so on.
// WorkParams::schedule counts groups as sequences, and a group's runs as tiles.
struct RunParams {
  const int* batch_order;  // [groups, group_size]: batch indices. If null, they count up from 0.
  int group_size;
};

class Run {
 public:
  DEVICE Run(const WorkParams& work, const RunParams& p)
      : work_(work),
        p_(p),
        coord_(tile_coord_of(work.schedule, block_index())),
        kv_head_(floor_div(coord_.head, work.heads_per_kv)),
        member_(coord_.rank) {}

  DEVICE bool done() const { return member_ >= p_.group_size; }
  DEVICE void advance() { member_ += work_.schedule.tiles_per_head; }

  DEVICE QueryBlock sequence() const {
    const int index = coord_.batch * p_.group_size + member_;
    const int batch = p_.batch_order ? load_constant(p_.batch_order + index) : index;
    return {{work_, Mask::of(work_.scores.mask, batch), batch, kv_head_, 0}, coord_.head};
  }

  // The CTA's index in an array [runs, groups, heads].
  DEVICE i64 index() const {
    return i64(coord_.rank) * work_.schedule.all_heads + coord_.batch * work_.schedule.heads + coord_.head;
  }

 private:
  const WorkParams& work_;
  const RunParams& p_;
  TileCoord coord_;
  int kv_head_, member_;
};

constexpr int KEY_STEPS = BLOCK_KV / KEY_STEP;
using StepScores = Accumulator<16, KEY_STEP>;
using StepScoreTile = ScoreTile<16, KEY_STEP, false>;

using QueryTile = NarrowTile<BLOCK_Q, HEAD_DIM>;
using KeyTile = NarrowTile<BLOCK_KV, HEAD_DIM>;
using ValueTile = NarrowTile<BLOCK_KV, VALUE_DIM>;

// Returns a warp's score tile for one step, and starts to load its bias.
DEVICE StepScoreTile score_tile_of(const Scores& scores, int warp_row, int step) {
  StepScoreTile tile(scores, warp_row, step * KEY_STEP, {BlockKind::VISITED | BlockKind::PARTIAL});
  tile.load_bias();
  return tile;
}
