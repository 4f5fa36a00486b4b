// Atomic addition of integers, whose sum does not depend on the order of the addends.
#pragma once

#include "ptx/base.cuh"

// Adds to two words of global memory, one at a time. `active` is a predicate inside the PTX, so that the compiler
// cannot move the arithmetic that leads here behind a branch.
DEVICE void add_atomically(i64* first, i64 x, i64* second, i64 y, bool active) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %4, 0; @p red.global.add.u64 [%0], %1; @p red.global.add.u64 [%2], %3;}" ::"l"(
          first),
      "l"(x), "l"(second), "l"(y), "r"(int(active)));
}
