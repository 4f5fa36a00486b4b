// jaxattn._ffi: hands the handlers to Python.
#include <nanobind/nanobind.h>

#include "cuda_handler.h"

#ifdef JAXATTN_METAL
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "metal_handler.h"
#include "metal_launcher.h"
#endif

namespace nb = nanobind;

#ifdef JAXATTN_METAL
static void DefineMetal(nb::module_& module) {
  namespace metal = jaxattn::metal;
  module.def(
      "metal_handler", [] { return nb::capsule(reinterpret_cast<void*>(JaxattnMetalExecute)); },
      "The handler, for jax.ffi.register_ffi_target.");
  module.def("metal_device", &metal::DeviceName, "The GPU's name.");
  module.def(
      "metal_load",
      [](const nb::bytes& encoded) {
        const jaxattn::Plan plan = jaxattn::DecodePlan({encoded.c_str(), encoded.size()});
        const nb::gil_scoped_release unlocked;
        metal::Load(plan);
      },
      "Compiles a plan's kernels.");
  module.def(
      "metal_run",
      [](const nb::bytes& encoded, const std::vector<std::pair<uintptr_t, uint64_t>>& spans, size_t first_output) {
        const jaxattn::Plan plan = jaxattn::DecodePlan({encoded.c_str(), encoded.size()});
        std::vector<jaxattn::Buffer> buffers;
        for (const auto& [address, bytes] : spans) buffers.push_back({reinterpret_cast<void*>(address), bytes});
        const nb::gil_scoped_release unlocked;
        metal::Run(plan, buffers, first_output);
      },
      "Runs a plan on buffers, each an address and a size, without XLA.");
  module.def(
      "metal_totals",
      [] {
        const metal::Totals totals = metal::GpuTotals();
        return nb::make_tuple(totals.calls, totals.nanoseconds);
      },
      "Plans run so far, and the nanoseconds that they took by the GPU's clock.");
}
#else
static void DefineMetal(nb::module_& module) { module.attr("metal_left_out") = JAXATTN_METAL_LEFT_OUT; }
#endif

NB_MODULE(_ffi, module) {
  DefineMetal(module);
  module.def(
      "cuda_handler",
      [] {
        nb::dict stages;
        stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(JaxattnCudaInstantiate));
        stages["initialize"] = nb::capsule(reinterpret_cast<void*>(JaxattnCudaInitialize));
        stages["execute"] = nb::capsule(reinterpret_cast<void*>(JaxattnCudaExecute));
        return stages;
      },
      "The handler's stages, for jax.ffi.register_ffi_target.");
  module.def(
      "cuda_state_type",
      [] {
        nb::dict type;
        type["type_id"] = nb::capsule(&jaxattn::cuda::state_type_id);
        type["type_info"] = nb::capsule(&jaxattn::cuda::state_type_info);
        return type;
      },
      "The type of the handler's state, for jax.ffi.register_ffi_type.");
  module.def(
      "cuda_totals",
      [] {
        const jaxattn::cuda::Totals totals = jaxattn::cuda::HandlerTotals();
        return nb::make_tuple(totals.launches, totals.nanoseconds);
      },
      "Kernels enqueued so far, and the nanoseconds of host time that the handler took over them.");
}
