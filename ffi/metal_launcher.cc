#include "metal_launcher.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

// This is the only file that sees metal-cpp. Hidden, its symbols cannot clash with another library's copy.
#define METALCPP_SYMBOL_VISIBILITY_HIDDEN
#define NS_PRIVATE_IMPLEMENTATION
#define MTL_PRIVATE_IMPLEMENTATION
#include <Foundation/Foundation.hpp>
#include <Metal/Metal.hpp>

namespace jaxattn::metal {
namespace {

struct Release {
  void operator()(NS::Object* object) const { object->release(); }
};
template <typename T>
using Owned = std::unique_ptr<T, Release>;

constexpr size_t kMaxBuffers = 31;
constexpr size_t kLanes = 32;
constexpr size_t kVectorBytes = 16;  // The widest load of a kernel, and the unit of threadgroup memory.

std::atomic<uint64_t> total_calls, total_nanoseconds;

// XLA's threads have no pool of their own, so without one each command buffer, string and error would leak.
Owned<NS::AutoreleasePool> NewPool() { return Owned<NS::AutoreleasePool>(NS::AutoreleasePool::alloc()->init()); }

[[noreturn]] void Fail(const std::string& failure, const NS::Error* error = nullptr) {
  const char* cause = error ? error->localizedDescription()->utf8String() : nullptr;
  throw std::runtime_error(cause ? failure + ": " + cause : failure);
}

// Takes over the result of a method whose name begins with "new".
template <typename T>
Owned<T> Require(T* object, const std::string& failure, const NS::Error* error = nullptr) {
  if (!object) Fail(failure, error);
  return Owned<T>(object);
}

NS::String* AsString(std::string_view text) {
  NS::String* string = NS::String::string(std::string(text).c_str(), NS::UTF8StringEncoding);
  if (!string) throw std::invalid_argument("malformed launch plan: a kernel's name or source is not UTF-8");
  return string;
}

class Gpu {
 public:
  // Never destroyed: XLA's threads may outlive static destructors. If it cannot be made, the next call tries again.
  static Gpu& Get() {
    static Gpu* const gpu = new Gpu;
    return *gpu;
  }

  MTL::Device* device() const { return device_.get(); }
  MTL::CommandQueue* queue() const { return queue_.get(); }

  // Pipelines last as long as the process. Compiling one holds up only the threads that want the same.
  MTL::ComputePipelineState* Pipeline(const Launch& launch) {
    std::unique_lock all(mutex_);
    Entry& entry = pipelines_[std::string(launch.digest)];
    all.unlock();
    const std::lock_guard one(entry.mutex);
    if (!entry.pipeline) entry.pipeline = Compile(launch);
    return entry.pipeline.get();
  }

 private:
  struct Entry {
    std::mutex mutex;
    Owned<MTL::ComputePipelineState> pipeline;
  };

  Gpu()
      : device_(Require(MTL::CreateSystemDefaultDevice(), "Metal finds no GPU")),
        queue_(Require(device_->newCommandQueue(), "Metal cannot make a command queue")) {}

  Owned<MTL::ComputePipelineState> Compile(const Launch& launch) const {
    const std::string name(launch.name);
    const auto options = Require(MTL::CompileOptions::alloc()->init(), "Metal cannot make compile options");
    options->setLanguageVersion(MTL::LanguageVersion3_1);  // The default depends on how the host program was built.
    options->setFastMathEnabled(false);                    // It assumes that there are no infinities.

    // Warnings come as an error beside a library, so only the result tells of failure.
    NS::Error* error = nullptr;
    MTL::Library* compiled = device_->newLibrary(AsString(launch.image), options.get(), &error);
    const auto library = Require(compiled, "Metal cannot compile " + name, error);
    const auto function = Require(library->newFunction(AsString(name)), "a Metal library lacks " + name);
    error = nullptr;
    MTL::ComputePipelineState* pipeline = device_->newComputePipelineState(function.get(), &error);
    return Require(pipeline, "Metal cannot make a pipeline for " + name, error);
  }

  const Owned<MTL::Device> device_;
  const Owned<MTL::CommandQueue> queue_;
  std::mutex mutex_;
  std::map<std::string, Entry> pipelines_;  // By digest.
};

// Metal aborts the process, or silently does nothing, if an encoder is given more than it takes. So all is checked
// first.
MTL::ComputePipelineState* CheckedPipeline(Gpu& gpu, const std::variant<Zero, Launch>& step) {
  const Launch* launch = std::get_if<Launch>(&step);
  if (!launch || !launch->tensor_maps.empty() || launch->blocks_per_sm != 0) {
    throw std::invalid_argument("malformed launch plan: it has a step that only CUDA can run");
  }
  if (launch->pointers.size() >= kMaxBuffers || launch->shared_bytes % kVectorBytes != 0 ||
      launch->blocks * launch->threads > UINT32_MAX) {
    throw std::invalid_argument("malformed launch plan: Metal cannot take its buffers, threadgroup memory or grid");
  }
  MTL::ComputePipelineState* pipeline = gpu.Pipeline(*launch);
  const auto insist = [&](bool holds, const char* what, uint64_t needed, uint64_t offered) {
    if (holds) return;
    Fail(std::string(launch->name) + " needs " + std::to_string(needed) + " " + what + ", but this GPU gives it " +
         std::to_string(offered));
  };
  const uint64_t lanes = pipeline->threadExecutionWidth(), threads = pipeline->maxTotalThreadsPerThreadgroup();
  const uint64_t memory = gpu.device()->maxThreadgroupMemoryLength();
  insist(lanes == kLanes, "lanes in a SIMD group", kLanes, lanes);
  insist(launch->threads <= threads, "threads in a threadgroup", launch->threads, threads);
  insist(launch->shared_bytes <= memory, "bytes of threadgroup memory", launch->shared_bytes, memory);
  return pipeline;
}

// A host buffer as the GPU sees it.
struct Binding {
  Owned<MTL::Buffer> buffer;
  size_t offset = 0;
  bool is_copy = false;
};

Binding Bind(MTL::Device* device, const Buffer& host, bool is_output) {
  constexpr MTL::ResourceOptions kShared = MTL::ResourceStorageModeShared;
  const uintptr_t address = reinterpret_cast<uintptr_t>(host.address), page = getpagesize();
  const size_t offset = address % page, whole_pages = (offset + host.bytes + page - 1) / page * page;
  if (whole_pages > device->maxBufferLength()) {
    Fail("an array of " + std::to_string(host.bytes) + " bytes is more than Metal's limit for a buffer, " +
         std::to_string(device->maxBufferLength()));
  }
  if (host.bytes > 0 && address % kVectorBytes == 0) {
    // Metal wraps only whole pages, and XLA's buffers start anywhere in one.
    MTL::Buffer* wrapped = device->newBuffer(reinterpret_cast<void*>(address - offset), whole_pages, kShared, nullptr);
    if (wrapped) return {Owned<MTL::Buffer>(wrapped), offset, false};
  }
  // Metal has no empty buffers.
  auto copy = Require(device->newBuffer(host.bytes ? host.bytes : kVectorBytes, kShared),
                      "Metal cannot allocate " + std::to_string(host.bytes) + " bytes");
  if (host.bytes > 0 && !is_output) std::memcpy(copy->contents(), host.address, host.bytes);
  return {std::move(copy), 0, true};
}

// The encoder is serial: each dispatch sees what those before it wrote.
void Encode(MTL::ComputeCommandEncoder* encoder, MTL::ComputePipelineState* pipeline, const Launch& launch,
            const std::vector<Binding>& bindings) {
  encoder->setComputePipelineState(pipeline);
  encoder->setBytes(launch.params.data(), launch.params.size(), 0);
  for (size_t i = 0; i < launch.pointers.size(); ++i) {
    const Binding& binding = bindings[launch.pointers[i].buffer];
    encoder->setBuffer(binding.buffer.get(), binding.offset, i + 1);
  }
  if (launch.shared_bytes > 0) encoder->setThreadgroupMemoryLength(launch.shared_bytes, 0);
  encoder->dispatchThreadgroups(MTL::Size(launch.blocks, 1, 1), MTL::Size(launch.threads, 1, 1));
}

// Runs the steps from `first` up to `end` in one command buffer, and waits for it. Returns the GPU's seconds.
double Submit(Gpu& gpu, const Plan& plan, size_t first, size_t end,
              const std::vector<MTL::ComputePipelineState*>& pipelines, const std::vector<Binding>& bindings) {
  const auto pool = NewPool();
  MTL::CommandBuffer* commands = gpu.queue()->commandBuffer();
  if (!commands) Fail("Metal cannot make a command buffer");
  MTL::ComputeCommandEncoder* encoder = commands->computeCommandEncoder();
  if (!encoder) Fail("Metal cannot make a command encoder");
  for (size_t i = first; i < end; ++i) Encode(encoder, pipelines[i], std::get<Launch>(plan.steps[i]), bindings);
  encoder->endEncoding();
  commands->commit();
  commands->waitUntilCompleted();
  if (commands->status() != MTL::CommandBufferStatusCompleted)
    Fail("the GPU failed a command buffer", commands->error());
  return std::max(commands->GPUEndTime() - commands->GPUStartTime(), 0.0);
}

}  // namespace

std::string DeviceName() {
  const auto pool = NewPool();
  const char* name = Gpu::Get().device()->name()->utf8String();
  return name ? name : "a GPU with no name";
}

void Load(const Plan& plan) {
  const auto pool = NewPool();
  for (const auto& step : plan.steps) CheckedPipeline(Gpu::Get(), step);
}

void Run(const Plan& plan, const std::vector<Buffer>& buffers, size_t first_output) {
  CheckBuffers(plan, buffers);
  const auto pool = NewPool();
  Gpu& gpu = Gpu::Get();
  // Whatever can fail comes before the encoder, which must not be released until it has been ended.
  std::vector<MTL::ComputePipelineState*> pipelines;
  std::vector<Binding> bindings(buffers.size());
  for (const auto& step : plan.steps) {
    pipelines.push_back(CheckedPipeline(gpu, step));
    for (const PointerSlot& slot : std::get<Launch>(step).pointers) {
      Binding& binding = bindings[slot.buffer];
      if (!binding.buffer) binding = Bind(gpu.device(), buffers[slot.buffer], slot.buffer >= first_output);
    }
  }

  double seconds = 0;
  for (size_t first = 0, end = 1; end <= pipelines.size(); ++end) {
    if (end < pipelines.size() && pipelines[end] != pipelines[end - 1]) continue;
    seconds += Submit(gpu, plan, first, end, pipelines, bindings);
    first = end;
  }

  for (size_t i = first_output; i < buffers.size(); ++i) {
    if (bindings[i].is_copy && buffers[i].bytes > 0) {
      std::memcpy(buffers[i].address, bindings[i].buffer->contents(), buffers[i].bytes);
    }
  }
  total_nanoseconds += static_cast<uint64_t>(seconds * 1e9);
  ++total_calls;
}

Totals GpuTotals() { return {total_calls, total_nanoseconds}; }

}  // namespace jaxattn::metal
