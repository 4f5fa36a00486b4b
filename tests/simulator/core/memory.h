// A device's buffers: copies of the host's, placed so that a stray access is noticed.
#pragma once

#include <cstddef>
#include <deque>
#include <string>

namespace simulator {

// Bytes of this value are a NaN in every floating-point type, and -1 as an integer.
constexpr unsigned char kPoison = 0xff;

// Maps readable and writable pages, with `guard_bytes` on either side that are neither.
char* MapBetweenGuards(size_t bytes, size_t guard_bytes);

// A buffer that ends within 16 bytes of a guard. The slack there and before its start is poison, which must not change.
class GuardedBuffer {
 public:
  // With `contents` the buffer is a read-only input; without, it is an output and starts as poison.
  GuardedBuffer(std::string name, size_t bytes, const void* contents);
  ~GuardedBuffer();
  GuardedBuffer(const GuardedBuffer&) = delete;

  char* data() const { return data_; }
  bool Holds(const char* address, size_t bytes, bool writing) const;
  bool IsNear(const char* address) const;
  std::string Describe(const char* address) const;
  // The first byte of the slack that has changed, or null.
  const char* Damage() const;

 private:
  const std::string name_;
  const size_t bytes_, mapped_bytes_;
  const bool read_only_;
  char *const pages_, *const data_;
};

class Memory {
 public:
  char* Add(std::string name, size_t bytes, const void* contents) {
    return buffers_.emplace_back(std::move(name), bytes, contents).data();
  }
  bool Holds(const void* address, size_t bytes, bool writing) const;
  // Says where an address lies, such as "byte 4100 of output 1, which has 4096".
  std::string Describe(const void* address) const;
  // Throws std::runtime_error if anything has been written next to a buffer.
  void CheckSlack() const;

 private:
  std::deque<GuardedBuffer> buffers_;
};

}  // namespace simulator
