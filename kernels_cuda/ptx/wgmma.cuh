// Hopper's asynchronous warpgroup MMA (wgmma).
#pragma once

#include "ptx/base.cuh"

// Call this before the first wgmma of a group, after any ordinary write to its registers.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Returns when at most the latest PENDING committed groups are unfinished.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Joins the halves of a matrix descriptor. Written in C++, the join would cost 64-bit additions.
template <u32 HIGH>
DEVICE u64 wgmma_descriptor(u32 low) {
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(HIGH));
  return descriptor;
}

// One m64nNk16 MMA of bf16 or f16: d = a b + (accumulate ? d : 0), for N a multiple of 16.
//
// In warp w of the warpgroup, d[i] is row 16 w + lane / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (lane % 4) + i % 2.
// Packed in pairs, d[8 k] to d[8 k + 7] are the four registers of A for the k-th step of a following GEMM.
// An operand in shared memory is transposed if its contracted axis is not its contiguous one.
template <typename T, int N>
struct Wgmma;

// An asm statement takes only literal text and a spelled-out operand list, hence the macros.
// clang-format off
#define WGMMA_TYPED(T, TYPES, N, I0, I1, I2, I3, I4, I5, I6)                                                \
  template <> struct Wgmma<T, N> {                                                                          \
    template <bool TRANSPOSE_A, bool TRANSPOSE_B>                                                           \
    static DEVICE void from_shared(float* d, u64 a, u64 b, bool accumulate) {                               \
      asm volatile("{.reg .pred p; setp.ne.b32 p, %" #I2 ", 0;"                                             \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32" TYPES " {" WGMMA_TEXT_##N "},"          \
                   "%" #I0 ", %" #I1 ", p, 1, 1, %" #I3 ", %" #I4 ";}"                                      \
                   : WGMMA_OUTPUTS_##N                                                                      \
                   : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(TRANSPOSE_A)), "n"(int(TRANSPOSE_B)));   \
    }                                                                                                       \
    template <bool TRANSPOSE_B>                                                                             \
    static DEVICE void from_registers(float* d, const u32* a, u64 b, bool accumulate) {                     \
      asm volatile("{.reg .pred p; setp.ne.b32 p, %" #I5 ", 0;"                                             \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32" TYPES " {" WGMMA_TEXT_##N "},"          \
                   "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", p, 1, 1, %" #I6 ";}"                \
                   : WGMMA_OUTPUTS_##N                                                                      \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)),              \
                     "n"(int(TRANSPOSE_B)));                                                                \
    }                                                                                                       \
  };
// The arguments are N, then the numbers of the seven operands that follow the N / 2 accumulators.
#define WGMMA(...) WGMMA_TYPED(bf16, ".bf16.bf16", __VA_ARGS__) WGMMA_TYPED(f16, ".f16.f16", __VA_ARGS__)
#define WGMMA_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

#define WGMMA_TEXT_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WGMMA_TEXT_32 WGMMA_TEXT_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_TEXT_48 WGMMA_TEXT_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WGMMA_TEXT_64 WGMMA_TEXT_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_TEXT_80 WGMMA_TEXT_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WGMMA_TEXT_96 WGMMA_TEXT_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WGMMA_TEXT_112 WGMMA_TEXT_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WGMMA_TEXT_128 WGMMA_TEXT_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_TEXT_144 WGMMA_TEXT_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WGMMA_TEXT_160 WGMMA_TEXT_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WGMMA_TEXT_176 WGMMA_TEXT_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define WGMMA_TEXT_192 WGMMA_TEXT_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define WGMMA_TEXT_208 WGMMA_TEXT_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define WGMMA_TEXT_224 WGMMA_TEXT_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define WGMMA_TEXT_240 WGMMA_TEXT_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define WGMMA_TEXT_256 WGMMA_TEXT_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA_OUTPUTS_16 WGMMA_EIGHT(0)
#define WGMMA_OUTPUTS_32 WGMMA_OUTPUTS_16, WGMMA_EIGHT(8)
#define WGMMA_OUTPUTS_48 WGMMA_OUTPUTS_32, WGMMA_EIGHT(16)
#define WGMMA_OUTPUTS_64 WGMMA_OUTPUTS_48, WGMMA_EIGHT(24)
#define WGMMA_OUTPUTS_80 WGMMA_OUTPUTS_64, WGMMA_EIGHT(32)
#define WGMMA_OUTPUTS_96 WGMMA_OUTPUTS_80, WGMMA_EIGHT(40)
#define WGMMA_OUTPUTS_112 WGMMA_OUTPUTS_96, WGMMA_EIGHT(48)
#define WGMMA_OUTPUTS_128 WGMMA_OUTPUTS_112, WGMMA_EIGHT(56)
#define WGMMA_OUTPUTS_144 WGMMA_OUTPUTS_128, WGMMA_EIGHT(64)
#define WGMMA_OUTPUTS_160 WGMMA_OUTPUTS_144, WGMMA_EIGHT(72)
#define WGMMA_OUTPUTS_176 WGMMA_OUTPUTS_160, WGMMA_EIGHT(80)
#define WGMMA_OUTPUTS_192 WGMMA_OUTPUTS_176, WGMMA_EIGHT(88)
#define WGMMA_OUTPUTS_208 WGMMA_OUTPUTS_192, WGMMA_EIGHT(96)
#define WGMMA_OUTPUTS_224 WGMMA_OUTPUTS_208, WGMMA_EIGHT(104)
#define WGMMA_OUTPUTS_240 WGMMA_OUTPUTS_224, WGMMA_EIGHT(112)
#define WGMMA_OUTPUTS_256 WGMMA_OUTPUTS_240, WGMMA_EIGHT(120)
WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
