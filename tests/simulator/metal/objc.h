// A fake Objective-C runtime: objects that count their references, autorelease pools, and a record of every misuse.
#pragma once

#include <atomic>
#include <cstdarg>
#include <string>
#include <string_view>

#include "core/text.h"

namespace simulator::metal {

// The arguments of a message, to be taken in order.
struct Message {
  std::string_view selector;
  va_list arguments;

  template <typename T = size_t>
  T Next() {
    return va_arg(arguments, T);
  }
};

// An object starts with one reference. It is never freed, so that a message after its last release is noticed.
class Object {
 public:
  explicit Object(const char* kind);

  void* Send(Message& message);
  Object* Retain();
  void Release();
  Object* Autorelease();

  // Returns what the method returns. Integers travel in the same register as pointers.
  virtual void* Answer(Message& message);
  virtual double AnswerWithDouble(std::string_view selector);
  virtual void Deallocate() {}

  const char* const kind;

 private:
  std::atomic<int> references_ = 1;
};

inline void* Integer(uint64_t value) { return reinterpret_cast<void*>(value); }

class String : public Object {
 public:
  explicit String(std::string text) : Object("string"), text(std::move(text)) {}
  void* Answer(Message& message) override;
  void Deallocate() override { std::string().swap(text); }

  std::string text;
};

// Makes an NSError that is autoreleased, as Metal's are.
Object* NewError(const std::string& description);

// framework.cc implements this, with the rest of Metal.
Object* NewCompileOptions();

// Records something that would crash, abort or leak on a Mac.
void Misuse(const std::string& what);

// Returns a line "<name> <count>" for each "live <kind>" of object and for each selector that has been sent. A line
// "misuse <what>" follows for each misuse since the last report.
std::string Report();

}  // namespace simulator::metal
