// Stands in for kernels_cuda/ptx/base.cuh, which says what each function does.
#pragma once

#include "cuda/instructions.h"

namespace sim = simulator::cuda;

// The fake driver reads this. In a file with several entry points, it has the strictest of their bounds.
extern "C" {
__attribute__((visibility("default"))) int launch_bounds[2];
}
inline int declare_bounds(int threads, int blocks) {
  if (threads > launch_bounds[0]) launch_bounds[0] = threads;
  if (launch_bounds[1] == 0 || blocks < launch_bounds[1]) launch_bounds[1] = blocks;
  return 0;
}
#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)

#define DEVICE inline
#define KERNEL(threads, blocks)                                                  \
  static const int JOIN(bounds_, __COUNTER__) = declare_bounds(threads, blocks); \
  extern "C" __attribute__((visibility("default"))) void
#define PARAMS(Type) const Type&
#define offsetof(Type, member) __builtin_offsetof(Type, member)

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

template <typename T>
constexpr sim::Format format_of = is_same<T, bf16> ? sim::Format::kBf16 : sim::Format::kF16;

template <typename T, int N>
struct alignas(N * sizeof(T)) Vector {
  T at[N];
};

// ---------------------------------------------------------------- threads

DEVICE int thread_index() { return sim::ThreadIndex(); }
DEVICE int lane_index() { return sim::ThreadIndex() % 32; }
DEVICE u32 block_index() { return sim::BlockIndex(); }
DEVICE u32 block_count() { return sim::BlockCount(); }

DEVICE void sync_block() { sim::SyncBlock(); }
DEVICE void sync_warp() { sim::SyncWarp(); }

DEVICE void sync_named(int id, int threads, bool active = true) {
  if (active) sim::NamedBarrier(id, threads, true);
}
DEVICE void arrive_named(int id, int threads, bool active = true) {
  if (active) sim::NamedBarrier(id, threads, false);
}

template <typename T>
DEVICE T shuffle_xor(T x, int mask) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = sim::Shuffle(bits, lane_index() ^ mask);
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}
DEVICE bool any_in_warp(bool x) { return sim::Ballot(x); }
DEVICE int warp_uniform(int x) { return sim::Shuffle(x, 0); }

// ---------------------------------------------------------------- arithmetic

// CUDA's own. With mixed signs, min and max are unsigned there too.
template <typename A, typename B>
DEVICE auto min(A a, B b) {
  const decltype(a + b) x = a, y = b;
  return y < x || x != x ? y : x;
}
template <typename A, typename B>
DEVICE auto max(A a, B b) {
  const decltype(a + b) x = a, y = b;
  return y > x || x != x ? y : x;
}
DEVICE float fmaxf(float a, float b) { return max(a, b); }
DEVICE float fminf(float a, float b) { return min(a, b); }
DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE double fmax(double a, double b) { return max(a, b); }
DEVICE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
extern "C" double exp(double x);

DEVICE u32 bits_of(float x) { return reinterpret_cast<u32&>(x); }
DEVICE float float_of(u32 bits) { return reinterpret_cast<float&>(bits); }
DEVICE float minus_infinity() { return -__builtin_inff(); }

DEVICE float fast_exp2(float x) { return sim::Exp2(x); }
DEVICE float fast_log2(float x) { return sim::Log2(x); }
DEVICE float fast_reciprocal(float x) { return sim::Reciprocal(x); }

template <typename T>
DEVICE u32 pack(float low, float high) {
  return sim::Pack(format_of<T>, low, high);
}
template <typename T>
DEVICE float unpack(u32 pair, int half) {
  return sim::Unpack(format_of<T>, half ? pair >> 16 : pair & 0xffff);
}

template <int N>
DEVICE void pin(float (&)[N]) {}
template <int N>
DEVICE void pin(u32 (&r)[N]) {
  sim::PinRegisters(r, N);
}

// ---------------------------------------------------------------- memory

DEVICE u32 shared_base() { return sim::kSharedBase; }

template <typename T>
DEVICE T load_shared(u32 address) {
  T x;
  __builtin_memcpy(&x, sim::SharedForLoad(address, sizeof(T), alignof(T)), sizeof(T));
  return x;
}
template <typename T>
DEVICE void store_shared(u32 address, const T& x) {
  __builtin_memcpy(sim::SharedForStore(address, sizeof(T), alignof(T)), &x, sizeof(T));
}

template <typename T>
DEVICE T load_constant(const T* address) {
  return *address;
}

DEVICE u32 fetch_increment(u32* counter) { return sim::FetchIncrement(counter); }
DEVICE void increment_release(u32* counter) { sim::FetchIncrement(counter); }
DEVICE u32 load_acquire(const u32* counter) { return sim::LoadAcquire(counter); }

// Time stands still, so a bounded wait ends in a report of the deadlock, which says more than a trap.
DEVICE u32 cycle_count() { return 0; }
DEVICE void trap() { sim::Trap(); }
