// Lets attention/sm90/backward_fused.cu add to the gradients of a score_mod's captured arrays, from the dS that it has
// in registers. That is the gradient by the final score only if the modifier does nothing but add to the score.
//
// Constants: those of read_sums.cuh, with READS of 0 if there are no such gradients.
#pragma once

#include "attention/captured/read_sums.cuh"
#include "attention/sm90/backward_consumer.cuh"

// A consumer warp's part. It calls both functions in each step.
class CapturedGradients {
 public:
  // Notes the pairs whose P is 0, because a hidden pair's dP may be NaN and make its dS so.
  DEVICE void note_hidden(const Consumer& own, const Step& step, const Fragment& probs) {
    const int query = step.entry.block * STEP_ROWS, key = own.first_row();
    hidden_ = 0;
    if (step.entry.kind.is_partial() ||
        step.scores.mask.is_partial<true>({query, query + STEP_ROWS}, {key, key + WARP_ROWS})) {
#pragma unroll
      for (int i = 0; i < STEP_ROWS / 2; ++i) hidden_ |= probs[i] == 0.f ? 1u << i % 32 : 0;
    }
  }

  // The warp's staging buffer serves as its strip, because only the end of a tile has another use for it.
  template <int PANELS>
  DEVICE void add(const Consumer& own, Cursor cursor, const Step& step, Fragment& ds, Staging<PANELS> staging) {
    static_assert(READS == 0 || Sums::BYTES <= PANELS * WARP_ROWS * ROW_BYTES, "the strip does not fit");
    const Params& p = own.p;
    const bool continues = p.heads_per_split == 1 && cursor.advance(p) &&
                           (!HAS_PREPASS || own.work.block_list.at(p.block_lists, cursor.index).block ==
                                                step.entry.block + 2 * p.upward - 1);
    if (any_in_warp(hidden_)) {
#pragma unroll
      for (int i = 0; i < STEP_ROWS / 2; ++i) ds[i] = hidden_ >> i % 32 & 1 ? 0.f : ds[i];
    }
    wait_stores_read();
    sums_.add(
        {p.captured, step.scores, own.work.batch, own.first_row(), step.entry.block * STEP_ROWS, staging.address,
         p.upward != 0, continues},
        [&](int r, int c) { return ds[c / 2 * 4 + 2 * r + c % 2]; }, [](int, int) { return 0.f; });
  }

 private:
  using Sums = ReadSums<WARP_ROWS, STEP_ROWS, true>;

  Sums sums_;
  u32 hidden_;  // A bit for each element of the fragment.
  static_assert(READS == 0 || STEP_ROWS == 64);
};
