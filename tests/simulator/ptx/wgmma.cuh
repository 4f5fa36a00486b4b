// Stands in for kernels_cuda/ptx/wgmma.cuh, which says what each function does.
#pragma once

#include "ptx/base.cuh"

DEVICE void wgmma_fence() { sim::SyncWarp(); }
DEVICE void wgmma_commit() { sim::WgmmaCommit(); }
template <int PENDING>
DEVICE void wgmma_wait() {
  sim::WgmmaWait(PENDING);
}

template <u32 HIGH>
DEVICE u64 wgmma_descriptor(u32 low) {
  return u64(HIGH) << 32 | low;
}

template <typename T, int N>
struct Wgmma {
  static_assert(N % 16 == 0 && N >= 16 && N <= 256 && (is_same<T, bf16> || is_same<T, f16>));

  template <bool TRANSPOSE_A, bool TRANSPOSE_B>
  static DEVICE void from_shared(float* d, u64 a, u64 b, bool accumulate) {
    sim::WgmmaIssue({format_of<T>, N, d, nullptr, a, b, TRANSPOSE_A, TRANSPOSE_B, accumulate});
  }
  template <bool TRANSPOSE_B>
  static DEVICE void from_registers(float* d, const u32* a, u64 b, bool accumulate) {
    sim::WgmmaIssue({format_of<T>, N, d, a, 0, b, false, TRANSPOSE_B, accumulate});
  }
};
