// The consumer warpgroups of FlashAttention's forward pass on Hopper. forward.cu feeds them from dense arrays, and
// decode/sm90/ragged.cu from a KV cache.
//
// Each warpgroup has 64 of a tile's rows. A step starts this block's QK^T and the previous block's PV, then does this
// block's softmax. Warpgroups take turns to start their GEMMs (ping-pong), so the tensor cores serve one while the
// others do their softmax.
//
// Barriers: `full` and `empty` for each buffer of Q, K and V; named barrier 1 + g is warpgroup g's turn.
//
// A tile visits its KV blocks last to first, so the diagonal comes first and the loop that follows needs no mask.
//
// Constants: HEAD_DIM, VALUE_DIM, BLOCK_Q, BLOCK_KV, Q_STAGES, EARLY_PROBS, and those of attention/scores.cuh.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "attention/sm90/softmax.cuh"

constexpr int WARPGROUPS = BLOCK_Q / WARPGROUP_ROWS;
// With a second buffer for Q, a tile's first QK^T overlaps the previous tile's last PV.
constexpr bool CHAINS_TILES = Q_STAGES > 1;

using QueryTile = Tile<BLOCK_Q, HEAD_DIM>;
using KeyTile = Tile<BLOCK_KV, HEAD_DIM>;
using ValueTile = Tile<BLOCK_KV, VALUE_DIM>;
using ScoreBlock = float[BLOCK_KV / 2];
using Output = float[accumulators(VALUE_DIM)];

// Starts out += P V as one wgmma group, with two instructions for each slice of keys. ptxas wants any one instruction
// to fit the registers that a thread has at launch, which in a CTA of 512 threads are only 128.
template <int R, int N>
DEVICE void start_in_two_parts(float (&out)[R], u32 (&probs)[N], ValueTile values) {
  constexpr int FIRST = accumulators(2 * PANEL_COLUMNS), REST = R - FIRST;
  pin(out);
  pin(probs);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < N / 4; ++k) {
    Wgmma<Element, 2 * FIRST>::template from_registers<true>(reinterpret_cast<float (&)[FIRST]>(out[0]), probs + 4 * k,
                                                             values.over_rows(0).slice(k), true);
    Wgmma<Element, 2 * REST>::template from_registers<true>(reinterpret_cast<float (&)[REST]>(out[FIRST]),
                                                            probs + 4 * k, values.over_rows(2).slice(k), true);
  }
  wgmma_commit();
}

// A Policy says what a tile's rows are, how their scores are masked, and where their results go. It has:
//
//   Queries, Keys, Values              the three rings. A tile's Work is the stage metadata of its Q
//   ALWAYS_HAS_TILE                    whether every CTA gets a tile
//   warp, warpgroups()                 the warp's index among the consumers, and how many warpgroups are active
//   open(queries), work                starts the tile whose Q has come, or returns false if none is left
//   indices()                          the tile's blocks, of which there is at least one
//   scores_of(work)                    a Scores for the warp
//   begin_block(index)                 runs ahead of the wait for a block's keys, and returns a Block
//   note_keys(block, keys)             runs while the block's stage of K is held
//   evaluate(s, scores, index, block)  transforms and masks the raw scores, and returns their origin
//   KNOWS_FULL_BLOCKS                  whether `is_full(scores, index)` tells that a block has no hidden score
//   MAY_SKIP                           whether `skips(scores, index)` passes over blocks that the warpgroup cannot see.
//                                      The warpgroups then take no turns, which would cost a random mask 3 to 5%
//   epilogue(work, softmax, out)       stores a finished tile
template <typename Policy>
struct Consumer {
  // With a soft cap alone, a block that needs neither a mask nor a maximum takes each score's tanh beside the others'
  // exponentials, which is 4% faster. It does not pay for a bias or a score_mod (H100, head dim 128).
  static constexpr bool CAPS_IN_ONE_PASS =
      Policy::KNOWS_FULL_BLOCKS && HAS_SOFT_CAP && !HAS_UNBOUNDED_SCORES && !HAS_DROPOUT && HEAD_DIM <= 128;

  Policy policy;
  typename Policy::Queries queries;
  typename Policy::Keys keys;
  typename Policy::Values values;
  Softmax softmax;
  ScoreBlock s;
  u32 probs[BLOCK_KV / 4];  // P, rounded, as the A operand of the PV GEMM.
  Output out;

  template <typename Params>
  DEVICE Consumer(const Params& p, int warp) : policy(p, warp) {}

  DEVICE int warpgroup() const { return policy.warp / 4; }
  DEVICE void wait_turn() const { sync_named(1 + warpgroup(), 2 * WARPGROUP_THREADS, !Policy::MAY_SKIP); }
  DEVICE bool goes_last() const { return warpgroup() == policy.warpgroups() - 1; }
  DEVICE void pass_turn() const {
    arrive_named(goes_last() ? 1 : 2 + warpgroup(), 2 * WARPGROUP_THREADS, !Policy::MAY_SKIP);
  }

  DEVICE int first_index() const { return policy.indices().end - 1; }

  DEVICE bool next_tile() {
    queries.wait_full();
    return policy.open(queries);
  }

  // Starts a block's QK^T and, if WITH_PV, the previous block's PV. Returns with the raw scores in `s`.
  template <bool WITH_PV>
  DEVICE auto compute_qk(int index) {
    const bool is_last = index == policy.indices().begin;
    auto block = policy.begin_block(index);
    keys.wait_full();
    wait_turn();
    start_mma(s, QueryTile{queries.data()}.over_columns(warpgroup() * WARPGROUP_ROWS),
              KeyTile{keys.data()}.over_columns());
    if (WITH_PV) start_pv();
    pass_turn();
    policy.note_keys(block, keys);
    wgmma_wait<WITH_PV ? 1 : 0>();
    pin(s);
    keys.release();
    queries.release_if(is_last);
    return block;
  }

  DEVICE void start_pv() {
    values.wait_full();
    if constexpr (THREADS == 512 && VALUE_DIM > 160) {
      start_in_two_parts(out, probs, ValueTile{values.data()});
    } else {
      start_accumulating(out, probs, ValueTile{values.data()}.over_rows());
    }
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
    const Scores scores = policy.scores_of(policy.work);
    const auto block = compute_qk<CHAINED>(first_index());
    const FragmentOrigin<false> origin = policy.evaluate(s, scores, first_index(), block);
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

  // Ends any PV, and replaces the previous block's P by this one's. It calls `probability` once for each element.
  template <bool WITH_PV, typename Probability>
  DEVICE void replace_probs(float (&block_sum)[2], Probability probability) {
    if constexpr (!WITH_PV) return round_and_sum(probs, block_sum, probability);
    // The PV GEMM reads `probs` until it ends, so the first few new probabilities wait in spare registers.
    float early[EARLY_PROBS ? EARLY_PROBS : 1] = {};
    if constexpr (EARLY_PROBS > 0) {
#pragma unroll
      for (int i = 0; i < EARLY_PROBS; ++i) early[i] = probability(i);
      values.finish_first(early);
    }
    finish_pv();
    round_and_sum(probs, block_sum, [&](int i) { return i < EARLY_PROBS ? early[i] : probability(i); });
  }

  // Handles each later block. WITH_PV says that the previous one still has its PV to run.
  template <bool WITH_PV = true>
  DEVICE void step(const Scores& scores, int index) {
    const auto block = compute_qk<WITH_PV>(index);
    auto probability = [&](int i) { return softmax.probability(s, i); };
    float factor[2] = {1.f, 1.f}, block_sum[2];
    FragmentOrigin<false> origin = {};
    if (CAPS_IN_ONE_PASS && !softmax.needs_max && policy.is_full(scores, index)) {
      replace_probs<WITH_PV>(block_sum, [&](int i) {
        s[i] = scores.transform(s[i], 0.f, 0, 0);
        return probability(i);
      });
    } else {
      origin = policy.evaluate(s, scores, index, block);
      if (softmax.needs_max) softmax.update_max(s, scores, factor);
      replace_probs<WITH_PV>(block_sum, probability);
    }
    drop(probs, scores, origin);  // Ahead of the branch, its hashes can run beside the exponentials.

    // If `row_max` lagged too far, the block is redone; see softmax.cuh. `out` is rescaled only if `row_max` moved.
    const bool overflowed = fmaxf(block_sum[0], block_sum[1]) > Softmax::SUM_LIMIT;
    if (any_in_warp(overflowed || factor[0] != 1.f || factor[1] != 1.f)) {
      if (!softmax.tracks_max && any_in_warp(overflowed)) {
        float redo_factor[2];
        softmax.tracks_max = true;
        softmax.update_max(s, scores, redo_factor);
        round_and_sum(probs, block_sum, probability);
        drop(probs, scores, origin);
        factor[0] *= redo_factor[0];
        factor[1] *= redo_factor[1];
      }
#pragma unroll
      for (int i = 0; i < accumulators(VALUE_DIM); ++i) out[i] *= factor[i / 2 % 2];
    }
    softmax.sum[0] += block_sum[0];
    softmax.sum[1] += block_sum[1];
  }

  // Runs the tile that is open, and all that follow.
  DEVICE void run_tiles() {
    first_step<false>();
    for (;;) {
      clear(out);
      const Scores scores = policy.scores_of(policy.work);
#pragma unroll 1
      for (int index = first_index() - 1; index >= policy.indices().begin; --index) step(scores, index);
      const auto finished = policy.work;
      const Softmax tile_softmax = softmax;
      queries.advance();
      if (CHAINS_TILES && next_tile()) {
        first_step<true>();
        policy.epilogue(finished, tile_softmax, out);
        continue;
      }
      start_pv();
      finish_pv();
      policy.epilogue(finished, tile_softmax, out);
      if (CHAINS_TILES || !next_tile()) break;
      first_step<false>();
    }
  }

  // The same for a Policy that MAY_SKIP. A PV cannot wait beyond a skipped block, since V's stages are released in
  // order.
  DEVICE void run_tiles_skipping() {
    do {
      first_step<false>();
      clear(out);
      const Scores scores = policy.scores_of(policy.work);
      bool owes_pv = true;
#pragma unroll 1
      for (int index = first_index() - 1;; --index) {
        const bool has_ended = index < policy.indices().begin;
        if (!has_ended && !policy.skips(scores, index)) {
          owes_pv ? step<true>(scores, index) : step<false>(scores, index);
          owes_pv = true;
          continue;
        }
        if (owes_pv) start_pv(), finish_pv();
        owes_pv = false;
        if (has_ended) break;
        keys.wait_full(), keys.release();
        values.wait_full(), values.release();
        queries.release_if(index == policy.indices().begin);
      }
      queries.advance();
      policy.epilogue(policy.work, softmax, out);
    } while (next_tile());
  }

  DEVICE void run() {
    if (goes_last()) pass_turn();
    if (next_tile() || Policy::ALWAYS_HAS_TILE) {
      if constexpr (Policy::MAY_SKIP) {
        run_tiles_skipping();
      } else {
        run_tiles();
      }
    }
    if (warpgroup() == 0) wait_turn();  // This consumes the last turn that was passed.
  }
};
