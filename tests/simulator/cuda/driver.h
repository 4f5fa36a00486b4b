// A fake CUDA driver, for the product's launcher to run on.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/memory.h"
#include "cuda_driver.h"

namespace simulator::cuda {

// A context on a device of its own.
struct Context {
  unsigned long long id;
  int arch, sm_count, shared_bytes;
};

// Work on a stream is done at once, by the thread that enqueues it.
struct Stream {
  Context* context;
  uint32_t seed;  // The seed of the order in which warps run.
  Memory memory = {};
  std::string fault = {};  // Why the last launch failed.
};

// What stands for a cubin: a line of text that names the host library, and the GPU that it was lowered for.
struct Image {
  int arch, sm_count, shared_bytes;
  uint32_t seed;
  std::string library;

  static Image Parse(std::string_view text);
};

// The calling thread's view of the driver.
struct DriverThread {
  std::vector<Context*> contexts;  // The last is current.
  std::string calls;               // A line for each call, with its most telling arguments.
  std::string failing_call;        // The name of a call that is to fail.
  Stream* stream = nullptr;        // It owns what the thread allocates.
  int capture_mode = 0;
};
DriverThread& ThisDriverThread();

jaxattn::cuda::Driver FakeDriver();

}  // namespace simulator::cuda
