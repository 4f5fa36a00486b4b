#include "cuda/block.h"

#include <algorithm>

namespace simulator::cuda {
namespace {

constexpr int kRegistersPerSm = 65536;

// What ptxas gives each thread of a kernel that reallocates registers.
int RegistersAtEntry(const Function& function) {
  return std::min(kRegistersPerSm / (function.max_threads * function.min_blocks_per_sm), 255) / 8 * 8;
}

}  // namespace

void Grid::Run(int sm_count, uint32_t seed) {
  // No more CTAs run together than the kernel can count on, so one that waits for a later CTA deadlocks.
  Scheduler(memory, reinterpret_cast<const void*>(function.entry), seed)
      .Run(blocks, sm_count * function.min_blocks_per_sm,
           [&](u32 index) { return std::make_unique<Block>(*this, index); });
  for (const Store& store : unwritten) store.Write();
  memory.CheckSlack();
}

Block::Block(Grid& grid, u32 index)
    : Group(index, grid.threads), grid(grid), shared(grid.shared_bytes), threads(grid.threads) {
  for (size_t id = 0; id < barriers.size(); ++id) barriers[id].id = id;
  registers.allotted.assign(warps.size(), RegistersAtEntry(grid.function));
}

void Block::RunThread() {
  grid.function.entry(grid.params);
  Thread& thread = ThisThread();
  if (!thread.copies.empty()) Fail("exits while a cp.async is pending");
  if (!thread.wgmmas.empty()) Fail("exits while a wgmma is pending");
  for (Store& store : thread.stores) {
    if (store.data.empty()) Fail("exits while a TMA store that reads shared memory is pending");
    grid.unwritten.push_back(std::move(store));
  }
}

void Block::WarpExited() {
  Release(barriers[0]);
  if (live_warps > 0) return;
  for (const auto& [address, barrier] : mbarriers) {
    if (!barrier.loads.empty()) Fail("the block exits while a TMA load is pending on ", barrier.Describe());
  }
}

bool Block::Release(CountingBarrier& barrier) {
  if (barrier.id == 0) barrier.expected = live_warps * kLanes;
  if (barrier.arrived < barrier.expected) return false;
  barrier.arrived = 0;
  barrier.Signal();
  return true;
}

void CheckGlobal(const void* address, size_t bytes, size_t alignment, bool writing) {
  const Memory& memory = ThisBlock().grid.memory;
  if (!memory.Holds(address, bytes, writing)) {
    Fail("out-of-bounds access to global memory: ", bytes, " bytes at ", memory.Describe(address));
  }
  if (reinterpret_cast<uintptr_t>(address) % alignment) {
    Fail("misaligned access to global memory: a multiple of ", alignment, " is needed at ", memory.Describe(address));
  }
}

}  // namespace simulator::cuda

// Kernels are compiled with -fsanitize=alignment, and this takes the place of the sanitizer's own library.
extern "C" __attribute__((visibility("default"))) void __ubsan_handle_type_mismatch_v1(void*, void* address) {
  simulator::Fail("misaligned access to global memory, at ",
                  simulator::cuda::ThisBlock().grid.memory.Describe(address));
}
