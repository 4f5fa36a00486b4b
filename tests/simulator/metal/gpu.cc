#include "gpu.h"

#include <cmath>
#include <cstring>

#include "core/scheduler.h"
#include "machine.h"

namespace simulator::metal {
namespace {

class Threadgroup : public Group, public Event {
 public:
  Threadgroup(uint32_t index, int threads, const SimulatedKernel& kernel, const SimulatedArguments& arguments)
      : Group(index, threads), kernel_(kernel), arguments_(arguments) {}

  void RunThread() override {
    SimulatedArguments own = arguments_;
    const Fiber& fiber = Scheduler::Current().fiber();
    own.threadgroup_position_in_grid = index;
    own.simdgroup_index_in_threadgroup = fiber.index / kLanes;
    own.thread_index_in_simdgroup = fiber.lane;
    kernel_.run(&own);
  }

  // Every thread must reach a barrier, so one that exits first leaves the others in a deadlock.
  void WarpExited() override {}
  std::string Describe() const override { return "threadgroup_barrier"; }

  void Barrier() {
    if (++arrived_ < fibers.size()) return Scheduler::Current().Wait(*this);
    arrived_ = 0;
    Signal();
    Scheduler::Current().Yield();
  }

 private:
  const SimulatedKernel& kernel_;
  const SimulatedArguments& arguments_;
  size_t arrived_ = 0;
};

// Waits for all lanes of the SIMD group, and then runs `operation` once on all their operands.
template <typename Operands, typename Operation>
void Together(const char* name, Operands& own, Operation operation) {
  Scheduler::Current().Meet(name, own, [&](Operands* const* lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!lanes[lane]) Fail("lane ", lane, " has exited before ", name);
    }
    operation(lanes);
  });
}

template <typename Combine>
float Reduce(const char* name, float x, Combine combine) {
  Together(name, x, [&](float* const* lanes) {
    float all = *lanes[0];
    for (int lane = 1; lane < kLanes; ++lane) all = combine(all, *lanes[lane]);
    for (int lane = 0; lane < kLanes; ++lane) *lanes[lane] = all;
  });
  return x;
}

int MatrixOffset(int lane) {
  if (machine.other_layout) return 2 * lane;
  // A lane's bits, from the lowest, are column 2, row 1, row 2, column 4 and row 4.
  return (lane & 1) * 2 + (lane & 6) * 4 + (lane & 8) / 2 + (lane & 16) * 2;
}

}  // namespace

void RunGrid(const SimulatedKernel& kernel, SimulatedArguments arguments, Grid grid, Memory& memory) {
  char* shared = grid.threadgroup_bytes ? memory.Add("threadgroup memory", grid.threadgroup_bytes, nullptr) : nullptr;
  arguments.threadgroup_memory = reinterpret_cast<uintptr_t>(shared);
  // Faults get no backtraces, because line tables would slow every kernel's build by a quarter.
  Scheduler(memory, nullptr, machine.seed).Run(grid.groups, 1, [&](uint32_t index) {
    if (shared) std::memset(shared, kPoison, grid.threadgroup_bytes);
    return std::make_unique<Threadgroup>(index, grid.threads, kernel, arguments);
  });
  memory.CheckSlack();
}

}  // namespace simulator::metal

using namespace simulator;
using namespace simulator::metal;

void SimulatedBarrier() { static_cast<Threadgroup*>(Scheduler::Current().fiber().group)->Barrier(); }

float SimulatedShuffleXor(float x, int mask) {
  struct Shuffle {
    float given, taken;
    int mask;
  } own = {x, 0, mask};
  Together("simd_shuffle_xor", own, [](Shuffle* const* lanes) {
    const int mask = lanes[0]->mask;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane]->mask != mask || mask >= kLanes) Fail("simd_shuffle_xor needs one mask, below 32, in all lanes");
      lanes[lane]->taken = lanes[lane ^ mask]->given;
    }
  });
  return own.taken;
}

float SimulatedSum(float x) { return Reduce("simd_sum", x, std::plus<float>()); }

float SimulatedMax(float x) {
  return Reduce("simd_max", x, [](float a, float b) { return std::fmax(a, b); });
}

void SimulatedMultiplyAdd(SimulatedMmaOperands* own) {
  Together("simdgroup_multiply_accumulate", *own, [](SimulatedMmaOperands* const* lanes) {
    float left[64], right[64], sum[64];
    int offsets[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int at = offsets[lane] = MatrixOffset(lane);
      std::memcpy(left + at, lanes[lane]->left, 8);
      std::memcpy(right + at, lanes[lane]->right, 8);
      std::memcpy(sum + at, lanes[lane]->sum, 8);
    }
    for (int row = 0; row < 8; ++row) {
      for (int k = 0; k < 8; ++k) {
        for (int column = 0; column < 8; ++column) sum[8 * row + column] += left[8 * row + k] * right[8 * k + column];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) std::memcpy(lanes[lane]->sum, sum + offsets[lane], 8);
  });
}

int SimulatedMatrixOffset() { return MatrixOffset(Scheduler::Current().fiber().lane); }
