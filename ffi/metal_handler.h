// The XLA FFI handler, for the CPU platform, that runs the plan in a custom call's "plan" attribute on a Mac's GPU.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* JaxattnMetalExecute(XLA_FFI_CallFrame* frame);
