// mma.sync and wgmma. Each warp of a warpgroup computes its own 16 rows of a wgmma, at the wait that covers it.
//
// In the layouts, g = lane / 4 and t = lane % 4.
#include <cstring>

#include "cuda/block.h"
#include "cuda/formats.h"

namespace simulator::cuda {
namespace {

constexpr int kRows = 16, kDepth = 16;

using Eight = float __attribute__((vector_size(32)));
using MatrixA = float[kRows][kDepth];

template <size_t N>
void Widen(Format format, const uint16_t* from, float* to) {
  if (format == Format::kBf16) {
    for (size_t i = 0; i < N; ++i) to[i] = FromBf16(from[i]);
  } else {
    for (size_t i = 0; i < N; ++i) to[i] = FromF16(from[i]);
  }
}

// Adds the matmul of A and eight columns of B to the four accumulators at `offset` in each lane's array.
template <int DEPTH>
void MultiplyAdd(const MatrixA& a, const Eight (&b)[kDepth], float* const* lanes, int offset, bool accumulate) {
  alignas(Eight) float sums[kRows][8], c[kRows][8] = {};
  for (int first = 0; first < kRows; first += 8) {
    Eight rows[8] = {};
    for (int k = 0; k < DEPTH; ++k) {
      for (int row = 0; row < 8; ++row) rows[row] += a[first + row][k] * b[k];
    }
    std::memcpy(sums[first], rows, sizeof rows);
  }
  for (int l = 0; l < kLanes && accumulate; ++l) {
    for (int half = 0; half < 2; ++half) std::memcpy(&c[l / 4 + 8 * half][l % 4 * 2], lanes[l] + offset + 2 * half, 8);
  }
  // Tensor cores round the sum towards zero.
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < 8; ++i)
      c[row][i] = BitCast<double>(BitCast<u64>(double(c[row][i]) + sums[row][i]) & ~0ull << 29);
  }
  for (int l = 0; l < kLanes; ++l) {
    for (int half = 0; half < 2; ++half) std::memcpy(lanes[l] + offset + 2 * half, &c[l / 4 + 8 * half][l % 4 * 2], 8);
  }
}

// Register i of a lane holds row g + 8 (i % 2), and the t-th word of the (i / 2)-th half of the columns.
template <typename RegistersOf>
void GatherA(Format format, RegistersOf registers_of, MatrixA& a) {
  u32 words[kRows][8];
  for (int l = 0; l < kLanes; ++l) {
    for (int i = 0; i < 4; ++i) words[l / 4 + i % 2 * 8][l % 4 + i / 2 * 4] = registers_of(l)[i];
  }
  if (format != Format::kTf32) return Widen<kRows * kDepth>(format, reinterpret_cast<uint16_t*>(words), a[0]);
  for (int row = 0; row < kRows; ++row) {
    for (int k = 0; k < 8; ++k) a[row][k] = FromTf32(words[row][k]);
  }
}

// A wgmma operand in shared memory. It is made of 8 x 8 core matrices, each eight chunks along its contiguous axis.
class SharedOperand {
 public:
  SharedOperand(u64 descriptor, bool transposed, uint64_t issued_at)
      : start_(Field(descriptor, 0)),
        leading_(Field(descriptor, 16)),
        stride_(Field(descriptor, 32)),
        swizzle_(descriptor >> 62 ? 256 >> (descriptor >> 62) : 0),
        transposed_(transposed),
        issued_at_(issued_at) {
    if (descriptor & 0x3fffc000c000c000) Fail("a wgmma descriptor has stray bits: 0x", std::hex, descriptor);
  }

  // Elements [k][i] for the eight rows of A, or columns of B, from 8 `core` on.
  void Read(int core, uint16_t (&to)[kDepth][8]) const {
    SharedMemory& shared = ThisBlock().shared;
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < 8; ++i) {
        const u32 address = start_ + CoreOffset(core, half) + i * (swizzle_ ? swizzle_ : kChunkBytes);
        const char* chunk = shared.ReadAsync(Swizzled(address, swizzle_), issued_at_, "wgmma");
        if (transposed_) {
          std::memcpy(to[8 * half + i], chunk, kChunkBytes);
        } else {
          for (int k = 0; k < 8; ++k) std::memcpy(&to[8 * half + k][i], chunk + 2 * k, 2);
        }
      }
    }
  }

 private:
  static u32 Field(u64 descriptor, int bit) { return (descriptor >> bit & 0x3fff) * kChunkBytes; }

  u32 CoreOffset(int core, int half) const {
    if (!swizzle_) return core * stride_ + half * leading_;
    if (!transposed_) return core * stride_ + half * kChunkBytes;
    const u32 across = core * kChunkBytes;
    return across / swizzle_ * leading_ + across % swizzle_ + half * stride_;
  }

  const u32 start_, leading_, stride_, swizzle_;
  const bool transposed_;
  const uint64_t issued_at_;
};

void FinishWgmma(Thread* const* lanes, size_t index) {
  const PendingWgmma& first = lanes[0]->wgmmas[index];
  const WgmmaOperands& op = first.operands;
  float* accumulators[kLanes];
  uint64_t issued_at = 0;  // The instruction issues when the last lane gets to it.
  for (int l = 0; l < kLanes; ++l) {
    const PendingWgmma& own = lanes[l]->wgmmas[index];
    const WgmmaOperands& other = own.operands;
    if (other.a != op.a || other.b != op.b || other.n != op.n || other.accumulate != op.accumulate) {
      Fail("divergence: lanes 0 and ", l, " of a warp give a wgmma different operands");
    }
    accumulators[l] = other.d;
    issued_at = std::max(issued_at, own.issued_at);
    for (int i = 0; i < 4 && other.a_registers; ++i) {
      const u32* a = other.a_registers + i;
      if (*a != own.a_at_issue[i]) lanes[l]->changed_registers.push_back({a, *a});
    }
  }

  MatrixA a;
  uint16_t narrow[kDepth][8];
  Eight wide[kDepth];
  if (op.a_registers) {
    GatherA(op.format, [&](int l) { return lanes[l]->wgmmas[index].a_at_issue; }, a);
  } else {
    const SharedOperand source(op.a, op.transpose_a, issued_at);
    // Nothing promises that a warp reads only its own rows, so all 64 must stay as they are.
    for (int core = 0; core < 8; ++core) {
      source.Read(core, narrow);
      if (core / 2 != ThisFiber().index / kLanes % 4) continue;
      Widen<kDepth * 8>(op.format, narrow[0], reinterpret_cast<float*>(wide));
      for (int i = 0; i < 8 * kDepth; ++i) a[core % 2 * 8 + i % 8][i / 8] = wide[i / 8][i % 8];
    }
  }
  const SharedOperand source(op.b, op.transpose_b, issued_at);
  for (int core = 0; core < op.n / 8; ++core) {
    source.Read(core, narrow);
    Widen<kDepth * 8>(op.format, narrow[0], reinterpret_cast<float*>(wide));
    MultiplyAdd<kDepth>(a, wide, accumulators, 4 * core, op.accumulate);
  }
}

}  // namespace

void Mma(Format format, float* c, const u32* a, u32 b0, u32 b1) noexcept {
  struct Lane {
    float* c;
    const u32* a;
    u32 b[2];
  } lane{c, a, {b0, b1}};
  MeetWholeWarp("mma.sync", lane, [&](Lane* const* lanes) {
    MatrixA left;
    Eight right[kDepth];
    float* accumulators[kLanes];
    GatherA(format, [&](int l) { return lanes[l]->a; }, left);
    for (int l = 0; l < kLanes; ++l) accumulators[l] = lanes[l]->c;
    // Register i of a lane holds column g, and the t-th word of the i-th half of the rows.
    if (format == Format::kTf32) {
      for (int l = 0; l < kLanes; ++l) {
        for (int i = 0; i < 2; ++i) right[l % 4 + 4 * i][l / 4] = FromTf32(lanes[l]->b[i]);
      }
      return MultiplyAdd<kDepth / 2>(left, right, accumulators, 0, true);
    }
    uint16_t narrow[kDepth][8];
    for (int l = 0; l < kLanes; ++l) {
      for (int i = 0; i < 4; ++i) narrow[l % 4 * 2 + i / 2 * 8 + i % 2][l / 4] = lanes[l]->b[i / 2] >> i % 2 * 16;
    }
    Widen<kDepth * 8>(format, narrow[0], reinterpret_cast<float*>(right));
    MultiplyAdd<kDepth>(left, right, accumulators, 0, true);
  });
}

void WgmmaIssue(const WgmmaOperands& operands) noexcept {
  Thread& thread = ThisThread();
  PendingWgmma pending{operands, {}, ThisBlock().shared.now(), thread.wgmma_groups};
  if (operands.a_registers) std::memcpy(pending.a_at_issue, operands.a_registers, sizeof pending.a_at_issue);
  thread.wgmmas.push_back(pending);
  thread.changed_registers.clear();
}

void WgmmaCommit() noexcept { ++ThisThread().wgmma_groups; }

void WgmmaWait(int pending) noexcept {
  Scheduler::Current().Yield();  // A warp that was released too early runs here, so that its race shows.
  MeetWholeWarp("wgmma_wait", ThisThread(), [&](Thread* const* lanes) {
    const std::vector<PendingWgmma>& queue = lanes[0]->wgmmas;
    for (int l = 0; l < kLanes; ++l) {
      if (lanes[l]->wgmmas.size() != queue.size()) Fail("divergence: only some lanes of a warp have issued a wgmma");
    }
    size_t done = 0;
    while (done < queue.size() && queue[done].group < lanes[0]->wgmma_groups - pending) FinishWgmma(lanes, done++);
    for (int l = 0; l < kLanes; ++l) lanes[l]->wgmmas.erase(lanes[l]->wgmmas.begin(), lanes[l]->wgmmas.begin() + done);
  });
}

// A change in operand A's memory before the wait proves nothing: it may have been a temporary, which on a GPU would
// keep its registers. A pin after the wait shows that the variable is still alive.
void PinRegisters(const u32* registers, int count) noexcept {
  for (const auto& [address, value] : ThisThread().changed_registers) {
    if (address >= registers && address < registers + count && *address == value) {
      Fail("race: these registers were written between the issue of a wgmma that reads them and its wait");
    }
  }
}

}  // namespace simulator::cuda
