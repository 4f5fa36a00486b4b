// Dropout's decisions for a fragment of N scores, as bits. They do not depend on the scores, so a backward kernel draws
// them while it would otherwise wait for a GEMM, and then applies them to both P and dP.
#pragma once

#include "attention/scores.cuh"

template <int N>
struct DropoutFragment {
  u32 words[ceil_div(N, 32)];

  // `stage` is a ring whose barrier is open. Waiting on it keeps ptxas from moving the work among the GEMM's
  // instructions, or behind the wait for them; see `finish_first` in arch/sm90/pipeline.cuh.
  template <bool TRANSPOSED, typename RingType>
  DEVICE void draw(const Scores& scores, FragmentOrigin<TRANSPOSED> origin, const RingType& stage) {
    if constexpr (HAS_DROPOUT) {
      stage.wait_full();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i % 32 == 0) words[i / 32] = 0;
        if (scores.dropout_keeps(origin.query(i), origin.key(i))) words[i / 32] |= 1u << i % 32;
      }
      settle();
      stage.wait_full();
    }
  }

  // A shuffle from the lane itself hides where the bits came from. ptxas then neither puts off drawing them until their
  // use, nor keeps a predicate for each from one use to the next.
  DEVICE void settle() {
    if constexpr (HAS_DROPOUT) {
#pragma unroll
      for (u32& word : words) word = shuffle_xor(word, 0);
    }
  }

  // What multiplies element i of P or dP in the backward pass.
  DEVICE float gain(int i, const Scores& scores) const {
    return !HAS_DROPOUT ? 1.f : words[i / 32] & 1u << i % 32 ? scores.p.dropout_gain : 0.f;
  }
};
