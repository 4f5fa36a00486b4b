#include "cuda/driver.h"

#include <dlfcn.h>

#include <cfenv>
#include <cstring>
#include <deque>

#include "cuda/block.h"
#include "cuda/tensor_map.h"

namespace simulator::cuda {
namespace {

using jaxattn::cuda::Handle;
using jaxattn::cuda::Result;

enum : Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = jaxattn::cuda::kNoBinaryForGpu,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailed = 719,
  kUnknown = 999,
};
constexpr int kSharedBytesUnasked = 48 << 10;

struct LoadedFunction : Function {
  std::string name;
  const Context* context;
  int shared_bytes;
};

struct Module {
  void* library;
  const Context* context;
  std::deque<LoadedFunction> functions;
};

// Records a call. Returns false if the test asked for it to fail.
template <typename... Arguments>
bool Enter(const char* name, Arguments... arguments) {
  DriverThread& thread = ThisDriverThread();
  thread.calls += (std::string(name) + ... + Text(" ", arguments)) + "\n";
  return thread.failing_call != name;
}

Context* CurrentContext() {
  const auto& contexts = ThisDriverThread().contexts;
  return contexts.empty() ? nullptr : contexts.back();
}

Result cuGetErrorName(Result result, const char** name) {
  static const std::map<Result, const char*> names = {
      {kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},     {kInvalidImage, "CUDA_ERROR_INVALID_IMAGE"},
      {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"}, {kNoBinaryForGpu, "CUDA_ERROR_NO_BINARY_FOR_GPU"},
      {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},   {kNotFound, "CUDA_ERROR_NOT_FOUND"},
      {kLaunchFailed, "CUDA_ERROR_LAUNCH_FAILED"},     {kUnknown, "CUDA_ERROR_UNKNOWN"}};
  if (!Enter(__func__) || !names.count(result)) return kInvalidValue;
  *name = names.at(result);
  return kSuccess;
}

Result cuStreamGetCtx(Handle stream, Handle* context) {
  if (!Enter(__func__)) return kUnknown;
  *context = static_cast<Stream*>(stream)->context;
  return kSuccess;
}

Result cuCtxGetCurrent(Handle* context) {
  if (!Enter(__func__)) return kUnknown;
  *context = CurrentContext();
  return kSuccess;
}

Result cuCtxPushCurrent_v2(Handle context) {
  if (!Enter(__func__)) return kUnknown;
  ThisDriverThread().contexts.push_back(static_cast<Context*>(context));
  return kSuccess;
}

Result cuCtxPopCurrent_v2(Handle* context) {
  if (!Enter(__func__)) return kUnknown;
  if (!(*context = CurrentContext())) return kInvalidContext;
  ThisDriverThread().contexts.pop_back();
  return kSuccess;
}

Result cuCtxGetId(Handle context, unsigned long long* id) {
  if (!Enter(__func__)) return kUnknown;
  *id = static_cast<Context*>(context)->id;
  return kSuccess;
}

Result cuCtxGetDevice(int* device) {
  if (!Enter(__func__)) return kUnknown;
  if (!CurrentContext()) return kInvalidContext;
  *device = CurrentContext()->id;
  return kSuccess;
}

Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (!Enter(__func__)) return kUnknown;
  const Context* context = CurrentContext();
  if (attribute != 16 || !context || device != int(context->id)) return kInvalidValue;
  *value = context->sm_count;
  return kSuccess;
}

Result cuModuleLoadData(Handle* module, const void* text) {
  if (!Enter(__func__)) return kUnknown;
  if (!CurrentContext()) return kInvalidContext;
  const Image image = Image::Parse(static_cast<const char*>(text));
  void* library = image.library.empty() ? nullptr : dlopen(image.library.c_str(), RTLD_NOW);
  if (!library) return kInvalidImage;
  if (image.arch != CurrentContext()->arch) return kNoBinaryForGpu;
  *module = new Module{library, CurrentContext(), {}};
  return kSuccess;
}

Result cuModuleUnload(Handle module) {
  if (!Enter(__func__)) return kUnknown;
  delete static_cast<Module*>(module);
  return kSuccess;
}

Result cuModuleGetFunction(Handle* function, Handle handle, const char* name) {
  if (!Enter(__func__, name)) return kUnknown;
  Module& module = *static_cast<Module*>(handle);
  const auto entry = reinterpret_cast<void (*)(const void*)>(dlsym(module.library, name));
  const auto* bounds = static_cast<const int*>(dlsym(module.library, "launch_bounds"));
  if (!entry || !bounds) return kNotFound;
  module.functions.push_back({{entry, bounds[0], bounds[1]}, name, module.context, kSharedBytesUnasked});
  *function = &module.functions.back();
  return kSuccess;
}

Result cuFuncSetAttribute(Handle handle, int attribute, int value) {
  if (!Enter(__func__, value)) return kUnknown;
  LoadedFunction& function = *static_cast<LoadedFunction*>(handle);
  if (attribute != 8 || value < 0 || value > function.context->shared_bytes) return kInvalidValue;
  function.shared_bytes = value;
  return kSuccess;
}

Result cuMemsetD8Async(void* address, unsigned char value, size_t bytes, Handle handle) {
  if (!Enter(__func__, bytes)) return kUnknown;
  const Stream& stream = *static_cast<Stream*>(handle);
  if (stream.context != CurrentContext()) return kInvalidHandle;
  if (!stream.memory.Holds(address, bytes, true)) return kInvalidValue;
  std::memset(address, value, bytes);
  return kSuccess;
}

Result cuLaunchKernel(Handle function_handle, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                      unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream_handle, void** params,
                      void** extra) {
  if (!Enter(__func__, blocks, threads)) return kUnknown;
  const LoadedFunction& function = *static_cast<LoadedFunction*>(function_handle);
  Stream& stream = *static_cast<Stream*>(stream_handle);
  if (function.context != CurrentContext() || stream.context != CurrentContext()) return kInvalidHandle;
  if (blocks == 0 || threads == 0 || int(threads) > function.max_threads || int(shared_bytes) > function.shared_bytes ||
      grid_y * grid_z * block_y * block_z != 1 || extra) {
    return kInvalidValue;
  }
  // XLA's threads flush subnormals to zero, which a GPU does only where an instruction says so.
  std::fenv_t environment;
  std::fegetenv(&environment);
  std::fesetenv(FE_DFL_ENV);
  try {
    Grid{function, stream.memory, params[0], blocks, threads, shared_bytes}.Run(stream.context->sm_count, stream.seed);
  } catch (const std::runtime_error& error) {
    stream.fault = Text("kernel ", function.name, ": ", error.what());
  }
  std::fesetenv(&environment);
  return stream.fault.empty() ? kSuccess : kLaunchFailed;
}

Result cuTensorMapEncodeTiled(void* to, int dtype, uint32_t rank, void* address, const uint64_t* sizes,
                              const uint64_t* strides_bytes, const uint32_t* box, const uint32_t* steps, int interleave,
                              int swizzle, int l2_promotion, int fill) {
  if (!Enter(__func__)) return kUnknown;
  constexpr uint8_t kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  if (reinterpret_cast<uintptr_t>(to) % 64 || reinterpret_cast<uintptr_t>(address) % 16 || rank < 1 ||
      rank > TensorMap::kMaxRank || size_t(dtype) >= sizeof kElementBytes || unsigned(swizzle) > 3 ||
      unsigned(l2_promotion) > 3 || interleave || fill) {
    return kInvalidValue;
  }
  TensorMap map = {TensorMap::kMagic, uint8_t(rank), kElementBytes[dtype], uint8_t(swizzle ? 16 << swizzle : 0)};
  map.address = static_cast<char*>(address);
  uint64_t box_bytes = map.element_bytes;
  for (uint32_t axis = 0; axis < rank; ++axis) {
    const uint64_t stride = axis ? strides_bytes[axis - 1] : 0;
    if (sizes[axis] < 1 || sizes[axis] > 1ull << 32 || box[axis] < 1 || box[axis] > 256 || steps[axis] != 1 ||
        stride % 16 || stride >= 1ull << 40) {
      return kInvalidValue;
    }
    map.sizes[axis] = sizes[axis], map.strides_bytes[axis] = stride, map.box[axis] = box[axis];
    box_bytes *= box[axis];
  }
  const uint32_t row_bytes = box[0] * map.element_bytes;
  if (row_bytes % 16 || (swizzle && row_bytes > map.swizzle_bytes) || box_bytes > 228 << 10) return kInvalidValue;
  std::memcpy(to, &map, sizeof map);
  return kSuccess;
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  if (!Enter(__func__, *mode)) return kUnknown;
  std::swap(*mode, ThisDriverThread().capture_mode);
  return kSuccess;
}

// The memory lasts as long as the thread's stream does.
Result cuMemAlloc_v2(void** address, size_t bytes) {
  if (!Enter(__func__, bytes)) return kUnknown;
  if (!CurrentContext()) return kInvalidContext;
  *address = ThisDriverThread().stream->memory.Add("an allocation", bytes, nullptr);
  return kSuccess;
}

Result cuMemFree_v2(void*) { return !Enter(__func__) ? kUnknown : CurrentContext() ? kSuccess : kInvalidContext; }

Result cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Handle handle) {
  if (!Enter(__func__, bytes)) return kUnknown;
  const Memory& memory = static_cast<Stream*>(handle)->memory;
  if (!memory.Holds(to, bytes, true) || !memory.Holds(from, bytes, false)) return kInvalidValue;
  std::memcpy(to, from, bytes);
  return kSuccess;
}

}  // namespace

Image Image::Parse(std::string_view text) {
  Image image = {};
  std::istringstream words{std::string(text)};
  if (words >> image.arch >> image.sm_count >> image.shared_bytes >> image.seed)
    getline(words >> std::ws, image.library);
  return image;
}

DriverThread& ThisDriverThread() {
  static thread_local DriverThread thread;
  return thread;
}

jaxattn::cuda::Driver FakeDriver() {
  return {cuGetErrorName,     cuStreamGetCtx, cuCtxGetCurrent,        cuCtxPushCurrent_v2,
          cuCtxPopCurrent_v2, cuCtxGetId,     cuCtxGetDevice,         cuDeviceGetAttribute,
          cuModuleLoadData,   cuModuleUnload, cuModuleGetFunction,    cuFuncSetAttribute,
          cuMemsetD8Async,    cuLaunchKernel, cuTensorMapEncodeTiled, cuThreadExchangeStreamCaptureMode,
          cuMemAlloc_v2,      cuMemFree_v2,   cuMemcpyDtoDAsync_v2};
}

}  // namespace simulator::cuda
