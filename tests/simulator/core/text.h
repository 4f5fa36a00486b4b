#pragma once

#include <sstream>
#include <string>

namespace simulator {

template <typename... Parts>
__attribute__((noinline, cold)) std::string Text(Parts... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace simulator
