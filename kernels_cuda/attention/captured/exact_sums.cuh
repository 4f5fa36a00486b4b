// Sums of floats that any thread may add to, and that come out the same in whatever order the addends arrive.
//
// A sum is a fixed-point number that spans all of float32's range, so adding to it never rounds. It has DIGITS digits
// of DIGIT_BITS bits, and a float's significand falls into two of them. Each digit is a signed 64-bit word, and nothing
// is carried until the sum is read. That leaves room for 2^39 addends, which one address would take minutes to receive.
#pragma once

#include "ptx/integer_atomics.cuh"

struct ExactSums {
  i64* words;  // [DIGITS + 1, count], from zero: the digits, lowest first, then the number of non-finite addends.
  i64 count;
};

constexpr int DIGITS = 12, DIGIT_BITS = 24;

// Adds `x` to a sum. An index outside the sums is ignored.
DEVICE void add_exactly(const ExactSums& sums, i64 index, float x) {
  if (x == 0.f || u64(index) >= u64(sums.count)) return;
  const u32 bits = bits_of(x), exponent = bits >> 23 & 255;
  const u32 significand = (bits & 0x7fffff) | u32(exponent != 0) << 23, place = max(exponent, 1u) - 1;
  const bool is_finite = exponent != 255;
  // The magnitude is significand 2^place in units of the smallest subnormal.
  const u64 shifted = is_finite ? u64(significand) << place % DIGIT_BITS : 1;
  const int sign = is_finite && x < 0.f ? -1 : 1;
  const int low = sign * int(shifted % (1 << DIGIT_BITS)), high = sign * int(shifted >> DIGIT_BITS);
  i64* const word = sums.words + (is_finite ? place / DIGIT_BITS : DIGITS) * sums.count + index;
  add_atomically(word, low, low != 0);
  add_atomically(word + sums.count, high, high != 0);
}

// Returns a finished sum, or NaN if any of its addends was not finite.
DEVICE float rounded_sum(const ExactSums& sums, i64 index) {
  double sum = 0;
#pragma unroll
  for (int digit = DIGITS - 1; digit >= 0; --digit) {
    sum = fma(sum, double(1 << DIGIT_BITS), double(sums.words[digit * sums.count + index]));
  }
  return sums.words[DIGITS * sums.count + index] ? float_of(0x7fc00000) : float(sum * 0x1p-149);
}
