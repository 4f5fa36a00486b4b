// Runs a grid of threadgroups.
#pragma once

#include "core/memory.h"
#include "include/instructions.h"

namespace simulator::metal {

struct Grid {
  uint64_t groups, threads, threadgroup_bytes;
};

// Throws std::runtime_error at a fault or deadlock.
void RunGrid(const SimulatedKernel& kernel, SimulatedArguments arguments, Grid grid, Memory& memory);

}  // namespace simulator::metal
