// What the handlers share: a custom call's buffers, and exceptions as XLA's errors.
#pragma once

#include "plan.h"
#include "xla/ffi/api/ffi.h"

namespace jaxattn {

namespace ffi = xla::ffi;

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

inline std::vector<Buffer> Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results) {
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

}  // namespace jaxattn
