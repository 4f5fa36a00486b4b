// The library's entry points: jaxattn's FFI handler behind guarded buffers, and what ffi/module.cc would offer Python.
#include <cstring>
#include <vector>

#include "machine.h"
#include "metal_handler.h"
#include "metal_launcher.h"
#include "objc.h"

namespace simulator::metal {

Machine machine;
thread_local Memory* call_memory = nullptr;

namespace {

// Runs `body` with the buffers replaced by guarded copies, of which the first `inputs` are read-only.
template <typename Body>
void OnCopies(const std::vector<jaxattn::Buffer>& host, size_t inputs, Body body) {
  if (!machine.guards) return body(host);
  Memory memory;
  std::vector<jaxattn::Buffer> copies;
  for (size_t i = 0; i < host.size(); ++i) {
    const std::string name = i < inputs ? Text("input ", i) : Text("output ", i - inputs);
    copies.push_back({memory.Add(name, host[i].bytes, i < inputs ? host[i].address : nullptr), host[i].bytes});
  }
  struct Scope {
    ~Scope() { call_memory = nullptr; }
  } scope;
  call_memory = &memory;
  body(copies);
  for (size_t i = inputs; i < host.size(); ++i) {
    if (host[i].bytes) std::memcpy(host[i].address, copies[i].address, host[i].bytes);
  }
}

uint64_t Bytes(const XLA_FFI_Buffer& buffer) {
  uint64_t bytes = 1;
  for (auto dtype : {XLA_FFI_DataType_S16, XLA_FFI_DataType_U16, XLA_FFI_DataType_F16, XLA_FFI_DataType_BF16}) {
    if (buffer.dtype == dtype) bytes = 2;
  }
  for (auto dtype : {XLA_FFI_DataType_S32, XLA_FFI_DataType_U32, XLA_FFI_DataType_F32}) {
    if (buffer.dtype == dtype) bytes = 4;
  }
  for (auto dtype : {XLA_FFI_DataType_S64, XLA_FFI_DataType_U64, XLA_FFI_DataType_F64}) {
    if (buffer.dtype == dtype) bytes = 8;
  }
  for (int axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

// Returns a newline and the text that `body` returns. If `body` throws, returns the exception that nanobind would raise
// ("ValueError" or "RuntimeError"), a newline and the message.
template <typename Body>
const char* Outcome(Body body) {
  static thread_local std::string text;
  try {
    text = "\n" + body();
  } catch (const std::invalid_argument& error) {
    text = Text("ValueError\n", error.what());
  } catch (const std::exception& error) {
    text = Text("RuntimeError\n", error.what());
  }
  return text.c_str();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

XLA_FFI_Error* SimulatedMacExecute(XLA_FFI_CallFrame* frame) {
  const auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) return JaxattnMetalExecute(frame);
  std::vector<XLA_FFI_Buffer> buffers;
  for (int i = 0; i < frame->args.size; ++i) buffers.push_back(*static_cast<XLA_FFI_Buffer*>(frame->args.args[i]));
  for (int i = 0; i < frame->rets.size; ++i) buffers.push_back(*static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i]));
  std::vector<jaxattn::Buffer> host;
  for (const XLA_FFI_Buffer& buffer : buffers) host.push_back({buffer.data, Bytes(buffer)});

  XLA_FFI_Error* error;
  OnCopies(host, frame->args.size, [&](const std::vector<jaxattn::Buffer>& copies) {
    std::vector<void*> pointers;
    for (size_t i = 0; i < buffers.size(); ++i) buffers[i].data = copies[i].address, pointers.push_back(&buffers[i]);
    XLA_FFI_CallFrame changed = *frame;
    changed.args.args = pointers.data();
    changed.rets.rets = pointers.data() + frame->args.size;
    error = JaxattnMetalExecute(&changed);
  });
  return error;
}

Machine* SimulatedMacSettings() { return &machine; }

const char* SimulatedMacReport() { return Outcome(Report); }

const char* SimulatedMacDevice() { return Outcome(jaxattn::metal::DeviceName); }

const char* SimulatedMacTotals() {
  return Outcome([] { return Text(jaxattn::metal::GpuTotals().calls, " ", jaxattn::metal::GpuTotals().nanoseconds); });
}

const char* SimulatedMacLoad(const char* plan, size_t bytes) {
  return Outcome([&] { return jaxattn::metal::Load(jaxattn::DecodePlan({plan, bytes})), std::string(); });
}

const char* SimulatedMacRun(const char* plan, size_t bytes, const jaxattn::Buffer* buffers, size_t count,
                            size_t inputs) {
  return Outcome([&] {
    OnCopies({buffers, buffers + count}, inputs, [&](const std::vector<jaxattn::Buffer>& copies) {
      jaxattn::metal::Run(jaxattn::DecodePlan({plan, bytes}), copies, inputs);
    });
    return std::string();
  });
}
}
#pragma GCC visibility pop

}  // namespace simulator::metal
