// FP8 (e4m3) and INT8, and their conversion to f16, which holds every value of both exactly.
#pragma once

#include "ptx/base.cuh"

struct e4m3 {
  u8 bits;
};
struct i8 {
  u8 bits;
};

// Converts bytes LOW and HIGH of `word` to a pair of f16.
template <typename Narrow, int LOW, int HIGH>
DEVICE u32 widen_pair(u32 word) {
  u32 pair;
  if constexpr (is_same<Narrow, i8>) {
    // The f16 with high byte 0x64 and low byte b is 1024 + b, and 0x6480 is 1024 + 128.
    pair = __byte_perm(word ^ 0x80808080, 0x64646464, 0x4040 | HIGH << 8 | LOW);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480));
  } else {
#if __CUDA_ARCH__ >= 890
    // The instruction reads either half of a register, so those need no permutation.
    u16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
    const u16 bytes = LOW == 0 && HIGH == 1   ? low
                      : LOW == 2 && HIGH == 3 ? high
                                              : __byte_perm(word, 0, HIGH << 4 | LOW);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
#else
    // Moved to their positions in an f16, the fields give 2^-8 of the value; 0x5c00 is 2^8. Only NaN carries into the
    // top exponent bit.
    const u32 bytes = __byte_perm(word, 0, 0x0404 | HIGH << 12 | LOW << 4), size = (bytes & 0x7f007f00) >> 1;
    pair = (bytes & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
#endif
  }
  return pair;
}
