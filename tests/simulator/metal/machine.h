// The simulated Mac's settings and records. runtime.py declares the same struct.
#pragma once

#include <cstdint>
#include <string>

#include "core/memory.h"

namespace simulator::metal {

struct Machine {
  // Returns the path of a host library, or "!" and the compiler's complaint.
  void (*compile)(const char* source, char* answer, size_t room);
  uint32_t seed;
  uint64_t lanes, most_threads, threadgroup_bytes, longest_buffer;
  bool guards;        // Whether XLA's buffers are replaced by guarded copies.
  bool other_layout;  // Of a simdgroup_matrix's lanes.
  bool idles;         // Command buffers complete without running.
  char failing[96];   // A method that returns nil.
};

extern Machine machine;

// The guarded buffers of the call that this thread is in, or null.
extern thread_local Memory* call_memory;

}  // namespace simulator::metal
