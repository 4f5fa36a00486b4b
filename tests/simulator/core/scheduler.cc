#include "core/scheduler.h"

#include <signal.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/backtrace.h"

namespace simulator {
namespace {

constexpr int kMeanTurnsPerDraw = 256;
// A loop may poll several things in turn, or give up after some tries, before it gets anywhere.
constexpr int kIdleRoundsForDeadlock = 64;
constexpr int kMostWaitsReported = 16;

}  // namespace

// Turns a crash in a fiber into a fault. Any other crash goes to whichever handler was there before.
struct CrashHandler {
  static inline struct sigaction previous[NSIG];

  static void Install() {
    // Not std::call_once: its instantiation is exported, so a second simulator would run the first one's.
    [[maybe_unused]] static const bool installed = [] {
      struct sigaction action = {};
      action.sa_sigaction = Handle;
      action.sa_flags = SA_SIGINFO;
      for (int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigaction(signal, &action, &previous[signal]);
      return true;
    }();
  }

  static void Handle(int signal, siginfo_t* info, void* context) {
    Scheduler* scheduler = Scheduler::current_;
    if (!scheduler || !scheduler->fiber_) {
      // That may be another simulator's, which needs the details and must leave this one in place.
      if (previous[signal].sa_flags & SA_SIGINFO) return previous[signal].sa_sigaction(signal, info, context);
      sigaction(signal, &previous[signal], nullptr);
      raise(signal);
      return;
    }
    scheduler->signal_ = signal;
    scheduler->bad_address_ = info->si_addr;
#ifdef __x86_64__
    const greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
    scheduler->bad_instruction_ = reinterpret_cast<void*>(registers[REG_RIP]);
    scheduler->fiber_->frame = reinterpret_cast<void*>(registers[REG_RBP]);
#else
    scheduler->fiber_->frame = nullptr;
#endif
    siglongjmp(scheduler->escape_, 1);
  }
};

void Event::Signal() {
  for (Warp* warp : waiting_) {
    for (uint32_t rest = warp->live; rest; rest &= rest - 1) {
      Fiber& fiber = warp->lanes[__builtin_ctz(rest)];
      if (fiber.event != this) continue;
      fiber.event = nullptr;
      warp->yielded |= 1u << fiber.lane;
    }
  }
  waiting_.clear();
}

Group::Group(uint32_t index, int threads)
    : index(index), fibers(threads), warps((threads + kLanes - 1) / kLanes), live_warps(warps.size()) {
  for (int i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    Warp& warp = warps[i / kLanes];
    fiber.warp = &warp, fiber.group = this, fiber.lane = i % kLanes, fiber.index = i;
    warp.lanes = &fibers[i - fiber.lane];
    warp.ready = warp.live |= 1u << fiber.lane;
  }
}

void Scheduler::Run(uint32_t groups, uint32_t resident,
                    const std::function<std::unique_ptr<Group>(uint32_t)>& make_group) {
  CrashHandler::Install();
  struct Scope {
    ~Scope() { current_ = nullptr; }
  } scope;
  current_ = this;
  if (sigsetjmp(escape_, 1)) {
    current_ = nullptr;
    throw std::runtime_error(DescribeFault());
  }
  for (uint32_t started = 0; started < groups || !groups_.empty();) {
    while (started < groups && groups_.size() < resident) Admit(make_group(started++));
    Warp* warp = Choose();
    if (!warp) {
      if (++idle_rounds_ > kIdleRoundsForDeadlock || !WakePollers()) throw std::runtime_error(DescribeDeadlock());
      continue;
    }
    warp->ready |= std::exchange(warp->yielded, 0);
    lanes_descend_ = warp->priority & 1;
    main_.SwitchTo(NextLane(*warp).continuation);
    fiber_ = nullptr;
    if (Group* group = warp->lanes->group; group->live_warps == 0) Retire(group);
  }
}

void Scheduler::Admit(std::unique_ptr<Group> group) {
  for (Fiber& fiber : group->fibers) fiber.continuation.Prepare(FiberMain, fiber.stack.bottom(), fiber.stack.top());
  for (Warp& warp : group->warps) warp.priority = random_();
  groups_.push_back(std::move(group));
}

void Scheduler::Retire(Group* group) {
  groups_.erase(std::find_if(groups_.begin(), groups_.end(), [&](const auto& other) { return other.get() == group; }));
}

Warp* Scheduler::Choose() {
  const bool draw = random_() % kMeanTurnsPerDraw == 0;
  Warp* best = nullptr;
  for (const auto& group : groups_) {
    for (Warp& warp : group->warps) {
      if (draw) warp.priority = random_();
      if ((warp.ready | warp.yielded) && (!best || warp.priority > best->priority)) best = &warp;
    }
  }
  return best;
}

bool Scheduler::WakePollers() {
  bool any = false;
  for (const auto& group : groups_) {
    for (Warp& warp : group->warps) {
      warp.ready |= warp.polling;
      any |= warp.polling != 0;
    }
  }
  return any;
}

Fiber& Scheduler::NextLane(Warp& warp) {
  const int lane = lanes_descend_ ? kLanes - 1 - __builtin_clz(warp.ready) : __builtin_ctz(warp.ready);
  warp.ready &= ~(1u << lane);
  return *(fiber_ = &warp.lanes[lane]);
}

void Scheduler::Suspend() {
  Fiber& self = *fiber_;
  self.frame = __builtin_frame_address(0);
  self.continuation.SwitchTo(self.warp->ready ? NextLane(*self.warp).continuation : main_);
}

void Scheduler::FiberMain() {
  Scheduler& self = Current();
  Fiber& fiber = *self.fiber_;
  Warp& warp = *fiber.warp;
  fiber.group->RunThread();
  warp.live &= ~(1u << fiber.lane);
  self.NoteProgress();
  if (warp.live == 0) {
    --fiber.group->live_warps;
    fiber.group->WarpExited();
  } else if (warp.met == warp.live) {  // The rest were waiting for this lane; one of them finishes the meeting.
    warp.ready |= warp.met & -warp.met;
    warp.met &= warp.met - 1;
    warp.meeting_reopened = true;
  }
  self.Suspend();
}

// Waits for the other lanes. Returns true in the lane that is to carry out the operation.
bool Scheduler::AwaitWarp(const char* name) {
  Warp& warp = *fiber_->warp;
  const uint32_t bit = 1u << fiber_->lane;
  if (warp.met && warp.meeting != name) {
    Fail(Text("divergence: this lane is at ", name, " while others of its warp are at ", warp.meeting));
  }
  warp.meeting = name;
  if ((warp.met | bit) != warp.live) {
    warp.met |= bit;
    Suspend();
    if (!std::exchange(warp.meeting_reopened, false)) return false;
  }
  for (uint32_t gone = ~warp.live; gone; gone &= gone - 1) warp.operands[__builtin_ctz(gone)] = nullptr;
  return true;
}

void Scheduler::Yield() {
  fiber_->warp->yielded |= 1u << fiber_->lane;
  Suspend();
}

void Scheduler::Wait(Event& event) {
  fiber_->event = &event;
  auto& waiting = event.waiting_;
  if (std::find(waiting.rbegin(), waiting.rend(), fiber_->warp) == waiting.rend()) waiting.push_back(fiber_->warp);
  Suspend();
}

bool Scheduler::Poll(Event& event) {
  Fiber& self = *fiber_;
  Warp& warp = *self.warp;
  warp.polling |= 1u << self.lane;
  Wait(event);
  warp.polling &= ~(1u << self.lane);
  warp.yielded &= ~(1u << self.lane);  // Set if the signal came after the poll had been given up.
  if (!std::exchange(self.event, nullptr)) return true;
  // The event may outlive this warp, so the last of its lanes to give up takes it off the list.
  for (uint32_t rest = warp.live; rest; rest &= rest - 1) {
    if (warp.lanes[__builtin_ctz(rest)].event == &event) return false;
  }
  event.waiting_.erase(std::find(event.waiting_.begin(), event.waiting_.end(), &warp));
  return false;
}

void Scheduler::Fail(const std::string& cause) {
  cause_ = cause;
  fiber_->frame = __builtin_frame_address(0);
  siglongjmp(escape_, 1);
}

std::string Scheduler::DescribeFault() const {
  std::string cause = cause_;
  if (signal_ == SIGFPE) {
    cause = "integer division by zero";
  } else if (signal_ == SIGILL) {
    cause = "undefined behaviour, which the compiler turned into an illegal instruction";
  } else if (signal_) {
    cause = "out-of-bounds access to global memory, at " + memory_.Describe(bad_address_);
  }
  return Text("block ", fiber_->group->index, ", thread ", fiber_->index, ": ", cause,
              Backtrace(kernel_, bad_instruction_, fiber_->frame, fiber_->stack));
}

std::string Scheduler::DescribeDeadlock() const {
  const auto waits_for = [](const Fiber& fiber) -> std::string {
    if (!(fiber.warp->live >> fiber.lane & 1)) return "";
    return fiber.event ? fiber.event->Describe() : Text("the rest of the warp, at ", fiber.warp->meeting);
  };
  std::string report = "deadlock";
  int reported = 0;
  for (const auto& group : groups_) {
    const std::vector<Fiber>& fibers = group->fibers;
    for (size_t first = 0, end = 0; first < fibers.size(); first = end) {
      const std::string what = waits_for(fibers[first]);
      while (end < fibers.size() && waits_for(fibers[end]) == what) ++end;
      if (what.empty()) continue;
      if (++reported > kMostWaitsReported) return report + "\n  and more";
      report +=
          Text("\n  block ", group->index, ", ",
               end - first == 1 ? Text("thread ", first, " waits") : Text("threads ", first, " to ", end - 1, " wait"),
               " for ", what, Backtrace(kernel_, nullptr, fibers[first].frame, fibers[first].stack));
    }
  }
  return report;
}

}  // namespace simulator
