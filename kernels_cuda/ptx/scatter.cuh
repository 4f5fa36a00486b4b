// Warp votes for compacting lists of indices, and atomics for scatter-adding to the rows that they name.
#pragma once

#include "ptx/base.cuh"

// Returns a word whose bit i is lane i's vote. All 32 lanes take part.
DEVICE u32 warp_votes(bool x) { return __ballot_sync(~0u, x); }

// Atomically adds 1 to a counter in shared memory.
DEVICE void increment_shared(u32 address) { asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(address) : "memory"); }

// Adds atomically to global memory, in no particular order. Four floats at once need sm_90 and an aligned address.
DEVICE void add_atomically(float* to, const float (&x)[1], bool active) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.add.f32 [%0], %1;}" ::"l"(to), "f"(x[0]),
               "r"(int(active))
               : "memory");
}
DEVICE void add_atomically(float* to, const float (&x)[4], bool active) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
               "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(int(active))
               : "memory");
}
