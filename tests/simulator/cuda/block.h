// The state of a running grid, of its CTAs (thread blocks) and of their threads.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "core/scheduler.h"
#include "cuda/instructions.h"
#include "cuda/shared_memory.h"

namespace simulator::cuda {

// What a TMA or bulk operation moves, in pieces of one chunk of shared memory each.
struct Transfer {
  struct Piece {
    u32 shared;
    u32 bytes;  // The bytes that are in bounds. A load fills the rest of the chunk with zeros.
    char* global;
  };
  std::vector<Piece> pieces;
};

struct Store : Transfer {
  bool add;
  uint64_t issued_at;
  bool committed = false;
  std::vector<char> data;  // Empty until shared memory has been read.

  void Read(SharedMemory& shared);
  void Write() const;
};

struct Copy {
  u32 to, bytes;
  const void* from;  // Null if the copy writes zeros.
  int group;
};

struct PendingWgmma {
  WgmmaOperands operands;
  u32 a_at_issue[4];
  uint64_t issued_at;
  int group;
};

struct Thread {
  std::vector<u32> unfenced;  // Chunks of shared memory written since the last fence.
  std::vector<Copy> copies;
  std::vector<Store> stores;
  std::vector<PendingWgmma> wgmmas;
  int copy_groups = 0, wgmma_groups = 0;
  // The registers of operand A that the last wgmma wait found changed, and what they held then.
  std::vector<std::pair<const u32*, u32>> changed_registers;
  std::pair<const u32*, u32> last_acquired = {};
};

struct CountingBarrier : Event {
  int id = 0, arrived = 0, expected = 0;
  std::string Describe() const override;
};

struct MBarrier : Event {
  u32 address = 0, phase = 0;
  int arrivals = 0, missing_arrivals = 0, missing_bytes = 0;
  std::vector<Transfer> loads;  // The loads in flight.
  std::string Describe() const override;
};

struct RegisterPool : Event {
  int spare = 0;              // Free registers per lane.
  std::vector<int> allotted;  // Registers per lane, for each warp.
  std::string Describe() const override;
};

struct Counter : Event {
  const Memory* memory;
  const u32* address;
  std::string Describe() const override;
};

// The attributes that KERNEL gives an entry point.
struct Function {
  void (*entry)(const void* params);
  int max_threads, min_blocks_per_sm;
};

struct Grid {
  const Function& function;
  const Memory& memory;
  const void* params;
  u32 blocks, threads, shared_bytes;
  std::map<const u32*, Counter> counters = {};
  std::vector<Store> unwritten = {};  // Stores whose threads exited without waiting for them.

  // Throws std::runtime_error at a fault.
  void Run(int sm_count, uint32_t seed);
};

class Block : public Group {
 public:
  Block(Grid& grid, u32 index);
  void RunThread() override;
  void WarpExited() override;
  // Ends the barrier's round if all have come.
  bool Release(CountingBarrier& barrier);

  Grid& grid;
  SharedMemory shared;
  std::vector<Thread> threads;
  std::array<CountingBarrier, 16> barriers;
  std::map<u32, MBarrier> mbarriers;
  RegisterPool registers;
};

inline Fiber& ThisFiber() { return Scheduler::Current().fiber(); }
inline Block& ThisBlock() { return static_cast<Block&>(*ThisFiber().group); }
inline Thread& ThisThread() { return ThisBlock().threads[ThisFiber().index]; }

template <typename Operands, typename Operation>
void MeetWholeWarp(const char* name, Operands& operands, Operation operation) {
  Scheduler::Current().Meet(name, operands, [&](Operands* const* lanes) {
    if (~ThisFiber().warp->live) Fail(name, " needs all 32 lanes, but some have exited");
    operation(lanes);
  });
}

// Fails the kernel unless the bytes lie in one buffer.
void CheckGlobal(const void* address, size_t bytes, size_t alignment, bool writing);
// Starts a load that ends when someone waits for the mbarrier at `barrier`.
void StartLoad(Transfer load, u32 barrier);

}  // namespace simulator::cuda
