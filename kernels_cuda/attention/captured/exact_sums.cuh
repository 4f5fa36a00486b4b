// Sums of floats that any thread may add to, and that come out the same in whatever order the addends arrive.
//
// A sum is a fixed-point number that spans all of float32's range, so adding to it never rounds. It has DIGITS digits
// of DIGIT_BITS bits, and a float's significand falls into two of them. Each digit is a signed 64-bit word, and nothing
// is carried until the sum is read. That leaves room for 2^39 addends, which one address would take minutes to receive.
#pragma once

#include "common/math.cuh"
#include "ptx/integer_atomics.cuh"

struct ExactSums {
  i64* words;  // [DIGITS + 1, count], from zero: the digits, lowest first, then the number of non-finite addends.
  u32 count;   // At most 2^27, so that 32 bits index the words.
};

// The sums for the gradients of a score_mod's captured arrays.
struct CapturedSums {
  ExactSums sums;
  i64 firsts[16];  // For each array, the index among the sums of its first element. It may lie outside them.
};

constexpr int DIGITS = 12, DIGIT_BITS = 24;

// A float as what it adds to two neighbouring words of a sum.
struct ExactAddend {
  u32 word;
  int low, high;
  bool is_active;

  // An index outside the sums is ignored.
  static DEVICE ExactAddend of(const ExactSums& sums, i64 index, float x) {
    const u32 bits = bits_of(x), exponent = bits >> 23 & 255;
    const int size = (bits & 0x7fffff) | min(exponent, 1u) << 23;
    // The addend is significand 2^place in units of the smallest subnormal. One that is not finite counts as 1 in the
    // word above the highest digit.
    const int significand = exponent == 255 ? 2 : x < 0.f ? -size : size;
    const u32 place = exponent == 255 ? DIGITS * DIGIT_BITS - 1 : max(exponent, 1u) - 1;
    const u32 digit = place * ceil_div(4096, DIGIT_BITS) / 4096;  // This divides, in fewer instructions.
    const u32 shift = place - digit * DIGIT_BITS;
    return {digit * sums.count + u32(index), int((u32(significand) << shift) % (1 << DIGIT_BITS)),
            significand >> (DIGIT_BITS - shift), u64(index) < sums.count && x != 0.f};
  }

  DEVICE void add_to(const ExactSums& sums) const {
    if (!is_active) return;
    add_atomically(sums.words + word, low);
    add_atomically(sums.words + (word + sums.count), high);
  }
};

// Returns a finished sum, or NaN if any of its addends was not finite.
DEVICE float rounded_sum(const ExactSums& sums, u32 index) {
  double sum = 0;
#pragma unroll
  for (int digit = DIGITS - 1; digit >= 0; --digit) {
    sum = fma(sum, double(1 << DIGIT_BITS), double(sums.words[digit * sums.count + index]));
  }
  return sums.words[DIGITS * sums.count + index] ? float_of(0x7fc00000) : float(sum * 0x1p-149);
}
