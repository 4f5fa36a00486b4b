// jaxattn._ffi: hands the handlers to Python.
#include <nanobind/nanobind.h>

#include "cuda_handler.h"

namespace nb = nanobind;

NB_MODULE(_ffi, module) {
  module.def(
      "cuda_handler",
      [] {
        nb::dict stages;
        stages["initialize"] = nb::capsule(reinterpret_cast<void*>(JaxattnCudaInitialize));
        stages["execute"] = nb::capsule(reinterpret_cast<void*>(JaxattnCudaExecute));
        return stages;
      },
      "The handler's stages, for jax.ffi.register_ffi_target.");
  module.def(
      "cuda_totals",
      [] {
        const jaxattn::cuda::Totals totals = jaxattn::cuda::HandlerTotals();
        return nb::make_tuple(totals.launches, totals.nanoseconds);
      },
      "Kernels enqueued so far, and the nanoseconds of host time that the handler took over them.");
}
