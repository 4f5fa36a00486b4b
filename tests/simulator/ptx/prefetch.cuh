// Stands in for kernels_cuda/ptx/prefetch.cuh, which says what its function does.
#pragma once

#include "ptx/base.cuh"

// Touches both ends, so that a run outside its buffer is reported.
DEVICE void bulk_prefetch_l2(const void* from, int bytes) {
  const volatile u8* run = static_cast<const u8*>(from);
  run[0], run[bytes - 1];
}
