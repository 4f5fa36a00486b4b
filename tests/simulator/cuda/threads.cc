// Thread indices, operations of a warp, counting barriers, register reallocation and counters in global memory.
#include <utility>

#include "cuda/block.h"

namespace simulator::cuda {
namespace {

int WarpIndex() { return ThisFiber().index / kLanes; }

// The hardware counts whole warps.
void ArriveAtBarrier(CountingBarrier& barrier, int threads, bool wait) {
  struct Lane {
    const CountingBarrier* barrier;
    bool released;
  } lane{&barrier, false};
  Scheduler& scheduler = Scheduler::Current();
  scheduler.Meet("a barrier", lane, [&](Lane* const* lanes) {
    if (barrier.id && barrier.arrived && barrier.expected != threads) {
      Fail("counts ", threads, " threads at ", barrier.Describe());
    }
    barrier.expected = threads;
    barrier.arrived += kLanes;
    const bool released = ThisBlock().Release(barrier);
    for (int l = 0; l < kLanes; ++l) {
      if (!lanes[l]) continue;
      if (lanes[l]->barrier != &barrier) Fail("divergence: the lanes of a warp name different barriers");
      lanes[l]->released = released;
    }
  });
  // No other warp runs before all lanes of this one are past the next line, so none of them can miss the signal.
  wait && !lane.released ? scheduler.Wait(barrier) : scheduler.Yield();
}

Counter& CounterAt(const u32* address) {
  Grid& grid = ThisBlock().grid;
  Counter& counter = grid.counters[address];
  counter.memory = &grid.memory, counter.address = address;
  return counter;
}

}  // namespace

std::string CountingBarrier::Describe() const {
  return Text(id ? Text("named barrier ", id) : "sync_block", ", where ", arrived, " of ", expected, " have arrived");
}

std::string RegisterPool::Describe() const {
  return Text("registers: the budget exceeds the file, of which ", spare, " a lane are free");
}

std::string Counter::Describe() const {
  return Text("a change from ", *address, " in the counter at ", memory->Describe(address));
}

int ThreadIndex() noexcept { return ThisFiber().index; }
u32 BlockIndex() noexcept { return ThisBlock().index; }
u32 BlockCount() noexcept { return ThisBlock().grid.blocks; }

void SyncWarp() noexcept {
  char nothing;
  Scheduler::Current().Meet("sync_warp", nothing, [](char* const*) {});
}

void SyncBlock() noexcept { ArriveAtBarrier(ThisBlock().barriers[0], 0, true); }

void NamedBarrier(int id, int threads, bool wait) noexcept {
  if (id < 1 || id > 15 || threads < kLanes || threads % kLanes) {
    Fail("a named barrier needs an id from 1 to 15 and whole warps, not id ", id, " and ", threads, " threads");
  }
  ArriveAtBarrier(ThisBlock().barriers[id], threads, wait);
}

u64 Shuffle(u64 value, int from_lane) noexcept {
  struct Lane {
    u64 value, result;
    int from;
  } lane{value, 0, from_lane & (kLanes - 1)};
  Scheduler::Current().Meet("a shuffle", lane, [](Lane* const* lanes) {
    for (int l = 0; l < kLanes; ++l) {
      if (lanes[l]) lanes[l]->result = lanes[lanes[l]->from] ? lanes[lanes[l]->from]->value : ~0ull;
    }
  });
  return lane.result;
}

u32 Ballot(bool vote) noexcept {
  u32 lane = vote;
  Scheduler::Current().Meet("a vote", lane, [](u32* const* lanes) {
    u32 votes = 0;
    for (int l = 0; l < kLanes; ++l) votes |= lanes[l] ? *lanes[l] << l : 0;
    for (int l = 0; l < kLanes; ++l) {
      if (lanes[l]) *lanes[l] = votes;
    }
  });
  return lane;
}

bool ElectOne() noexcept { return ThisFiber().lane == __builtin_ctz(Ballot(true)); }

void SetRegisters(int registers, bool grow) noexcept {
  SyncWarp();
  if (ThisFiber().lane == 0) {
    RegisterPool& pool = ThisBlock().registers;
    const int more = registers - pool.allotted[WarpIndex()];
    if (grow ? more < 0 : more > 0) {
      Fail("cannot ", grow ? "grow" : "shrink", " from ", registers - more, " to ", registers, " registers");
    }
    while (pool.spare < more) Scheduler::Current().Wait(pool);
    pool.spare -= more;
    pool.allotted[WarpIndex()] = registers;
    pool.Signal();
  }
  SyncWarp();
}

u32 FetchIncrement(u32* counter) noexcept {
  CheckGlobal(counter, sizeof *counter, sizeof *counter, true);
  const u32 before = (*counter)++;
  CounterAt(counter).Signal();
  Scheduler::Current().Yield();
  return before;
}

u32 LoadAcquire(const u32* counter) noexcept {
  CheckGlobal(counter, sizeof *counter, sizeof *counter, false);
  auto& last = ThisThread().last_acquired;
  // A thread that is about to read the same value again is probably spinning. If not, it only runs later.
  last == std::pair(counter, *counter) ? void(Scheduler::Current().Poll(CounterAt(counter)))
                                       : Scheduler::Current().Yield();
  if (last.first == counter && last.second != *counter) Scheduler::Current().NoteProgress();
  last = {counter, *counter};
  return *counter;
}

void Trap() noexcept { Fail("trap"); }

}  // namespace simulator::cuda
