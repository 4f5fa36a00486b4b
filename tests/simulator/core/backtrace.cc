#include "core/backtrace.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "core/text.h"

namespace simulator {

std::string Backtrace(const void* kernel, const void* instruction, const void* frame, const Stack& stack) {
  Dl_info library;
  if (!dladdr(kernel, &library) || std::strchr(library.dli_fname, '\'')) return "";
  std::string offsets;
  const auto add_offset = [&](const char* address) {
    Dl_info found;
    if (dladdr(address, &found) && found.dli_fbase == library.dli_fbase) {
      offsets += Text(" ", std::hex, address - static_cast<const char*>(library.dli_fbase));
    }
  };
  add_offset(static_cast<const char*>(instruction));
  struct Frame {
    const Frame* caller;
    const char* return_address;
  };
  const void *low = stack.bottom(), *high = stack.top() - sizeof(Frame);
  for (auto* at = static_cast<const Frame*>(frame); at > low && at <= high; low = at, at = at->caller) {
    add_offset(at->return_address - 1);
  }
  if (offsets.empty()) return "";

  std::string lines;
  if (FILE* pipe = popen(Text("addr2line -is -e '", library.dli_fname, "'", offsets, " 2>/dev/null").c_str(), "r")) {
    for (char line[256]; std::fgets(line, sizeof line, pipe);) {
      lines += "\n      at " + std::string(line, std::strcspn(line, " \n"));
    }
    pclose(pipe);
  }
  return lines;
}

}  // namespace simulator
