// Stands in for kernels_cuda/ptx/sm90.cuh, which says what each function does.
#pragma once

#include "ptx/base.cuh"

DEVICE bool elect_one() { return sim::ElectOne(); }

template <int REGISTERS>
DEVICE void grow_registers() {
  static_assert(REGISTERS % 8 == 0 && REGISTERS >= 24 && REGISTERS <= 256);
  sim::SetRegisters(REGISTERS, true);
}
template <int REGISTERS>
DEVICE void shrink_registers() {
  static_assert(REGISTERS % 8 == 0 && REGISTERS >= 24 && REGISTERS <= 256);
  sim::SetRegisters(REGISTERS, false);
}

template <bool TRANSPOSE = false>
DEVICE void store_matrices(u32 address, const u32* r) {
  sim::StoreMatrices(address, r, TRANSPOSE);
}

// ---------------------------------------------------------------- mbarrier

struct Barrier {
  u32 address;

  DEVICE void init(int arrivals) const { sim::BarrierInit(address, arrivals); }
  DEVICE void arrive(bool active = true) const { sim::BarrierArrive(address, 0, active); }
  DEVICE void arrive_expecting(int bytes) const { sim::BarrierArrive(address, bytes, true); }
  DEVICE bool try_wait(u32 parity) const { return sim::BarrierTryWait(address, parity); }
};

DEVICE void fence_barrier_init() {}
DEVICE void fence_async_shared() { sim::FenceAsyncShared(); }
DEVICE void fence_async_global() {}

// ---------------------------------------------------------------- TMA

template <bool IS_RAGGED>
struct alignas(64) MapOf {
  u64 opaque[16];
};
using TensorMap = MapOf<false>;
using RaggedMap = MapOf<true>;
constexpr int RAGGED_ROWS = 1 << 30;

struct Coordinates {
  int column, row, matrix, batch;
};

template <bool IS_RAGGED>
DEVICE void prefetch_map(const MapOf<IS_RAGGED>& map) {
  sim::TmaPrefetch(&map);
}

DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates c, Barrier full) {
  const int origin[] = {c.column, c.row, c.matrix, c.batch};
  sim::TmaLoad(to, &map, origin, 4, full.address);
}
DEVICE void tma_prefetch_l2(const TensorMap& map, Coordinates) { sim::TmaPrefetch(&map); }
DEVICE void tma_load(u32 to, const RaggedMap& map, Coordinates c, Barrier full) {
  const int origin[] = {c.column, c.row, c.matrix, c.batch, RAGGED_ROWS};
  sim::TmaLoad(to, &map, origin, 5, full.address);
}
DEVICE void tma_prefetch_l2(const RaggedMap& map, Coordinates) { sim::TmaPrefetch(&map); }
DEVICE void tma_store(const TensorMap& map, Coordinates c, u32 from) {
  const int origin[] = {c.column, c.row, c.matrix, c.batch};
  sim::TmaStore(&map, origin, 4, from);
}

DEVICE void bulk_load(u32 to, const void* from, int bytes, Barrier full) {
  sim::BulkLoad(to, from, bytes, full.address);
}
DEVICE void bulk_store(void* to, u32 from, int bytes) { sim::BulkStore(to, from, bytes, false); }
DEVICE void bulk_add(float* to, u32 from, int bytes) { sim::BulkStore(to, from, bytes, true); }

DEVICE void commit_stores() { sim::CommitStores(); }
DEVICE void wait_stores_read() { sim::WaitStores(false); }
DEVICE void wait_stores_written() { sim::WaitStores(true); }
