// The few entry points of the CUDA driver that the launcher uses, declared here so that building needs no cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxattn::cuda {

using Result = int;    // CUresult
using Handle = void*;  // CUcontext, CUstream, CUmodule or CUfunction

constexpr Result kNoBinaryForGpu = 209;
constexpr int kMultiprocessorCount = 16;   // CUdevice_attribute
constexpr int kMaxDynamicSharedBytes = 8;  // CUfunction_attribute
constexpr int kRelaxedCapture = 2;         // CUstreamCaptureMode

struct Driver {
  Result (*cuGetErrorName)(Result, const char** name);
  Result (*cuStreamGetCtx)(Handle stream, Handle* context);
  Result (*cuCtxGetCurrent)(Handle* context);
  Result (*cuCtxPushCurrent_v2)(Handle context);
  Result (*cuCtxPopCurrent_v2)(Handle* context);
  Result (*cuCtxGetId)(Handle context, unsigned long long* id);
  Result (*cuCtxGetDevice)(int* device);
  Result (*cuDeviceGetAttribute)(int* value, int attribute, int device);
  Result (*cuModuleLoadData)(Handle* module, const void* image);
  Result (*cuModuleUnload)(Handle module);
  Result (*cuModuleGetFunction)(Handle* function, Handle module, const char* name);
  Result (*cuFuncSetAttribute)(Handle function, int attribute, int value);
  Result (*cuMemsetD8Async)(void* address, unsigned char value, size_t bytes, Handle stream);
  Result (*cuLaunchKernel)(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                           unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream, void** params,
                           void** extra);
  Result (*cuTensorMapEncodeTiled)(void* map, int dtype, uint32_t rank, void* address, const uint64_t* sizes,
                                   const uint64_t* strides_bytes, const uint32_t* box, const uint32_t* steps,
                                   int interleave, int swizzle, int l2_promotion, int fill);
  Result (*cuThreadExchangeStreamCaptureMode)(int* mode);
  Result (*cuMemAlloc_v2)(void** address, size_t bytes);
  Result (*cuMemFree_v2)(void* address);
  Result (*cuMemcpyDtoDAsync_v2)(void* to, const void* from, size_t bytes, Handle stream);
};

// Opens libcuda. Throws std::runtime_error if it is missing or too old.
Driver OpenDriver();

}  // namespace jaxattn::cuda
