// The simulated Mac's settings and records. runtime.py declares the same struct.
#pragma once

#include <cstdint>
#include <string>

#include "core/memory.h"

namespace simulator::metal {

struct Machine {
  // Compiles a kernel. It writes to `answer` the path of a host library, or "!" and the compiler's errors.
  void (*compile)(const char* source, char* answer, size_t capacity);
  uint32_t seed;  // Decides the order in which SIMD groups run.
  uint64_t lanes, max_threads, threadgroup_bytes, max_buffer_bytes;
  bool guards;        // Whether XLA's buffers are replaced by guarded copies.
  bool other_layout;  // Whether a simdgroup_matrix has a lane layout that the kernels do not expect.
  bool idles;         // Whether command buffers complete without running.
  char failing[96];   // The selector of a method that fails, or empty.
};

extern Machine machine;

// The guarded buffers of the call that this thread is in, or null.
extern thread_local Memory* call_memory;

}  // namespace simulator::metal
