#include "core/fiber.h"

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <vector>

#include "core/memory.h"

namespace simulator {

#ifdef SIMULATOR_UCONTEXT

void Continuation::Prepare(void (*entry)(), char* bottom, char* top) {
  getcontext(&context_);
  context_.uc_stack.ss_sp = bottom;
  context_.uc_stack.ss_size = top - bottom;
  makecontext(&context_, entry, 0);
}

void Continuation::SwitchTo(Continuation& next) { swapcontext(&context_, &next.context_); }

#else

// swapcontext makes a system call for the signal mask. This saves only what the calling convention asks for.
extern "C" __attribute__((visibility("hidden"))) void SwitchStacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl SwitchStacks
SwitchStacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

void Continuation::Prepare(void (*entry)(), char*, char* top) {
  void** frame = reinterpret_cast<void**>(top) - 8;  // Six registers, where to go, and `entry`'s return address.
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(entry);
  stack_pointer_ = frame;
}

void Continuation::SwitchTo(Continuation& next) { SwitchStacks(&stack_pointer_, next.stack_pointer_); }

#endif

namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kStacksPerMapping = 128;  // A process may have only so many mappings.

struct StackPool {
  std::mutex mutex;
  std::vector<char*> spare;
};
StackPool& stack_pool = *new StackPool;  // Never destroyed: XLA's threads may outlive static destructors.

}  // namespace

Stack::Stack() {
  const std::lock_guard lock(stack_pool.mutex);
  if (stack_pool.spare.empty()) {
    char* stacks = MapBetweenGuards(kStacksPerMapping * kStackBytes, kStackBytes);
    for (size_t i = 0; i < kStacksPerMapping; ++i) stack_pool.spare.push_back(stacks + i * kStackBytes);
  }
  bottom_ = stack_pool.spare.back();
  stack_pool.spare.pop_back();
}

Stack::~Stack() {
  const std::lock_guard lock(stack_pool.mutex);
  stack_pool.spare.push_back(bottom_);
}

// The tops are staggered, or the busy ends of all stacks would compete for the same few sets of the cache.
char* Stack::top() const {
  return bottom_ + kStackBytes - reinterpret_cast<uintptr_t>(bottom_) / kStackBytes % 61 * 64;
}

}  // namespace simulator
