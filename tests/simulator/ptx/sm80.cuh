// Stands in for kernels_cuda/ptx/sm80.cuh, which says what each function does.
#pragma once

#include "ptx/base.cuh"

template <typename T>
DEVICE T opaque(T x) {
  return x;
}

template <typename T>
DEVICE void mma_m16n8k16(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  sim::Mma(format_of<T>, c, a, b0, b1);
}
DEVICE void mma_m16n8k8_tf32(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  sim::Mma(sim::Format::kTf32, c, a, b0, b1);
}
// Ties go to even, as on Hopper.
DEVICE u32 round_tf32(float x) {
  return (x != x ? 0x7fffffff : bits_of(x) + 0xfff + (bits_of(x) >> 13 & 1)) & 0xffffe000;
}

DEVICE void load_matrices(u32 (&r)[4], u32 address) { sim::LoadMatrices(r, address, false); }
DEVICE void load_matrices_transposed(u32 (&r)[4], u32 address) { sim::LoadMatrices(r, address, true); }

template <int BYTES>
DEVICE void copy_async(u32 address, const void* source, bool valid = true) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  sim::CopyAsync(address, source, BYTES, valid);
}
DEVICE void commit_copies() { sim::CommitCopies(); }
template <int PENDING>
DEVICE void wait_copies() {
  sim::WaitCopies(PENDING);
}
