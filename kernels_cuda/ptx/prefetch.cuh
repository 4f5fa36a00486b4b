// Prefetches into L2.
#pragma once

#include "ptx/base.cuh"

// Prefetches the cache line that holds the address. Each lane may give its own.
DEVICE void prefetch_line_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Prefetches a range of bytes, on Hopper. The address and the size must be multiples of 16 bytes.
DEVICE void bulk_prefetch_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
