// Stands in for kernels_cuda/ptx/eviction.cuh, which says what each function does.
#pragma once

#include "ptx/sm90.cuh"

// There is no cache to steer.
struct EvictionPolicy {};

DEVICE EvictionPolicy eviction_policy(bool) { return {}; }

DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates c, Barrier full, EvictionPolicy) {
  tma_load(to, map, c, full);
}
