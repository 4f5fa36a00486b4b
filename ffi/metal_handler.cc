#include "metal_handler.h"

#include "metal_launcher.h"
#include "xla_call.h"

namespace jaxattn::metal {
namespace {

ffi::Error Execute(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view plan) {
  return Guarded([&] { Run(DecodePlan(plan), Buffers(operands, results), operands.size()); });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxattnMetalExecute, Execute,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("plan"));

}  // namespace jaxattn::metal
