// Runs plans on the Mac's GPU, over the host's own buffers. Knows nothing of attention or of XLA.
//
// In a plan for Metal a kernel's image is its source. Its parameters are bound as buffer 0 and the n-th pointer as
// buffer n + 1, whatever its offset. There are no tensor maps, persistent grids or steps that clear.
//
// macOS ends a command buffer that runs for more than a few seconds, so planners launch a large grid in parts. A launch
// of the same kernel as the one before it is such a part, and starts a new command buffer.
//
// Any thread may call these. They throw std::invalid_argument for a bad plan, and std::runtime_error if Metal fails.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan.h"

namespace jaxattn::metal {

std::string DeviceName();

// Compiles those of the plan's kernels that the process has not compiled yet.
void Load(const Plan& plan);

// Runs the plan and waits for it. Buffers from `first_output` on are the results.
void Run(const Plan& plan, const std::vector<Buffer>& buffers, size_t first_output);

// Since the process began: plans run, and the time that they took by the GPU's own clock.
struct Totals {
  uint64_t calls, nanoseconds;
};
Totals GpuTotals();

}  // namespace jaxattn::metal
