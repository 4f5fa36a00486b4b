// Stands in for kernels_cuda/ptx/gather.cuh, which says what each function does.
#pragma once

#include "ptx/sm80.cuh"
#include "ptx/sm90.cuh"

// The copies land at once. On a GPU the thread that waits must fence them; here only their own thread can.
DEVICE void arrive_after_copies(Barrier barrier) {
  commit_copies();
  wait_copies<0>();
  fence_async_shared();
  barrier.arrive();
}
