// What Ampere added and every later GPU kept: warp-wide tensor-core MMAs, ldmatrix and cp.async.
//
// In the layouts below, g = lane / 4 and t = lane % 4. All 32 lanes take part in an MMA or an ldmatrix.
#pragma once

#include "ptx/base.cuh"

// Returns `x`, an integer of 32 bits or a pointer, and emits nothing. The compiler cannot see where the result comes
// from, so it does not compute what derives from it ahead of a loop, in registers that the loop needs.
template <typename T>
DEVICE T opaque(T x) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(x));
  } else {
    asm volatile("" : "+r"(x));
  }
  return x;
}

// ---------------------------------------------------------------- tensor cores
//
// Both MMAs add A B to the 16 x 8 matrix C, of which a lane holds the four floats at `c`:
//   c[0] = C[g][2t]   c[1] = C[g][2t + 1]   c[2] = C[g + 8][2t]   c[3] = C[g + 8][2t + 1]

// A is 16 x 16 and B 16 x 8, in bf16 or f16. A register holds the element named and, in its high half, the next along
// the contracted axis:
//   a[0] = A[g][2t]   a[1] = A[g + 8][2t]   a[2] = A[g][2t + 8]   a[3] = A[g + 8][2t + 8]
//   b0 = B[2t][g]     b1 = B[2t + 8][g]
template <typename T>
DEVICE void mma_m16n8k16(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same<T, bf16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// A is 16 x 8 and B 8 x 8. A register holds the bits of a float, of which the hardware ignores the lowest 13:
//   a[0] = A[g][t]   a[1] = A[g + 8][t]   a[2] = A[g][t + 4]   a[3] = A[g + 8][t + 4]
//   b0 = B[t][g]     b1 = B[t + 4][g]
// The sum is truncated to a float, not rounded.
DEVICE void mma_m16n8k8_tf32(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Returns the bits of the nearest TF32 value, where a tie may go either way. Infinities and NaN stay what they are.
DEVICE u32 round_tf32(float x) {
  u32 bits;
#if __CUDA_ARCH__ >= 900  // This form is one instruction; the other takes three.
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return bits;
}

// ---------------------------------------------------------------- ldmatrix
//
// Both functions read four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8i + j gives the address of row j
// of matrix i: 16 bytes, aligned to 16.

// r[i] holds M[g][2t] of matrix i in its low half and M[g][2t + 1] in its high half: the t-th word of row g.
DEVICE void load_matrices(u32 (&r)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

// r[i] holds M[2t][g] of matrix i in its low half and M[2t + 1][g] in its high half.
DEVICE void load_matrices_transposed(u32 (&r)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

// ---------------------------------------------------------------- cp.async
//
// A thread's copies land at any time up to the wait that covers them. Other threads may read them only after a barrier
// that follows that wait.

// Starts a copy of 4, 8 or 16 bytes from global to shared memory; both addresses are aligned to that size. If not
// `valid`, it writes zeros, and `source` is not read and may point anywhere.
template <int BYTES>
DEVICE void copy_async(u32 address, const void* source, bool valid = true) {
  if constexpr (BYTES == 16) {  // Only this size can bypass L1.
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source), "n"(BYTES),
                 "r"(valid ? BYTES : 0)
                 : "memory");
  }
}

// Makes a group, which may be empty, of the copies that this thread has started since its last commit.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest PENDING.
template <int PENDING>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
