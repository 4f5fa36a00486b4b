// For copies by cp.async that other threads wait for at an mbarrier.
#pragma once

#include "ptx/sm80.cuh"
#include "ptx/sm90.cuh"

// One arrival, made when all the copies that this thread has started so far have landed. It orders no other write.
DEVICE void arrive_after_copies(Barrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}
