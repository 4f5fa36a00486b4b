// Stands in for kernels_cuda/ptx/scatter.cuh, which says what each function does.
#pragma once

#include "ptx/base.cuh"

DEVICE u32 warp_votes(bool x) { return sim::Ballot(x); }

// Fibers take turns, so any addition is atomic.
DEVICE void increment_shared(u32 address) { store_shared(address, load_shared<u32>(address) + 1); }

template <int N>
DEVICE void add_atomically(float* to, const float (&x)[N], bool active) {
  static_assert(N == 1 || N == 4);
  for (int i = 0; active && i < N; ++i) reinterpret_cast<Vector<float, N>*>(to)->at[i] += x[i];
}
