#include "cuda_handler.h"

#include <atomic>
#include <chrono>
#include <memory>

#include "cuda_launcher.h"
#include "xla_call.h"

namespace jaxattn::cuda {
namespace {

std::atomic<uint64_t> total_launches, total_nanoseconds;

// Never destroyed: XLA's threads may outlive static destructors.
Launcher& TheLauncher() {
  static Launcher* const launcher = new Launcher(OpenDriver());
  return *launcher;
}

struct CallState : AlignedCopies {
  static inline ffi::TypeId id = {};
};

// XLA calls this once for each custom call of a program, and destroys the state with the program.
ffi::ErrorOr<std::unique_ptr<CallState>> Instantiate(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return std::make_unique<CallState>();
}

// XLA calls this before it enqueues any of a program's work, so no collective is in flight and no graph is being
// captured while a module loads.
ffi::Error Initialize(Handle stream, ffi::RemainingArgs, ffi::RemainingRets, std::string_view plan) {
  return Guarded([&] { TheLauncher().Load(DecodePlan(plan), stream); });
}

ffi::Error Execute(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view encoded,
                   CallState* state) {
  return Guarded([&] {
    const auto start = std::chrono::steady_clock::now();
    const Plan plan = DecodePlan(encoded);
    TheLauncher().Run(plan, Buffers(operands, results), operands.size(), *state, stream);
    for (const auto& step : plan.steps) total_launches += std::holds_alternative<Launch>(step);
    total_nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  });
}

template <ffi::ExecutionStage stage>
auto Signature() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::PlatformStream<Handle>>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("plan");
}

}  // namespace

XLA_FFI_TypeId& state_type_id = CallState::id;
XLA_FFI_TypeInfo state_type_info = ffi::MakeTypeInfo<CallState>();

Totals HandlerTotals() { return {total_launches, total_nanoseconds}; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxattnCudaInstantiate, Instantiate,
                              ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxattnCudaInitialize, Initialize, Signature<ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxattnCudaExecute, Execute,
                              Signature<ffi::ExecutionStage::kExecute>().Ctx<ffi::State<CallState>>(),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jaxattn::cuda
