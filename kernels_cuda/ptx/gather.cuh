// Lets other threads wait at an mbarrier for a thread's cp.async copies.
#pragma once

#include "ptx/sm80.cuh"
#include "ptx/sm90.cuh"

// Arrives once, when all the copies that this thread has started so far have landed. It orders no other write.
DEVICE void arrive_after_copies(Barrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}
