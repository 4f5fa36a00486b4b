// Instructions for dequantisation, which turns bit fields into pairs of 16-bit floats.
#pragma once

#include "ptx/base.cuh"

// Returns (x & mask) ^ bits. Written in C++ with two constants, it would be two instructions.
DEVICE u32 and_xor(u32 x, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// Each of the selector's four lowest nibbles picks one of the eight bytes of `low` and `high`. If the nibble's top bit
// is set, the result has eight copies of that byte's top bit instead.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// Returns a * b + c in both halves, for bf16 or f16, rounded once.
template <typename T>
DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if constexpr (is_same<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Returns the low (0) or high (1) half in both halves. As an operand of multiply_add_pairs it costs no instruction.
DEVICE u32 repeat_half(u32 pair, int half) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

// Returns the value of one of the WIDTH consecutive lanes that the caller is among. All 32 lanes take part.
template <int WIDTH>
DEVICE u32 shuffle_within(u32 x, int index) {
  return __shfl_sync(~0u, x, index, WIDTH);
}

// Computes sum += a * b under a predicate. In C++ the condition would cost a select instruction.
DEVICE void add_product_if(bool active, float& sum, float a, float b) {
  asm("{.reg .pred p; setp.ne.b32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0;}"
      : "+f"(sum)
      : "f"(a), "f"(b), "r"(int(active)));
}
