#include "cuda/shared_memory.h"

#include <cstring>

#include "cuda/block.h"

namespace simulator::cuda {

SharedMemory::SharedMemory(u32 bytes) : bytes_(bytes, kPoison), chunks_(bytes / kChunkBytes + 1) {}

void SharedMemory::CheckBounds(u32 address, u32 bytes, u32 alignment) const {
  const int offset = address - kSharedBase;
  if (offset < 0 || size_t(offset) + bytes > bytes_.size()) {
    Fail("out-of-bounds access to shared memory: ", bytes, " bytes at offset ", offset, " of ", bytes_.size());
  }
  if (address & (alignment - 1)) {
    Fail("misaligned access to shared memory: offset ", offset, " is not a multiple of ", alignment);
  }
}

void SharedMemory::CheckSettled(u32 address, u32 bytes, const char* access) {
  for (const Chunk *chunk = &ChunkAt(address), *last = &ChunkAt(address + bytes - 1); chunk <= last; ++chunk) {
    if (chunk->filling) {
      Fail("race: ", access, " shared memory at offset ", address - kSharedBase, " while a load into it is in flight");
    }
  }
}

void SharedMemory::NoteWrite(u32 address, u32 bytes, bool needs_fence) {
  const int16_t writer = needs_fence ? ThisFiber().index : -1;
  for (u32 at = address & -kChunkBytes; at < address + bytes; at += kChunkBytes) {
    Chunk& chunk = ChunkAt(at);
    if (needs_fence && chunk.unfenced_writer != writer) ThisThread().unfenced.push_back(at);
    chunk = {++clock_, writer, false};
  }
}

const char* SharedMemory::Load(u32 address, u32 bytes, u32 alignment) {
  CheckBounds(address, bytes, alignment);
  CheckSettled(address, bytes, "a load reads");
  return At(address);
}

char* SharedMemory::Store(u32 address, u32 bytes, u32 alignment) {
  CheckBounds(address, bytes, alignment);
  CheckSettled(address, bytes, "a store writes");
  NoteWrite(address, bytes, true);
  return At(address);
}

void SharedMemory::Fence() {
  for (u32 address : ThisThread().unfenced) {
    if (Chunk& chunk = ChunkAt(address); chunk.unfenced_writer == ThisFiber().index) {
      chunk.unfenced_writer = -1;
      chunk.written_at = ++clock_;
    }
  }
  ThisThread().unfenced.clear();
}

void SharedMemory::BeginFill(u32 address, u32 bytes) {
  CheckBounds(address, bytes, bytes);
  std::memset(At(address), kPoison, bytes);
  // After a smaller copy, the rest of the chunk may still be in rightful use.
  if (bytes == kChunkBytes) ChunkAt(address).filling = true;
}

char* SharedMemory::EndFill(u32 address, u32 bytes, bool needs_fence) {
  NoteWrite(address, bytes, needs_fence);
  return At(address);
}

const char* SharedMemory::ReadAsync(u32 address, uint64_t issued_at, const char* reader) {
  CheckBounds(address, kChunkBytes, kChunkBytes);
  const Chunk& chunk = ChunkAt(address);
  if (chunk.filling || chunk.written_at > issued_at) {
    Fail("race: shared memory at offset ", address - kSharedBase, chunk.filling ? " is being loaded" : " was written",
         " between the issue of a ", reader, " that reads it and its wait");
  }
  if (chunk.unfenced_writer >= 0) {
    Fail("a ", reader, " reads shared memory at offset ", address - kSharedBase, ", which thread ",
         chunk.unfenced_writer, " wrote with no fence_async_shared after");
  }
  return At(address);
}

const void* SharedForLoad(u32 address, u32 bytes, u32 alignment) noexcept {
  return ThisBlock().shared.Load(address, bytes, alignment);
}

void* SharedForStore(u32 address, u32 bytes, u32 alignment) noexcept {
  return ThisBlock().shared.Store(address, bytes, alignment);
}

void FenceAsyncShared() noexcept { ThisBlock().shared.Fence(); }

namespace {

// A lane names one row of one of four matrices, and holds two elements of each.
struct MatrixLane {
  char* row;
  char* registers;
};

// Calls copy(place in shared memory, place in a register, bytes) for all elements.
template <typename Copy>
void MoveMatrices(const char* name, MatrixLane lane, bool transpose, Copy copy) {
  MeetWholeWarp(name, lane, [&](MatrixLane* const* lanes) {
    for (int l = 0; l < kLanes; ++l) {
      for (int i = 0; i < 4; ++i) {
        char* in_register = lanes[l]->registers + 4 * i;
        if (transpose) {
          for (int half = 0; half < 2; ++half)
            copy(lanes[8 * i + l % 4 * 2 + half]->row + l / 4 * 2, in_register + 2 * half, 2);
        } else {
          copy(lanes[8 * i + l / 4]->row + l % 4 * 4, in_register, 4);
        }
      }
    }
  });
}

}  // namespace

void LoadMatrices(u32* registers, u32 address, bool transpose) noexcept {
  // Read on arrival: the instruction is no barrier to another lane's store.
  char row[kChunkBytes];
  std::memcpy(row, ThisBlock().shared.Load(address, kChunkBytes, kChunkBytes), kChunkBytes);
  MoveMatrices("ldmatrix", {row, reinterpret_cast<char*>(registers)}, transpose,
               [](const char* stored, char* in_register, int bytes) { std::memcpy(in_register, stored, bytes); });
}

void StoreMatrices(u32 address, const u32* registers, bool transpose) noexcept {
  char row[kChunkBytes];
  MoveMatrices("stmatrix", {row, reinterpret_cast<char*>(const_cast<u32*>(registers))}, transpose,
               [](char* stored, const char* in_register, int bytes) { std::memcpy(stored, in_register, bytes); });
  std::memcpy(ThisBlock().shared.Store(address, kChunkBytes, kChunkBytes), row, kChunkBytes);
}

}  // namespace simulator::cuda
