// Hopper's register reallocation, mbarriers, stmatrix and tensor memory accelerator (TMA).
#pragma once

#include "ptx/base.cuh"

// Returns true in exactly one lane of a converged warp, the same lane each time.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// These set the registers per thread, a multiple of 8. Every warp of a warpgroup must make the same call.
template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Stores four 8x8 matrices of 16-bit values; lanes 8i to 8i + 7 give the addresses of matrix i's rows. Lane l holds
// row l / 4, columns 2 (l % 4) and the next, of matrix i in r[i]. TRANSPOSE stores each matrix transposed.
template <bool TRANSPOSE = false>
DEVICE void store_matrices(u32 address, const u32* r) {
  if constexpr (TRANSPOSE) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
                 "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
                 "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  }
}

// ---------------------------------------------------------------- mbarrier

// An mbarrier, which takes eight bytes of shared memory. A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  u32 address;

  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  // `active` is a predicate inside the PTX, because a C++ `if` on the lane would be a divergent branch.
  DEVICE void arrive(bool active = true) const {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address),
                 "r"(int(active))
                 : "memory");
  }
  DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Returns whether the phase of this parity has ended. On a fresh barrier that is true of parity 1.
  DEVICE bool try_wait(u32 parity) const {
    u32 ended;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(ended)
                 : "r"(address), "r"(parity)
                 : "memory");
    return ended;
  }
};

// Call this between initialising the barriers and the sync that publishes them.
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Every thread whose ordinary stores to shared memory TMA or wgmma will read must call this before it syncs.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Orders TMA's accesses to global memory with ordinary ones, such as those of a flag.
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// ---------------------------------------------------------------- TMA

// A CUtensorMap. It must stay in the kernel's parameters.
template <bool IS_RAGGED>
struct alignas(64) MapOf {
  u64 opaque[16];
};
using TensorMap = MapOf<false>;
// A map that is indexed from before its buffer; see `origin_bytes` in ffi/plan.h. Its fifth coordinate is always
// RAGGED_ROWS.
using RaggedMap = MapOf<true>;
constexpr int RAGGED_ROWS = 1 << 30;

// An element's position in a map of rank 4, innermost axis first. The two outer axes select a matrix.
struct Coordinates {
  int column, row, matrix, batch;
};

template <bool IS_RAGGED>
DEVICE void prefetch_map(const MapOf<IS_RAGGED>& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Elements out of bounds arrive as zeros and still count towards the barrier's bytes.
DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates c, Barrier full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
      "[%2];" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(c.column), "r"(c.row), "r"(c.matrix), "r"(c.batch)
      : "memory");
}
DEVICE void tma_prefetch_l2(const TensorMap& map, Coordinates c) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(c.column),
               "r"(c.row), "r"(c.matrix), "r"(c.batch)
               : "memory");
}
DEVICE void tma_load(u32 to, const RaggedMap& map, Coordinates c, Barrier full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], "
      "[%2];" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(c.column), "r"(c.row), "r"(c.matrix), "r"(c.batch), "r"(RAGGED_ROWS)
      : "memory");
}
DEVICE void tma_prefetch_l2(const RaggedMap& map, Coordinates c) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(c.column),
               "r"(c.row), "r"(c.matrix), "r"(c.batch), "r"(RAGGED_ROWS)
               : "memory");
}
// Elements out of bounds are dropped.
DEVICE void tma_store(const TensorMap& map, Coordinates c, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
               "r"(from), "r"(c.column), "r"(c.row), "r"(c.matrix), "r"(c.batch)
               : "memory");
}

// These copy or add a contiguous range of bytes, with no tensor map. Addresses and sizes must be multiples of 16 bytes.
DEVICE void bulk_load(u32 to, const void* from, int bytes, Barrier full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(full.address)
               : "memory");
}
DEVICE void bulk_store(void* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}
DEVICE void bulk_add(float* to, u32 from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

// Stores and additions are tracked per thread: the one that issued them commits and waits.
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns when this thread's committed stores have finished reading shared memory.
DEVICE void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
// Returns when their writes are visible to this thread. Other CTAs still need a release.
DEVICE void wait_stores_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
