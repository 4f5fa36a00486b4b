// Types, thread indices, warp operations, arithmetic and memory access, for every GPU from Ampere on.
//
// The headers in ptx/ are the only place for inline PTX and CUDA intrinsics, and the simulator in tests/ replaces
// exactly these files. They include nothing from outside, so NVRTC needs no search path. Shared memory is always named
// by its 32-bit address.
#pragma once

#define DEVICE __device__ __forceinline__
// Declares the entry point: KERNEL(THREADS, CTAs that must fit an SM) name(PARAMS(Params) p).
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define PARAMS(Type) const __grid_constant__ Type
#ifndef offsetof
#define offsetof(Type, member) ((u64)__INTADDR__(&((Type*)0)->member))
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

template <typename A, typename B>
constexpr bool is_same = false;
template <typename A>
constexpr bool is_same<A, A> = true;

// N values that move in one instruction: 4, 8 or 16 bytes.
template <typename T, int N>
struct alignas(N * sizeof(T)) Vector {
  T at[N];
};

// ---------------------------------------------------------------- threads

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }

// These wait and arrive at named barriers 1 to 15. `threads` counts those that wait and those that only arrive.
// `active` is a predicate inside the PTX, which spares a branch; it must be the same across a warp.
DEVICE void sync_named(int id, int threads, bool active = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p bar.sync %0, %1;}" ::"r"(id), "r"(threads), "r"(int(active))
               : "memory");
}
DEVICE void arrive_named(int id, int threads, bool active = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p bar.arrive %0, %1;}" ::"r"(id), "r"(threads), "r"(int(active))
               : "memory");
}

// All 32 lanes take part in these.
template <typename T>
DEVICE T shuffle_xor(T x, int mask) {
  return __shfl_xor_sync(~0u, x, mask);
}
DEVICE bool any_in_warp(bool x) { return __any_sync(~0u, x); }
// Returns lane 0's value. This tells the compiler that all lanes agree, so that what derives from the value can live in
// uniform registers.
DEVICE int warp_uniform(int x) { return __shfl_sync(~0u, x, 0); }

// ---------------------------------------------------------------- arithmetic
//
// Kernels also use min, max, fmaxf and fmaf, which CUDA provides.

DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE float minus_infinity() { return float_of(0xff800000); }

// These three are approximate, and flush subnormals to zero.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds two values to bf16 or f16. `low` lands at the lower address.
template <typename T>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (is_same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Returns the low (0) or high (1) half of a pair of bf16 or f16.
template <typename T>
DEVICE float unpack(u32 pair, int half) {
  if constexpr (is_same<T, bf16>) {
    return float_of(half ? pair & 0xffff0000 : pair << 16);
  } else {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(half ? pair >> 16 : pair)));
    return x;
  }
}

// Keeps the compiler from moving arithmetic on these registers across an asm statement that does not name them, such as
// a wait. It emits no instruction.
template <int N>
DEVICE void pin(float (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(r[i])::"memory");
}
template <int N>
DEVICE void pin(u32 (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(r[i])::"memory");
}

// ---------------------------------------------------------------- memory
//
// Global memory is read and written through plain pointers.

// Returns the start of the CTA's shared memory, which is all dynamic and so aligned to 1024 bytes.
DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return static_cast<u32>(__cvta_generic_to_shared(shared_memory));
}

// The address must be aligned as T is.
template <typename T>
DEVICE T load_shared(u32 address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}
template <typename T>
DEVICE void store_shared(u32 address, const T& x) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = x;
}

// Loads from global memory that nothing writes while the kernel runs. The compiler may merge and move such loads.
template <typename T>
DEVICE T load_constant(const T* address) {
  auto as = [&](auto word) {
    word = __ldg(reinterpret_cast<const decltype(word)*>(address));
    T x;
    memcpy(&x, &word, sizeof x);
    return x;
  };
  if constexpr (sizeof(T) == 1) return as(u8{});
  if constexpr (sizeof(T) == 2) return as(u16{});
  if constexpr (sizeof(T) == 4) return as(u32{});
  if constexpr (sizeof(T) == 8) return as(uint2{});
  if constexpr (sizeof(T) == 16) return as(uint4{});
}

// Atomically adds 1 to the counter, and returns its previous value.
DEVICE u32 fetch_increment(u32* counter) { return atomicAdd(counter, 1u); }

// This pair orders one CTA's writes to global memory before another CTA's reads.
DEVICE void increment_release(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE u32 load_acquire(const u32* counter) {
  u32 x;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(counter) : "memory");
  return x;
}

// These two let a watchdog bound a wait while a kernel is being developed.
DEVICE u32 cycle_count() { return clock(); }
DEVICE void trap() { asm volatile("trap;"); }
