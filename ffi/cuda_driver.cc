#include "cuda_driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jaxattn::cuda {
namespace {

template <typename Function>
void Find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function) {
    throw std::runtime_error(std::string("the NVIDIA driver is too old: it lacks ") + name +
                             "; CUDA 12 or later is needed");
  }
}

}  // namespace

Driver OpenDriver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("cannot open the NVIDIA driver: ") + dlerror());
  Driver driver;
#define FIND(name) Find(library, #name, driver.name)
  FIND(cuGetErrorName);
  FIND(cuStreamGetCtx);
  FIND(cuCtxGetCurrent);
  FIND(cuCtxPushCurrent_v2);
  FIND(cuCtxPopCurrent_v2);
  FIND(cuCtxGetId);
  FIND(cuCtxGetDevice);
  FIND(cuDeviceGetAttribute);
  FIND(cuModuleLoadData);
  FIND(cuModuleUnload);
  FIND(cuModuleGetFunction);
  FIND(cuFuncSetAttribute);
  FIND(cuMemsetD8Async);
  FIND(cuLaunchKernel);
  FIND(cuTensorMapEncodeTiled);
  FIND(cuThreadExchangeStreamCaptureMode);
  FIND(cuMemAlloc_v2);
  FIND(cuMemFree_v2);
  FIND(cuMemcpyDtoDAsync_v2);
#undef FIND
  return driver;
}

}  // namespace jaxattn::cuda
