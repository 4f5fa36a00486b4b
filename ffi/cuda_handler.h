// The XLA FFI handler that runs the plan in a custom call's "plan" attribute on a CUDA device.
#pragma once

#include <cstdint>

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* JaxattnCudaInstantiate(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxattnCudaInitialize(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxattnCudaExecute(XLA_FFI_CallFrame* frame);

namespace jaxattn::cuda {

// The type of the state that XLA keeps for each custom call. It must be registered before the handler is.
extern XLA_FFI_TypeId& state_type_id;
extern XLA_FFI_TypeInfo state_type_info;

// Since the process began: kernels enqueued, and the host time that the handler took over them.
struct Totals {
  uint64_t launches, nanoseconds;
};
Totals HandlerTotals();

}  // namespace jaxattn::cuda
