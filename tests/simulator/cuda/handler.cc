// The library's two entry points: an XLA FFI handler for the CPU platform, and a C function for tests of the launcher.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "core/text.h"
#include "cuda/driver.h"
#include "cuda_launcher.h"
#include "xla/ffi/api/ffi.h"

namespace simulator::cuda {
namespace {

namespace ffi = xla::ffi;
using jaxattn::Buffer;
using jaxattn::cuda::Launcher;

// Runs a plan on guarded copies of the buffers, of which the first `inputs` are read-only. Returns the error, if any.
// If there is a `whole`, they are slices of it, and keep their places in one copy of it.
std::string RunOnCopies(Launcher& launcher, Context& context, uint32_t seed, const jaxattn::Plan& plan,
                        const std::vector<Buffer>& host, size_t inputs, const Buffer* whole = nullptr) {
  Stream stream{&context, seed};
  try {
    char* const copy = whole ? stream.memory.Add("the whole", whole->bytes, nullptr) : nullptr;
    if (whole) std::memcpy(copy, whole->address, whole->bytes);
    std::vector<Buffer> device;
    for (size_t i = 0; i < host.size(); ++i) {
      const std::string name = i < inputs ? Text("input ", i) : Text("output ", i - inputs);
      char* const address = whole ? copy + (static_cast<char*>(host[i].address) - static_cast<char*>(whole->address))
                                  : stream.memory.Add(name, host[i].bytes, i < inputs ? host[i].address : nullptr);
      device.push_back({address, host[i].bytes});
    }
    ThisDriverThread().stream = &stream;
    jaxattn::cuda::AlignedCopies copies;
    launcher.Run(plan, device, inputs, copies, &stream);
    for (size_t i = inputs; i < host.size(); ++i) {
      if (host[i].bytes) std::memcpy(host[i].address, device[i].address, host[i].bytes);
    }
    return "";
  } catch (const std::exception& error) {
    return error.what() + (stream.fault.empty() ? "" : ": " + stream.fault);
  }
}

// A program runs on the kind of GPU that it was lowered for, however long after.
Image ImageOf(const jaxattn::Plan& plan) {
  for (const auto& step : plan.steps) {
    if (const auto* launch = std::get_if<jaxattn::Launch>(&step)) return Image::Parse(launch->image);
  }
  return {};
}

Context& ContextFor(const Image& image) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<std::pair<int, int>, Context>;
  const std::lock_guard lock(mutex);
  const Context fresh{contexts.size(), image.arch, image.sm_count, image.shared_bytes};
  return contexts.try_emplace({image.arch, image.sm_count}, fresh).first->second;
}

std::atomic<uint32_t> seed_shift;  // Lets one compiled program run in many orders.

ffi::Error Execute(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view encoded) try {
  static Launcher& launcher = *new Launcher(FakeDriver());
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    const ffi::AnyBuffer operand = *operands.get<ffi::AnyBuffer>(i);
    buffers.push_back({operand.untyped_data(), operand.size_bytes()});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    ffi::Result<ffi::AnyBuffer> result = *results.get<ffi::AnyBuffer>(i);
    buffers.push_back({result->untyped_data(), result->size_bytes()});
  }
  const jaxattn::Plan plan = jaxattn::DecodePlan(encoded);
  const Image image = ImageOf(plan);
  ThisDriverThread() = {};
  const uint32_t seed = image.seed + seed_shift;
  const std::string error = RunOnCopies(launcher, ContextFor(image), seed, plan, buffers, operands.size());
  return error.empty() ? ffi::Error::Success() : ffi::Error::Internal("simulator: " + error);
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(Text("simulator: ", error.what()));
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(SimulatorExecute, Execute,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("plan"));

extern "C" void SimulatorShiftSeeds(uint32_t shift) { seed_shift = shift; }

// `_Request` in runtime.py has the same layout.
struct Request {
  Launcher* launcher;
  Context *context, *current;
  const char* plan;
  size_t plan_bytes;
  const Buffer *buffers, *whole;
  size_t buffer_count, inputs;
  uint32_t seed;
  bool load_only;
  const char* failing_call;
  // The answers, valid until the thread's next request.
  const char *error, *calls;
  bool context_restored;
};

extern "C" Launcher* SimulatorNewLauncher() { return new Launcher(FakeDriver()); }

extern "C" void SimulatorRun(Request& request) {
  static thread_local std::string error;
  const std::vector<Context*> before(request.current ? 1 : 0, request.current);
  DriverThread& thread = ThisDriverThread() = {before, "", request.failing_call};
  error.clear();
  try {
    const jaxattn::Plan plan = jaxattn::DecodePlan({request.plan, request.plan_bytes});
    if (request.load_only) {
      Stream stream{request.context, request.seed};
      request.launcher->Load(plan, &stream);
    } else {
      const std::vector<Buffer> buffers(request.buffers, request.buffers + request.buffer_count);
      error =
          RunOnCopies(*request.launcher, *request.context, request.seed, plan, buffers, request.inputs, request.whole);
    }
  } catch (const std::exception& thrown) {
    error = thrown.what();
  }
  request.error = error.c_str();
  request.calls = thread.calls.c_str();
  request.context_restored = thread.contexts == before;
}

#pragma GCC visibility pop

}  // namespace simulator::cuda
