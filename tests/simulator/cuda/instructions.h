// What the stand-ins in ptx/ call. Every kernel includes this file, so it includes nothing.
#pragma once

#pragma GCC visibility push(default)
namespace simulator::cuda {

using u32 = unsigned;
using u64 = unsigned long long;

enum class Format { kBf16, kF16, kTf32 };

// The address of a CTA's first byte of shared memory. On a GPU it need not be 0 either.
constexpr u32 kSharedBase = 1024;

// threads.cc
int ThreadIndex() noexcept;
u32 BlockIndex() noexcept;
u32 BlockCount() noexcept;
void SyncWarp() noexcept;
void SyncBlock() noexcept;
void NamedBarrier(int id, int threads, bool wait) noexcept;
u64 Shuffle(u64 value, int from_lane) noexcept;
u32 Ballot(bool vote) noexcept;
bool ElectOne() noexcept;
void SetRegisters(int registers, bool grow) noexcept;
u32 FetchIncrement(u32* counter) noexcept;
u32 LoadAcquire(const u32* counter) noexcept;
[[noreturn]] void Trap() noexcept;

// arithmetic.cc
float Exp2(float x) noexcept;
float Log2(float x) noexcept;
float Reciprocal(float x) noexcept;
u32 Pack(Format format, float low, float high) noexcept;
float Unpack(Format format, u32 bits) noexcept;

// shared_memory.cc
const void* SharedForLoad(u32 address, u32 bytes, u32 alignment) noexcept;
void* SharedForStore(u32 address, u32 bytes, u32 alignment) noexcept;
void LoadMatrices(u32* registers, u32 address, bool transpose) noexcept;
void StoreMatrices(u32 address, const u32* registers, bool transpose) noexcept;
void FenceAsyncShared() noexcept;

// copies.cc
void CopyAsync(u32 to, const void* from, u32 bytes, bool valid) noexcept;
void CommitCopies() noexcept;
void WaitCopies(int pending) noexcept;
void TmaLoad(u32 to, const void* map, const int* coordinates, int rank, u32 barrier) noexcept;
void TmaStore(const void* map, const int* coordinates, int rank, u32 from) noexcept;
void TmaPrefetch(const void* map) noexcept;
void BulkLoad(u32 to, const void* from, int bytes, u32 barrier) noexcept;
void BulkStore(void* to, u32 from, int bytes, bool add) noexcept;
void CommitStores() noexcept;
void WaitStores(bool written) noexcept;

// mbarrier.cc
void BarrierInit(u32 address, int arrivals) noexcept;
void BarrierArrive(u32 address, int expected_bytes, bool active) noexcept;
bool BarrierTryWait(u32 address, u32 parity) noexcept;

// tensor_cores.cc
struct WgmmaOperands {
  Format format;
  int n;
  float* d;
  const u32* a_registers;  // If null, A is in shared memory.
  u64 a, b;
  bool transpose_a, transpose_b, accumulate;
};
void Mma(Format format, float* c, const u32* a, u32 b0, u32 b1) noexcept;
void WgmmaIssue(const WgmmaOperands& operands) noexcept;
void WgmmaCommit() noexcept;
void WgmmaWait(int pending) noexcept;
void PinRegisters(const u32* registers, int count) noexcept;

}  // namespace simulator::cuda
#pragma GCC visibility pop
