// Says where in a kernel's source a thread is.
#pragma once

#include <string>

#include "core/fiber.h"

namespace simulator {

// A line for each call that leads to `instruction` (which may be null) and to `frame`, innermost first, as far as they
// lie in the library that holds `kernel`. The result is empty if addr2line is not installed.
std::string Backtrace(const void* kernel, const void* instruction, const void* frame, const Stack& stack);

}  // namespace simulator
