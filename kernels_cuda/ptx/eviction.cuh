// TMA loads that tell L2 how soon it may evict what they read.
#pragma once

#include "ptx/sm90.cuh"

struct EvictionPolicy {
  u64 bits;
};

// With `is_first`, the lines are evicted before all others, which suits data that is read once.
DEVICE EvictionPolicy eviction_policy(bool is_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return {is_first ? first : normal};
}

DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates c, Barrier full, EvictionPolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(c.column), "r"(c.row), "r"(c.matrix), "r"(c.batch), "l"(policy.bits)
      : "memory");
}
