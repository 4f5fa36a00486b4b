#include "cuda_handler.h"

#include <atomic>
#include <chrono>

#include "cuda_launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jaxattn::cuda {
namespace {

namespace ffi = xla::ffi;

std::atomic<uint64_t> total_launches, total_nanoseconds;

// Never destroyed: XLA's threads may outlive static destructors.
Launcher& TheLauncher() {
  static Launcher* const launcher = new Launcher(OpenDriver());
  return *launcher;
}

template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxattn: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxattn: ") + error.what());
  }
}

std::vector<Buffer> Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  buffers.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto operand = operands.get<ffi::AnyBuffer>(i);
    if (!operand.has_value()) throw std::invalid_argument(operand.error().message());
    buffers.push_back({operand->untyped_data(), operand->size_bytes()});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (!result.has_value()) throw std::invalid_argument(result.error().message());
    buffers.push_back({(*result)->untyped_data(), (*result)->size_bytes()});
  }
  return buffers;
}

// XLA calls this before it enqueues any of a program's work, so no collective is in flight and no graph is being
// captured while a module loads.
ffi::Error Initialize(Handle stream, ffi::RemainingArgs, ffi::RemainingRets, std::string_view plan) {
  return Guarded([&] { TheLauncher().Load(DecodePlan(plan), stream); });
}

ffi::Error Execute(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view encoded) {
  return Guarded([&] {
    const auto start = std::chrono::steady_clock::now();
    const Plan plan = DecodePlan(encoded);
    TheLauncher().Run(plan, Buffers(operands, results), stream);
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

Totals HandlerTotals() { return {total_launches, total_nanoseconds}; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxattnCudaInitialize, Initialize, Signature<ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxattnCudaExecute, Execute, Signature<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jaxattn::cuda
