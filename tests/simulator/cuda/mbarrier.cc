// mbarriers, and the loads that end on them. A load lands only when a thread would otherwise have to wait for it.
#include <cstring>

#include "cuda/block.h"

namespace simulator::cuda {
namespace {

constexpr int kMostPerPhase = (1 << 20) - 1;  // The limit on both arrivals and bytes.

MBarrier& MBarrierAt(u32 address) {
  auto& barriers = ThisBlock().mbarriers;
  const auto found = barriers.find(address);
  if (found == barriers.end()) Fail("no mbarrier has been initialised at offset ", int(address - kSharedBase));
  // Its state lives elsewhere, and its bytes hold their own address so that damage to them shows.
  if (*static_cast<const u64*>(SharedForLoad(address, 8, 8)) != address) {
    Fail("the mbarrier at offset ", address - kSharedBase, " has been overwritten");
  }
  return found->second;
}

void EndPhaseIfDue(MBarrier& barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  ++barrier.phase;
  barrier.missing_arrivals = barrier.arrivals;
  barrier.Signal();
  Scheduler::Current().NoteProgress();
}

// Lands loads for as long as they are all that the phase lacks.
void LandLoads(MBarrier& barrier) {
  SharedMemory& shared = ThisBlock().shared;
  while (barrier.missing_arrivals == 0 && !barrier.loads.empty()) {
    for (const Transfer::Piece& piece : barrier.loads.front().pieces) {
      char* to = shared.EndFill(piece.shared, kChunkBytes, false);
      std::memset(to, 0, kChunkBytes);
      if (piece.bytes) std::memcpy(to, piece.global, piece.bytes);
      barrier.missing_bytes -= kChunkBytes;
    }
    barrier.loads.erase(barrier.loads.begin());
    EndPhaseIfDue(barrier);
  }
}

}  // namespace

std::string MBarrier::Describe() const {
  return Text("the mbarrier at offset ", address - kSharedBase, ", whose phase ", phase, " lacks ", missing_arrivals,
              " of ", arrivals, " arrivals and ", missing_bytes, " bytes");
}

void BarrierInit(u32 address, int arrivals) noexcept {
  if (arrivals < 1 || arrivals > kMostPerPhase) Fail("an mbarrier cannot count ", arrivals, " arrivals");
  *static_cast<u64*>(SharedForStore(address, 8, 8)) = address;
  MBarrier& barrier = ThisBlock().mbarriers[address];
  barrier.address = address;
  barrier.arrivals = barrier.missing_arrivals = arrivals;
  barrier.phase = barrier.missing_bytes = 0;
}

void BarrierArrive(u32 address, int expected_bytes, bool active) noexcept {
  if (active) {
    if (expected_bytes < 0 || expected_bytes > kMostPerPhase)
      Fail("an mbarrier cannot expect ", expected_bytes, " bytes");
    MBarrier& barrier = MBarrierAt(address);
    LandLoads(barrier);
    if (barrier.missing_arrivals == 0) Fail("one arrival too many at ", barrier.Describe());
    barrier.missing_bytes += expected_bytes;
    --barrier.missing_arrivals;
    EndPhaseIfDue(barrier);
    if (!barrier.loads.empty()) barrier.Signal();
  }
  // Idle lanes stop too, so that a released warp can get ahead of the whole warp.
  Scheduler::Current().Yield();
}

bool BarrierTryWait(u32 address, u32 parity) noexcept {
  if (parity > 1) Fail("an mbarrier's parity is 0 or 1, not ", parity);
  MBarrier& barrier = MBarrierAt(address);
  const auto ended = [&] { return barrier.phase % 2 != parity; };
  do {
    if (!ended()) LandLoads(barrier);
  } while (!ended() && Scheduler::Current().Poll(barrier));
  return ended();
}

void StartLoad(Transfer load, u32 address) {
  MBarrier& barrier = MBarrierAt(address);
  for (const Transfer::Piece& piece : load.pieces) ThisBlock().shared.BeginFill(piece.shared, kChunkBytes);
  barrier.loads.push_back(std::move(load));
  barrier.Signal();
}

}  // namespace simulator::cuda
