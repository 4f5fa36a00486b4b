// A CTA's shared memory, which remembers for each 16 bytes how and when they were last written.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/instructions.h"

namespace simulator::cuda {

constexpr u32 kChunkBytes = 16;

// Where TMA and wgmma find the byte that would otherwise be at `address`.
inline u32 Swizzled(u32 address, u32 swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - kChunkBytes)) : address;
}

// Each access fails the kernel if it is out of bounds, misaligned or in a race with an asynchronous one.
class SharedMemory {
 public:
  explicit SharedMemory(u32 bytes);

  // A logical clock that orders events. It grows with every write.
  uint64_t now() const { return clock_; }

  const char* Load(u32 address, u32 bytes, u32 alignment);
  char* Store(u32 address, u32 bytes, u32 alignment);
  // Makes the running thread's stores visible to TMA and wgmma.
  void Fence();

  // An asynchronous load poisons its destination at once and fills it later. cp.async needs a fence; TMA does not.
  void BeginFill(u32 address, u32 bytes);
  char* EndFill(u32 address, u32 bytes, bool needs_fence);
  // Reads a chunk for TMA or wgmma, which may have read it at any time since it was issued.
  const char* ReadAsync(u32 address, uint64_t issued_at, const char* reader);

  void CheckBounds(u32 address, u32 bytes, u32 alignment) const;

 private:
  struct Chunk {
    uint64_t written_at = 0;
    int16_t unfenced_writer = -1;
    bool filling = false;
  };

  Chunk& ChunkAt(u32 address) { return chunks_[(address - kSharedBase) / kChunkBytes]; }
  char* At(u32 address) { return &bytes_[address - kSharedBase]; }
  void CheckSettled(u32 address, u32 bytes, const char* access);
  void NoteWrite(u32 address, u32 bytes, bool needs_fence);

  std::vector<char> bytes_;
  std::vector<Chunk> chunks_;
  uint64_t clock_ = 0;
};

}  // namespace simulator::cuda
