// Atomic addition of integers, whose sum does not depend on the order of the addends.
#pragma once

#include "ptx/base.cuh"

// Adds to an element in global memory. `active` is a predicate inside the PTX, which spares a branch.
DEVICE void add_atomically(i64* array, u32 index, i64 x, bool active) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.add.u64 [%0], %1;}" ::"l"(array + index), "l"(x),
               "r"(int(active)));
}
