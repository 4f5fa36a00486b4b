// The XLA FFI handler that runs the plan in a custom call's "plan" attribute on a CUDA device.
#pragma once

#include <cstdint>

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* JaxattnCudaInitialize(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxattnCudaExecute(XLA_FFI_CallFrame* frame);

namespace jaxattn::cuda {

// Since the process began: kernels enqueued, and the host time that the handler took over them.
struct Totals {
  uint64_t launches, nanoseconds;
};
Totals HandlerTotals();

}  // namespace jaxattn::cuda
