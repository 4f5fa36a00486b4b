#include "objc.h"

#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "machine.h"
#include "sdk/apple_sdk.h"

namespace simulator::metal {
namespace {

struct Records {
  std::mutex mutex;
  std::map<std::string, long, std::less<>> counts;
  std::string misuses;
};

Records& TheRecords() {
  static Records& records = *new Records;
  return records;
}

void Count(std::string name, long change) {
  const std::lock_guard lock(TheRecords().mutex);
  TheRecords().counts[name] += change;
}

class Pool : public Object {
 public:
  Pool() : Object("pool"), outer_(std::exchange(innermost, this)) {}

  void Deallocate() override {
    if (std::exchange(innermost, outer_) != this) Misuse("a pool is released out of order, or by another thread");
    for (Object* object : std::exchange(objects, {})) object->Release();
  }

  static inline thread_local Pool* innermost = nullptr;
  std::vector<Object*> objects;

 private:
  Pool* const outer_;
};

class Error : public Object {
 public:
  explicit Error(const std::string& description) : Object("error"), description_(new String(description)) {}

  void* Answer(Message& message) override {
    return message.selector == "localizedDescription" ? description_ : Object::Answer(message);
  }
  void Deallocate() override { description_->Release(); }

 private:
  Object* const description_;
};

class Class : public Object {
 public:
  explicit Class(const char* name) : Object("class"), name_(name) {}

  void* Answer(Message& message) override {
    if (message.selector == "alloc" && name_ == "NSAutoreleasePool") return static_cast<Object*>(new Pool);
    if (message.selector == "alloc" && name_ == "MTLCompileOptions") return NewCompileOptions();
    if (message.selector == "stringWithCString:encoding:" && name_ == "NSString") {
      return (new String(message.Next<const char*>()))->Autorelease();
    }
    return Object::Answer(message);
  }

 private:
  const std::string name_;
};

}  // namespace

Object::Object(const char* kind) : kind(kind) { Count(Text("live ", kind), 1); }

void* Object::Send(Message& message) {
  Count(std::string(message.selector), 1);
  if (references_ <= 0) return Misuse(Text(message.selector, " is sent to a released ", kind)), nullptr;
  if (message.selector == "retain") return Retain();
  if (message.selector == "release") return Release(), nullptr;
  if (message.selector == "init") return this;
  return Answer(message);
}

Object* Object::Retain() {
  ++references_;
  return this;
}

void Object::Release() {
  const int left = --references_;
  if (left < 0) Misuse(Text("a ", kind, " is released too often"));
  if (left != 0) return;
  Deallocate();
  Count(Text("live ", kind), -1);
}

Object* Object::Autorelease() {
  if (Pool::innermost) {
    Pool::innermost->objects.push_back(this);
  } else {
    Misuse(Text("a ", kind, " is autoreleased with no pool in place"));
  }
  return this;
}

void* Object::Answer(Message& message) { return Misuse(Text("a ", kind, " has no ", message.selector)), nullptr; }

double Object::AnswerWithDouble(std::string_view selector) { return Misuse(Text("a ", kind, " has no ", selector)), 0; }

void* String::Answer(Message& message) {
  return message.selector == "UTF8String" ? text.data() : Object::Answer(message);
}

Object* NewError(const std::string& description) { return (new Error(description))->Autorelease(); }

void Misuse(const std::string& what) {
  const std::lock_guard lock(TheRecords().mutex);
  TheRecords().misuses += "misuse " + what + "\n";
}

std::string Report() {
  const std::lock_guard lock(TheRecords().mutex);
  std::string report;
  for (const auto& [name, count] : TheRecords().counts) report += Text(name, " ", count, "\n");
  return report + std::exchange(TheRecords().misuses, "");
}

}  // namespace simulator::metal

using simulator::metal::Object;

// A selector is its name, which metal-cpp gives as a literal.
SEL sel_registerName(const char* name) { return reinterpret_cast<SEL>(name); }
void* objc_lookUpClass(const char* name) { return static_cast<Object*>(new simulator::metal::Class(name)); }
void* objc_getProtocol(const char*) { return nullptr; }

// On x86-64 a variadic function finds its arguments where any other does.
void* objc_msgSend(void* self, SEL selector, ...) {
  if (!self) return nullptr;
  simulator::metal::Message message{reinterpret_cast<const char*>(selector)};
  va_start(message.arguments, selector);
  void* answer = static_cast<Object*>(self)->Send(message);
  va_end(message.arguments);
  return answer;
}

double objc_msgSend_fpret(void* self, SEL selector) {
  return self ? static_cast<Object*>(self)->AnswerWithDouble(reinterpret_cast<const char*>(selector)) : 0;
}

void objc_msgSend_stret() { std::abort(); }
