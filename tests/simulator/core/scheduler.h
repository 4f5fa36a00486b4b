// Runs a grid with one fiber for each thread, all on the caller's thread. It serves both CUDA and Metal.
//
// Of the warps that can run, the one of highest priority does, so warps get as far ahead of each other as their
// barriers allow. Priorities are random, from a seed, and are drawn again now and then. Within a warp, one lane at a
// time runs until it must wait.
#pragma once

#include <setjmp.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "core/fiber.h"
#include "core/memory.h"
#include "core/text.h"

namespace simulator {

constexpr int kLanes = 32;

struct Warp;
class Group;

// Something that threads wait for.
class Event {
 public:
  virtual ~Event() = default;
  virtual std::string Describe() const = 0;
  // Wakes all who wait.
  void Signal();

 private:
  friend class Scheduler;
  std::vector<Warp*> waiting_;
};

struct Fiber {
  Continuation continuation;
  Stack stack;
  Warp* warp;
  Group* group;
  int lane, index;               // Its position in its warp, and in its group.
  const Event* event = nullptr;  // What it waits for, unless that is its own warp.
  const void* frame = nullptr;   // Where it was suspended.
};

// A warp, which Metal calls a SIMD group. The masks have a bit for each lane.
struct Warp {
  Fiber* lanes;
  uint32_t live = 0, ready = 0, yielded = 0, polling = 0, met = 0;
  uint32_t priority = 0;
  const char* meeting = nullptr;  // The operation at which the lanes in `met` wait for the rest.
  bool meeting_reopened = false;
  void* operands[kLanes];
};

// A CTA, which Metal calls a threadgroup.
class Group {
 public:
  Group(uint32_t index, int threads);
  virtual ~Group() = default;

  // The body of each thread.
  virtual void RunThread() = 0;
  // The last thread of a warp to exit calls this.
  virtual void WarpExited() = 0;

  const uint32_t index;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  int live_warps;
};

class Scheduler {
 public:
  // `kernel` is any address in the kernel's code.
  Scheduler(const Memory& memory, const void* kernel, uint32_t seed)
      : memory_(memory), kernel_(kernel), random_(seed) {}

  // Starts groups in order, `resident` at a time. Throws std::runtime_error at a fault or deadlock.
  void Run(uint32_t groups, uint32_t resident, const std::function<std::unique_ptr<Group>(uint32_t)>& make_group);

  // Only the running fiber may call the functions below.
  static Scheduler& Current() { return *current_; }
  Fiber& fiber() const { return *fiber_; }

  // Ends the run. Nothing on any fiber's stack is destroyed.
  [[noreturn]] void Fail(const std::string& cause);
  // Lets other warps run, once the other lanes of this one have also stopped.
  void Yield();
  void Wait(Event& event);
  // A wait that gives up, and returns false, when nothing else can run. It stands for one turn of a spinning loop.
  bool Poll(Event& event);
  // Says that a spinning loop has ended, which shows that the grid is not stuck.
  void NoteProgress() { idle_rounds_ = 0; }

  // An operation of the whole warp; `name` identifies it by address. The last lane to come calls `operation` with
  // every lane's operands, null for lanes that have exited.
  template <typename Operands, typename Operation>
  void Meet(const char* name, Operands& operands, Operation operation) {
    Warp& warp = *fiber_->warp;
    warp.operands[fiber_->lane] = &operands;
    if (!AwaitWarp(name)) return;
    operation(reinterpret_cast<Operands* const*>(warp.operands));
    warp.ready |= warp.met;
    warp.met = 0;
  }

 private:
  friend struct CrashHandler;

  static void FiberMain();
  void Admit(std::unique_ptr<Group> group);
  void Retire(Group* group);
  Warp* Choose();
  bool WakePollers();
  Fiber& NextLane(Warp& warp);
  void Suspend();
  bool AwaitWarp(const char* name);
  std::string DescribeFault() const;
  std::string DescribeDeadlock() const;

  static inline thread_local Scheduler* current_ = nullptr;

  const Memory& memory_;
  const void* const kernel_;
  std::mt19937 random_;
  std::vector<std::unique_ptr<Group>> groups_;
  Continuation main_;
  Fiber* fiber_ = nullptr;
  bool lanes_descend_ = false;
  int idle_rounds_ = 0;

  sigjmp_buf escape_;
  std::string cause_;
  int signal_ = 0;
  const void *bad_address_ = nullptr, *bad_instruction_ = nullptr;
};

template <typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void Fail(Parts... parts) {
  Scheduler::Current().Fail(Text(parts...));
}

}  // namespace simulator
