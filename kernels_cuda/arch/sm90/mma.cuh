// Warpgroup GEMMs (wgmma) on the operands of tile.cuh, and helpers for their accumulators.
//
// Constants: Element.
#pragma once

#include "arch/sm90/tile.cuh"

// Issues d = a b without committing it, so that the caller can add to the same wgmma group.
template <int R, typename A, typename B>
DEVICE void issue_mma(float (&d)[R], A a, B b) {
  static_assert(A::STEPS == B::STEPS, "the operands differ along the contracted axis");
  pin(d);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < B::STEPS; ++k) {
    Wgmma<Element, 2 * R>::template from_shared<A::TRANSPOSED, B::TRANSPOSED>(d, a.slice(k), b.slice(k), k > 0);
  }
}

// Starts d = a b as one wgmma group.
template <int R, typename A, typename B>
DEVICE void start_mma(float (&d)[R], A a, B b) {
  issue_mma(d, a, b);
  wgmma_commit();
}

// Starts d += a b as one wgmma group, or d = a b if not `accumulate`. The registers of `a` must not change until the
// group has been waited for.
template <int R, int N, typename B>
DEVICE void start_accumulating(float (&d)[R], u32 (&a)[N], B b, bool accumulate = true) {
  static_assert(N == 4 * B::STEPS, "the operands differ along the contracted axis");
  pin(d);
  pin(a);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < B::STEPS; ++k) {
    Wgmma<Element, 2 * R>::template from_registers<B::TRANSPOSED>(d, a + 4 * k, b.slice(k), accumulate || k > 0);
  }
  wgmma_commit();
}

// ---------------------------------------------------------------- accumulators

template <int R>
DEVICE void clear(float (&x)[R]) {
#pragma unroll
  for (int i = 0; i < R; ++i) x[i] = 0.f;
}

// Rounds an accumulator to 16 bits, in the register layout of the next GEMM's A operand.
template <int N>
DEVICE void round_into(u32 (&packed)[N], const float (&x)[2 * N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) packed[i] = pack<Element>(x[2 * i], x[2 * i + 1]);
}
