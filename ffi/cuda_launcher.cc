#include "cuda_launcher.h"

#include <algorithm>
#include <cstring>

#define CHECKED(call, ...) Check(driver_.call(__VA_ARGS__), #call)

namespace jaxattn::cuda {
namespace {

// CUtensorMapDataType. Tiles are only copied, so an unsigned integer of the right size serves every dtype.
int TensorMapType(uint64_t element_bytes) {
  switch (element_bytes) {
    case 1:
      return 0;
    case 2:
      return 1;
    case 4:
      return 2;
    case 8:
      return 4;
  }
  throw std::invalid_argument("malformed launch plan: a tensor map's elements are not 1, 2, 4 or 8 bytes");
}

// CUtensorMapSwizzle.
int TensorMapSwizzle(uint64_t swizzle_bytes) {
  switch (swizzle_bytes) {
    case 0:
      return 0;
    case 32:
      return 1;
    case 64:
      return 2;
    case 128:
      return 3;
  }
  throw std::invalid_argument("malformed launch plan: a tensor map's swizzle is not 0, 32, 64 or 128 bytes");
}

constexpr uintptr_t kAlignment = 16;

uintptr_t Begin(const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.address); }
bool IsAligned(const Buffer& buffer) { return buffer.bytes == 0 || Begin(buffer) % kAlignment == 0; }

// Refuses a result that overlaps another buffer or is not aligned: a kernel would corrupt its own input, or end the
// process's work on the GPU.
void CheckResults(const std::vector<Buffer>& buffers, size_t operands) {
  const auto name = [&](size_t i) {
    return i < operands ? "operand " + std::to_string(i) : "result " + std::to_string(i - operands);
  };
  const auto refuse = [](const std::string& cause) {
    throw std::invalid_argument(cause + "; XLA has fused the call with a write into a larger array. Export the " +
                                "program again, or pass the call's results through jax.lax.optimization_barrier");
  };
  for (size_t i = operands; i < buffers.size(); ++i) {
    const Buffer& result = buffers[i];
    if (!IsAligned(result)) refuse(name(i) + " is not aligned to " + std::to_string(kAlignment) + " bytes");
    for (size_t j = 0; j < i; ++j) {
      const uintptr_t end = std::min(Begin(result) + result.bytes, Begin(buffers[j]) + buffers[j].bytes);
      if (std::max(Begin(result), Begin(buffers[j])) < end) refuse(name(i) + " overlaps " + name(j));
    }
  }
}

}  // namespace

AlignedCopies::~AlignedCopies() {
  // A failure here means that the context is gone, and its memory with it.
  for (const auto& [place, address] : memory_) {
    Handle context = place.first;
    if (driver_->cuCtxPushCurrent_v2(context) != 0) continue;
    driver_->cuMemFree_v2(address);
    driver_->cuCtxPopCurrent_v2(&context);
  }
}

void Launcher::Check(Result result, const char* call) const {
  if (result == 0) return;
  const char* name = nullptr;
  const bool named = driver_.cuGetErrorName(result, &name) == 0 && name;
  throw std::runtime_error(std::string(call) + " failed with " + (named ? name : "error " + std::to_string(result)) +
                           (result == kNoBinaryForGpu ? ": the program was lowered for another kind of GPU" : ""));
}

template <typename Body>
void Launcher::InContextOf(Handle stream, Body body) {
  Handle context, current;
  CHECKED(cuStreamGetCtx, stream, &context);
  CHECKED(cuCtxGetCurrent, &current);
  if (current == context) return body(Find(context));
  CHECKED(cuCtxPushCurrent_v2, context);
  try {
    body(Find(context));
  } catch (...) {
    driver_.cuCtxPopCurrent_v2(&current);  // The first failure is the one to report.
    throw;
  }
  CHECKED(cuCtxPopCurrent_v2, &current);
}

Launcher::Context& Launcher::Find(Handle handle) {
  unsigned long long id;
  CHECKED(cuCtxGetId, handle, &id);
  const std::lock_guard lock(mutex_);
  Context& context = contexts_[id];
  if (context.sm_count == 0) {
    int device;
    CHECKED(cuCtxGetDevice, &device);
    CHECKED(cuDeviceGetAttribute, &context.sm_count, kMultiprocessorCount, device);
  }
  return context;
}

Handle Launcher::Function(Context& context, const Launch& launch) {
  const std::lock_guard lock(context.mutex);
  if (const auto found = context.functions.find(launch.digest); found != context.functions.end()) return found->second;
  Handle module, function;
  Result loaded = kNoBinaryForGpu;
  for (const std::string_view cubin : Cubins(launch.image)) {
    const std::string copy(cubin);  // The driver needs it aligned, which an attribute's bytes are not.
    loaded = driver_.cuModuleLoadData(&module, copy.c_str());
    if (loaded != kNoBinaryForGpu) break;
  }
  Check(loaded, "cuModuleLoadData");
  try {
    CHECKED(cuModuleGetFunction, &function, module, std::string(launch.name).c_str());
    CHECKED(cuFuncSetAttribute, function, kMaxDynamicSharedBytes, static_cast<int>(launch.shared_bytes));
  } catch (...) {
    driver_.cuModuleUnload(module);
    throw;
  }
  // Never unloaded: a captured graph may refer to the function for as long as the process lives.
  context.functions.emplace(launch.digest, function);
  return function;
}

void Launcher::EncodeTensorMap(const TensorMapSlot& slot, void* address, void* map) const {
  constexpr int kNoInterleave = 0, kPromote128Bytes = 2, kFillWithZeros = 0;
  constexpr uint32_t kEveryElement[kMaxRank] = {1, 1, 1, 1, 1};
  TensorMapSlot full = slot;
  if (slot.origin_bytes) {
    full.sizes[full.rank] = (1ull << 30) + 1;
    full.strides_bytes[full.rank - 1] = (1ull << 35) - (slot.origin_bytes >> 30);
    full.box[full.rank++] = 1;
  }
  uint32_t box[kMaxRank];
  std::copy(full.box, full.box + kMaxRank, box);
  CHECKED(cuTensorMapEncodeTiled, map, TensorMapType(full.element_bytes), full.rank, address, full.sizes,
          full.strides_bytes, box, kEveryElement, kNoInterleave, TensorMapSwizzle(full.swizzle_bytes), kPromote128Bytes,
          kFillWithZeros);
}

void* Launcher::AlignedCopy(AlignedCopies& copies, size_t operand, Buffer buffer, Handle stream) {
  std::pair<Handle, size_t> place = {nullptr, operand};
  CHECKED(cuCtxGetCurrent, &place.first);
  if (!copies.memory_.count(place)) {
    int mode = kRelaxedCapture;  // In any other mode, a thread that is capturing a graph may not allocate.
    void* address;
    CHECKED(cuThreadExchangeStreamCaptureMode, &mode);
    const Result allocated = driver_.cuMemAlloc_v2(&address, buffer.bytes);
    copies.driver_ = &driver_;
    if (allocated == 0) copies.memory_[place] = address;
    CHECKED(cuThreadExchangeStreamCaptureMode, &mode);
    if (allocated != 0) {
      throw std::runtime_error("operand " + std::to_string(operand) + " is a slice that is not aligned to " +
                               std::to_string(kAlignment) + " bytes, and there is no memory for a copy of its " +
                               std::to_string(buffer.bytes) + " bytes; start the slice at a multiple of " +
                               std::to_string(kAlignment) + " bytes, or pass it through jax.lax.optimization_barrier");
    }
  }
  CHECKED(cuMemcpyDtoDAsync_v2, copies.memory_[place], buffer.address, buffer.bytes, stream);
  return copies.memory_[place];
}

void Launcher::Enqueue(Context& context, const Launch& launch, const std::vector<Buffer>& buffers, Handle stream) {
  alignas(128) char params[kMaxParamBytes];
  std::memcpy(params, launch.params.data(), launch.params.size());
  for (const PointerSlot& slot : launch.pointers) {
    std::memcpy(params + slot.offset, &buffers[slot.buffer].address, sizeof(void*));
  }
  for (const TensorMapSlot& slot : launch.tensor_maps) {
    EncodeTensorMap(slot, buffers[slot.buffer].address, params + slot.offset);
  }
  const uint64_t resident = launch.blocks_per_sm * context.sm_count;
  const uint64_t blocks = resident ? std::min(launch.blocks, resident) : launch.blocks;
  void* arguments[] = {params};
  CHECKED(cuLaunchKernel, Function(context, launch), blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream,
          arguments, nullptr);
}

void Launcher::Load(const Plan& plan, Handle stream) {
  InContextOf(stream, [&](Context& context) {
    for (const auto& step : plan.steps) {
      if (const Launch* launch = std::get_if<Launch>(&step)) Function(context, *launch);
    }
  });
}

void Launcher::Run(const Plan& plan, std::vector<Buffer> buffers, size_t operands, AlignedCopies& copies,
                   Handle stream) {
  CheckBuffers(plan, buffers);
  CheckResults(buffers, operands);
  InContextOf(stream, [&](Context& context) {
    std::unique_lock lock(copies.mutex_, std::defer_lock);
    for (size_t i = 0; i < operands; ++i) {
      if (IsAligned(buffers[i])) continue;
      if (!lock) lock.lock();
      buffers[i].address = AlignedCopy(copies, i, buffers[i], stream);
    }
    for (const auto& step : plan.steps) {
      if (const Launch* launch = std::get_if<Launch>(&step)) {
        Enqueue(context, *launch, buffers, stream);
      } else if (const Buffer& buffer = buffers[std::get<Zero>(step).buffer]; buffer.bytes > 0) {
        CHECKED(cuMemsetD8Async, buffer.address, 0, buffer.bytes, stream);
      }
    }
  });
}

}  // namespace jaxattn::cuda
