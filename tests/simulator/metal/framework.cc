// A fake Metal framework. It holds its callers to the rules in Apple's documentation, and runs kernels in gpu.cc.
#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "gpu.h"
#include "machine.h"
#include "objc.h"

namespace simulator::metal {
namespace {

constexpr size_t kLanguageVersion = 3 << 16 | 1, kStorageModeShared = 0;
constexpr size_t kNotEnqueued = 0, kCommitted = 2, kCompleted = 4, kError = 5;

bool Fails(const Message& message) { return message.selector == machine.failing; }

void* Refuse(Object** error, const std::string& why) {
  *error = NewError(why);
  return nullptr;
}

struct CompileOptions : Object {
  CompileOptions() : Object("options") {}

  void* Answer(Message& message) override {
    if (message.selector == "setLanguageVersion:") return version = message.Next(), nullptr;
    if (message.selector == "setFastMathEnabled:") return fast_math = message.Next<int>() & 1, nullptr;
    return Object::Answer(message);
  }

  size_t version = 0;
  bool fast_math = true;
};

// Stands in for both MTLFunction and MTLComputePipelineState.
struct Code : Object {
  Code(const char* kind, std::string name, const SimulatedKernel& kernel)
      : Object(kind), name(std::move(name)), kernel(kernel) {}

  void* Answer(Message& message) override {
    if (message.selector == "threadExecutionWidth") return Integer(machine.lanes);
    if (message.selector == "maxTotalThreadsPerThreadgroup") return Integer(MaxThreads());
    return Object::Answer(message);
  }
  uint64_t MaxThreads() const { return std::min<uint64_t>(machine.max_threads, kernel.max_threads); }

  const std::string name;
  const SimulatedKernel& kernel;
};

struct Library : Object {
  explicit Library(void* handle) : Object("library"), handle(handle) {}

  void* Answer(Message& message) override {
    if (message.selector != "newFunctionWithName:") return Object::Answer(message);
    const std::string name = message.Next<String*>()->text;
    const auto* kernel = static_cast<const SimulatedKernel*>(dlsym(handle, ("simulated_" + name).c_str()));
    return kernel && !Fails(message) ? new Code("function", name, *kernel) : nullptr;
  }

  void* const handle;
};

struct Buffer : Object {
  Buffer(char* data, size_t bytes) : Object("buffer"), data(data), bytes(bytes) {}
  explicit Buffer(size_t bytes)
      : Object("buffer"), own(new GuardedBuffer("a copy", bytes, nullptr)), data(own->data()), bytes(bytes) {}

  void* Answer(Message& message) override { return message.selector == "contents" ? data : Object::Answer(message); }
  void Deallocate() override { own.reset(); }

  std::unique_ptr<GuardedBuffer> own;
  char* const data;
  const size_t bytes;
};

struct Dispatch {
  const Code* pipeline = nullptr;
  std::shared_ptr<std::string> bytes[31];  // The copies that setBytes makes.
  SimulatedArguments arguments = {};
  unsigned bound = 0;
  Grid grid = {};
};

struct CommandBuffer : Object {
  CommandBuffer() : Object("command buffer") {}

  void* Answer(Message& message) override;

  double AnswerWithDouble(std::string_view selector) override {
    return selector == "GPUStartTime" ? start : selector == "GPUEndTime" ? end : Object::AnswerWithDouble(selector);
  }

  void Deallocate() override {
    for (Object* object : std::exchange(retained, {})) object->Release();
    std::vector<Dispatch>().swap(dispatches);
  }

  // A command buffer runs only when it is waited for, so that no result can be read early.
  void Execute() {
    const auto now = [] {
      return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
    };
    Memory unguarded;
    start = now();
    status = kCompleted;
    for (const Dispatch& dispatch : dispatches) {
      if (machine.idles) break;
      try {
        RunGrid(dispatch.pipeline->kernel, dispatch.arguments, dispatch.grid, call_memory ? *call_memory : unguarded);
      } catch (const std::runtime_error& error) {
        status = kError, fault = Text("kernel ", dispatch.pipeline->name, ": ", error.what());
        break;
      }
    }
    end = now();
  }

  std::vector<Dispatch> dispatches;
  std::vector<Object*> retained;
  size_t status = kNotEnqueued;
  bool is_encoding = false;
  std::string fault;
  double start = 0, end = 0;
};

struct Encoder : Object {
  struct Size {
    size_t width, height, depth;
  };

  explicit Encoder(CommandBuffer& commands) : Object("encoder"), commands(commands) { commands.is_encoding = true; }

  void* Answer(Message& message) override {
    if (has_ended) Misuse(Text(message.selector, " follows endEncoding"));
    if (message.selector == "setComputePipelineState:") {
      next.pipeline = static_cast<Code*>(commands.retained.emplace_back(message.Next<Object*>()->Retain()));
    } else if (message.selector == "setBytes:length:atIndex:") {
      const char* bytes = message.Next<const char*>();
      const size_t length = message.Next(), index = message.Next();
      if (length > 4096) Misuse("setBytes is given more than 4 KiB");
      if (Bind(index)) SetAddress(index, (next.bytes[index] = std::make_shared<std::string>(bytes, length))->data());
    } else if (message.selector == "setBuffer:offset:atIndex:") {
      auto* buffer = static_cast<Buffer*>(commands.retained.emplace_back(message.Next<Object*>()->Retain()));
      const size_t offset = message.Next(), index = message.Next();
      if (offset % 16 || offset >= buffer->bytes) Misuse("setBuffer is given a bad offset");
      if (Bind(index)) SetAddress(index, buffer->data + offset);
    } else if (message.selector == "setThreadgroupMemoryLength:atIndex:") {
      next.grid.threadgroup_bytes = message.Next();
      if (next.grid.threadgroup_bytes % 16 || message.Next() != 0) Misuse("threadgroup memory is given a bad length");
    } else if (message.selector == "dispatchThreadgroups:threadsPerThreadgroup:") {
      const Size groups = message.Next<Size>(), threads = message.Next<Size>();
      Enqueue(groups, threads);
    } else if (message.selector == "endEncoding") {
      has_ended = true, commands.is_encoding = false;
    } else {
      return Object::Answer(message);
    }
    return nullptr;
  }

  void Deallocate() override {
    if (!has_ended) Misuse("an encoder is released without endEncoding");
    next = {};
  }

  bool Bind(size_t index) {
    if (index >= 31) return Misuse("a buffer's index is above 30"), false;
    next.bound |= 1u << index;
    return true;
  }
  void SetAddress(size_t index, const char* address) {
    next.arguments.buffers[index] = reinterpret_cast<uintptr_t>(address);
  }

  // Metal would keep the bindings for the next dispatch. The simulator counts relying on that as a misuse.
  void Enqueue(Size groups, Size threads) {
    Dispatch dispatch = std::exchange(next, {});
    if (!dispatch.pipeline) return Misuse("a dispatch has no pipeline");
    const SimulatedKernel& kernel = dispatch.pipeline->kernel;
    const uint64_t memory = dispatch.grid.threadgroup_bytes;
    if (kernel.buffers & ~dispatch.bound) return Misuse("a kernel's buffer is not bound");
    if (kernel.takes_threadgroup_memory && !memory) return Misuse("a kernel's threadgroup memory has no length");
    if (memory > machine.threadgroup_bytes) return Misuse("a dispatch has too much threadgroup memory");
    if (threads.width > dispatch.pipeline->MaxThreads()) return Misuse("a threadgroup has too many threads");
    if (groups.height * groups.depth * threads.height * threads.depth != 1) return Misuse("a grid has several axes");
    dispatch.grid = {groups.width, threads.width, memory};
    commands.dispatches.push_back(std::move(dispatch));
  }

  CommandBuffer& commands;
  Dispatch next;
  bool has_ended = false;
};

void* CommandBuffer::Answer(Message& message) {
  if (message.selector == "computeCommandEncoder") {
    return Fails(message) ? nullptr : (new Encoder(*this))->Autorelease();
  }
  if (message.selector == "status") return Integer(status);
  if (message.selector == "error") return status == kError ? NewError(fault) : nullptr;
  if (message.selector == "commit") {
    if (is_encoding || status != kNotEnqueued) Misuse("a command buffer is committed twice, or while encoding");
    status = kCommitted;
  } else if (message.selector == "waitUntilCompleted") {
    if (status != kCommitted) return Misuse("a command buffer is waited for, but is not committed"), nullptr;
    if (Fails(message)) return status = kError, fault = "simulated failure", nullptr;
    Execute();
  } else {
    return Object::Answer(message);
  }
  return nullptr;
}

struct Queue : Object {
  Queue() : Object("queue") {}

  void* Answer(Message& message) override {
    if (message.selector != "commandBuffer") return Object::Answer(message);
    return Fails(message) ? nullptr : (new CommandBuffer)->Autorelease();
  }
};

struct Device : Object {
  Device() : Object("device") {}

  void* Answer(Message& message) override {
    if (message.selector == "name") return (new String("Simulated Apple GPU"))->Autorelease();
    if (message.selector == "maxBufferLength") return Integer(machine.max_buffer_bytes);
    if (message.selector == "maxThreadgroupMemoryLength") return Integer(machine.threadgroup_bytes);
    if (message.selector == "newCommandQueue") return Fails(message) ? nullptr : new Queue;
    if (message.selector == "newLibraryWithSource:options:error:") return Compile(message);
    if (message.selector == "newComputePipelineStateWithFunction:error:") {
      const Code* function = message.Next<Code*>();
      if (Fails(message)) return Refuse(message.Next<Object**>(), "simulated failure");
      return new Code("pipeline", function->name, function->kernel);
    }
    const bool wraps = message.selector == "newBufferWithBytesNoCopy:length:options:deallocator:";
    if (!wraps && message.selector != "newBufferWithLength:options:") return Object::Answer(message);
    char* data = wraps ? message.Next<char*>() : nullptr;
    const size_t bytes = message.Next();
    if (bytes == 0 || bytes > machine.max_buffer_bytes) Misuse("a buffer is empty or too long");
    if (message.Next() != kStorageModeShared) Misuse("a buffer is not shared with the host");
    if (wraps && (reinterpret_cast<uintptr_t>(data) | bytes) % getpagesize()) Misuse("a buffer is not whole pages");
    return Fails(message) ? nullptr : wraps ? new Buffer(data, bytes) : new Buffer(bytes);
  }

  static void* Compile(Message& message) {
    const String* source = message.Next<String*>();
    const CompileOptions* options = message.Next<CompileOptions*>();
    Object** error = message.Next<Object**>();
    if (options->version != kLanguageVersion || options->fast_math)
      Misuse("the compile options are not those modelled");
    if (Fails(message)) return Refuse(error, "simulated failure");
    std::vector<char> answer(1 << 16);
    machine.compile(source->text.c_str(), answer.data(), answer.size());
    if (answer[0] == '!') return Refuse(error, answer.data() + 1);
    void* handle = dlopen(answer.data(), RTLD_NOW);
    if (!handle) return Refuse(error, dlerror());
    *error = NewError("warning: Metal reports these beside a library");
    return new Library(handle);
  }
};

}  // namespace

Object* NewCompileOptions() { return new CompileOptions; }

}  // namespace simulator::metal

extern "C" {

void* MTLCreateSystemDefaultDevice() {
  using namespace simulator::metal;
  return std::string_view(machine.failing) == "MTLCreateSystemDefaultDevice" ? nullptr : new Device;
}

// metal-cpp refers to these, and the launcher never calls them.
void MTLCopyAllDevices() { std::abort(); }
void MTLCopyAllDevicesWithObserver() { std::abort(); }
void MTLRemoveDeviceObserver() { std::abort(); }
void _Block_object_dispose() { std::abort(); }
}
