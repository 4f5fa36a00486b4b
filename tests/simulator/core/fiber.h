// Stacks, and switching between them.
#pragma once

#include <cstddef>

#if !defined(__x86_64__) || defined(SIMULATOR_PORTABLE_SWITCH)
#define SIMULATOR_UCONTEXT
#include <ucontext.h>
#endif

namespace simulator {

// Where a suspended computation goes on.
class Continuation {
 public:
  // `entry` must not return.
  void Prepare(void (*entry)(), char* bottom, char* top);
  // Suspends the caller into this object.
  void SwitchTo(Continuation& next);

 private:
#ifdef SIMULATOR_UCONTEXT
  ucontext_t context_;
#else
  void* stack_pointer_;
#endif
};

// Has a guard page below it. Mapping is slow, so stacks come from a pool.
class Stack {
 public:
  Stack();
  ~Stack();
  Stack(const Stack&) = delete;

  char* bottom() const { return bottom_; }
  char* top() const;

 private:
  char* bottom_;
};

}  // namespace simulator
