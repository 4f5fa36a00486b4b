#include "core/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "core/text.h"

namespace simulator {
namespace {

constexpr size_t kBufferGuardBytes = 16 << 20, kBufferAlignment = 16;

size_t RoundUp(size_t x, size_t multiple) { return (x + multiple - 1) / multiple * multiple; }

}  // namespace

char* MapBetweenGuards(size_t bytes, size_t guard_bytes) {
  void* all = mmap(nullptr, bytes + 2 * guard_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (all == MAP_FAILED || mprotect(static_cast<char*>(all) + guard_bytes, bytes, PROT_READ | PROT_WRITE) != 0) {
    throw std::runtime_error(Text("the simulator cannot map ", bytes, " bytes"));
  }
  madvise(all, bytes + 2 * guard_bytes, MADV_NOHUGEPAGE);  // Little of a stack is ever touched.
  return static_cast<char*>(all) + guard_bytes;
}

GuardedBuffer::GuardedBuffer(std::string name, size_t bytes, const void* contents)
    : name_(std::move(name)),
      bytes_(bytes),
      mapped_bytes_(RoundUp(bytes, getpagesize())),
      read_only_(contents),
      pages_(MapBetweenGuards(mapped_bytes_, kBufferGuardBytes)),
      data_(pages_ + mapped_bytes_ - RoundUp(bytes, kBufferAlignment)) {
  std::memset(pages_, kPoison, mapped_bytes_);
  if (read_only_) {
    std::memcpy(data_, contents, bytes);
    mprotect(pages_, mapped_bytes_, PROT_READ);
  }
}

GuardedBuffer::~GuardedBuffer() { munmap(pages_ - kBufferGuardBytes, mapped_bytes_ + 2 * kBufferGuardBytes); }

bool GuardedBuffer::Holds(const char* address, size_t bytes, bool writing) const {
  return address >= data_ && address + bytes <= data_ + bytes_ && !(writing && read_only_);
}

bool GuardedBuffer::IsNear(const char* address) const {
  return address >= pages_ - kBufferGuardBytes && address < pages_ + mapped_bytes_ + kBufferGuardBytes;
}

std::string GuardedBuffer::Describe(const char* address) const {
  return Text("byte ", address - data_, " of ", name_, ", which has ", bytes_, read_only_ ? " and is read-only" : "");
}

const char* GuardedBuffer::Damage() const {
  const auto changed = [](unsigned char byte) { return byte != kPoison; };
  if (const char* found = std::find_if(pages_, data_, changed); found != data_) return found;
  const char* found = std::find_if(data_ + bytes_, pages_ + mapped_bytes_, changed);
  return found != pages_ + mapped_bytes_ ? found : nullptr;
}

bool Memory::Holds(const void* address, size_t bytes, bool writing) const {
  return std::any_of(buffers_.begin(), buffers_.end(), [&](const GuardedBuffer& buffer) {
    return buffer.Holds(static_cast<const char*>(address), bytes, writing);
  });
}

std::string Memory::Describe(const void* address) const {
  const char* byte = static_cast<const char*>(address);
  for (const GuardedBuffer& buffer : buffers_) {
    if (buffer.IsNear(byte)) return buffer.Describe(byte);
  }
  return Text("address ", address, ", which is near no buffer");
}

void Memory::CheckSlack() const {
  for (const GuardedBuffer& buffer : buffers_) {
    if (const char* byte = buffer.Damage()) {
      throw std::runtime_error("out-of-bounds write to global memory, at " + buffer.Describe(byte));
    }
  }
}

}  // namespace simulator
