// Runs plans on CUDA streams. Knows nothing of attention or of XLA.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "cuda_driver.h"
#include "plan.h"

namespace jaxattn::cuda {

// Safe to share between threads and devices. Failures are thrown as std::exception.
class Launcher {
 public:
  explicit Launcher(const Driver& driver) : driver_(driver) {}

  // Loads the plan's kernels into the stream's context, if they are not there yet.
  void Load(const Plan& plan, Handle stream);

  // Enqueues the plan. It neither allocates on the device nor waits for it, so it can be captured in a graph.
  void Run(const Plan& plan, const std::vector<Buffer>& buffers, Handle stream);

 private:
  // Loading a module can wait for kernels on its device, and those for a collective's peers on other devices.
  // So each context has a lock of its own.
  struct Context {
    std::mutex mutex;
    int sm_count = 0;
    std::map<std::string, Handle, std::less<>> functions;  // By digest.
  };

  template <typename Body>
  void InContextOf(Handle stream, Body body);
  Context& Find(Handle context);
  Handle Function(Context& context, const Launch& launch);
  void Enqueue(Context& context, const Launch& launch, const std::vector<Buffer>& buffers, Handle stream);
  void EncodeTensorMap(const TensorMapSlot& slot, void* address, void* map) const;
  void Check(Result result, const char* call) const;

  const Driver driver_;
  std::mutex mutex_;
  std::map<unsigned long long, Context> contexts_;  // By id: a destroyed context's handle may be used again.
};

}  // namespace jaxattn::cuda
