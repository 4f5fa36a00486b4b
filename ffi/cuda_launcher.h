// Runs plans on CUDA streams. Knows nothing of attention or of XLA.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "cuda_driver.h"
#include "plan.h"

namespace jaxattn::cuda {

// Device memory for aligned copies of one call's operands. XLA may hand a custom call a slice of a larger array in
// place, at any offset, while TMA and vector loads need 16 bytes' alignment. Only such an operand gets memory here. It
// is kept until the program goes, because a captured graph refers to it.
class AlignedCopies {
 public:
  ~AlignedCopies();

 private:
  friend class Launcher;

  const Driver* driver_ = nullptr;
  std::mutex mutex_;                                   // Held from a copy until the kernels that read it are enqueued.
  std::map<std::pair<Handle, size_t>, void*> memory_;  // By context and operand.
};

// Safe to share between threads and devices. Failures are thrown as std::exception.
class Launcher {
 public:
  explicit Launcher(const Driver& driver) : driver_(driver) {}

  // Loads the plan's kernels into the stream's context, if they are not there yet.
  void Load(const Plan& plan, Handle stream);

  // Enqueues the plan on buffers of which the first `operands` are only read. It never waits for the device, and can
  // be captured in a graph. It refuses a result that is not aligned, or that overlaps another buffer.
  void Run(const Plan& plan, std::vector<Buffer> buffers, size_t operands, AlignedCopies& copies, Handle stream);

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
  void* AlignedCopy(AlignedCopies& copies, size_t operand, Buffer buffer, Handle stream);
  void Enqueue(Context& context, const Launch& launch, const std::vector<Buffer>& buffers, Handle stream);
  void EncodeTensorMap(const TensorMapSlot& slot, void* address, void* map) const;
  void Check(Result result, const char* call) const;

  const Driver driver_;
  std::mutex mutex_;
  std::map<unsigned long long, Context> contexts_;  // By id: a destroyed context's handle may be used again.
};

}  // namespace jaxattn::cuda
