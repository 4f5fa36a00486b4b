// Hopper's bulk prefetch of a range of bytes into L2.
#pragma once

#include "ptx/base.cuh"

// The address and the size must be multiples of 16 bytes.
DEVICE void bulk_prefetch_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
