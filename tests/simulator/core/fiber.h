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

// A fiber's stack. It comes from a pool, because mapping is slow. A kernel's frames are small and never recursive, so
// there is no guard page.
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
