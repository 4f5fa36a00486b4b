// Dequantisation: reads quants, scales and minimums from the device layout that jaxattn/_quants/formats.py describes.
//
// A step is 256 consecutive weights of a row. In the register layouts, g = lane / 4 and t = lane % 4.
//
// Integers become floats without a conversion instruction. A small integer that is placed in the mantissa of a power of
// two, where its lowest bit is worth 1, adds to that power exactly. So one logic operation and one subtraction convert
// it, or two at once in 16 bits.
//
// Constants: MmaType (bf16 or f16); QUANT_BITS, QUANT_ZERO, QUANT_FLIP; GROUP, SCALE_BITS, SCALE_ZERO, SCALE_FLIP,
// HAS_MINIMUMS, HAS_FACTORS; HEADER_BYTES (the size of one step's headers); CODEBOOK_0 to CODEBOOK_3 (the magnitudes of
// a codebook's entries, a byte each), CODEBOOK_SIGN (that of its first eight entries, or 0 if there is no codebook).
#pragma once

#include "constants.cuh"
#include "ptx/fields.cuh"
#include "ptx/sm80.cuh"

constexpr int STEP = 256;
constexpr int GROUPS = STEP / GROUP;
constexpr int GROUP_BITS = SCALE_BITS * (HAS_MINIMUMS ? 2 : 1);
constexpr bool HAS_CODEBOOK = CODEBOOK_SIGN != 0, HAS_EXPONENTS = !HAS_FACTORS && SCALE_BITS == 8;

constexpr u32 ones(int count) { return (1u << count) - 1; }
constexpr u32 in_both_halves(u32 x) { return x * 0x10001; }
DEVICE u32 move_bits(u32 word, int from, int to) { return from > to ? word >> (from - to) : word << (to - from); }
DEVICE u32 shift_pair_right(u32 low, u32 high, u32 count) { return (u64(high) << 32 | low) >> count % 32; }

// ---------------------------------------------------------------- quants

constexpr int MANTISSA_BITS = is_same<MmaType, bf16> ? 7 : 10;
// Returns the bits of the power of two in whose mantissa this bit is worth 1.
constexpr u32 power_with_unit_at(int bit) {
  return u32((is_same<MmaType, bf16> ? 127 : 15) + MANTISSA_BITS - bit) << MANTISSA_BITS;
}
constexpr u32 PAIR_OF_ONES = in_both_halves(power_with_unit_at(MANTISSA_BITS));
constexpr u32 PAIR_OF_SIGNS = in_both_halves(0x8000);

DEVICE u32 add_pairs(u32 a, u32 b) { return multiply_add_pairs<MmaType>(a, PAIR_OF_ONES, b); }
DEVICE u32 subtract_pairs(u32 a, u32 b) { return add_pairs(a, b ^ PAIR_OF_SIGNS); }

// Returns a constant in a register of the thread's own. A byte permutation can hold only one of its two constants, and
// ptxas would keep the other in a uniform register, from which it takes one more instruction at each use.
DEVICE u32 in_register(u32 constant) { return constant + (opaque(u32(thread_index())) >> 16); }

// A codebook's entries are bytes with this bias. If they overflow a mantissa, they go in a bf16 whose upper byte is
// zero, which is exactly 2^-133 times the lower one. The largest power of two brings that to 2^-6, and the scales do
// the rest.
constexpr u32 ENTRY_BIAS = (CODEBOOK_0 | CODEBOOK_1 | CODEBOOK_2 | CODEBOOK_3) & 0x40404040 ? 128 : 64;
constexpr bool ENTRIES_ARE_SUBNORMAL = HAS_CODEBOOK && ENTRY_BIAS >> MANTISSA_BITS;
constexpr float ENTRY_UNIT = ENTRIES_ARE_SUBNORMAL ? 64.f : 1.f;

static_assert(QUANT_BITS < 8 || (QUANT_FLIP == 128 && QUANT_ZERO == 128), "8-bit quants must be in two's complement");

// A lane's quants for one step of 16 rows: word t of each chunk, in rows g and g + 8. Octet n is quants 8n to 8n + 7,
// and of those the lane has quant 8n + 2t and the next.
struct Quants {
  u32 words[QUANT_BITS][4];  // Each four words are two chunks, in the order that ldmatrix returns them.

  DEVICE u32 word(int row, int chunk) const { return words[chunk / 2][chunk % 2 * 2 + row]; }

  // Returns the mantissa bit at which an octet's quants go. Two octets that fit there together share a shift.
  static constexpr int mantissa_bit(int octet) { return 2 * QUANT_BITS <= MANTISSA_BITS ? octet % 2 * QUANT_BITS : 0; }
  static constexpr u32 offsets(int octet, int centre = 0) {
    return in_both_halves(power_with_unit_at(mantissa_bit(octet)) | (QUANT_ZERO + centre) << mantissa_bit(octet));
  }

  // Returns the lane's two quants of an octet as 16-bit floats, each still too large by `offsets(octet)`.
  DEVICE u32 offset_pair(int row, int octet) const {
    const int chunk = octet * QUANT_BITS / 16, from = octet * QUANT_BITS % 16, to = mantissa_bit(octet);
    const int here = min(QUANT_BITS, 16 - from), above = to + here;
    const u32 power = in_both_halves(power_with_unit_at(to) | QUANT_FLIP << to);
    const u32 bits = and_xor(move_bits(word(row, chunk), from, to), in_both_halves(ones(here) << to), power);
    if (here == QUANT_BITS) return bits;
    return and_xor(word(row, chunk + 1) << above, in_both_halves(ones(QUANT_BITS - here) << above), bits);
  }

  // Returns the codebook's entries for the lane's two quants of an octet, over ENTRY_UNIT. Each half of the codebook is
  // a table of eight magnitudes, in which an index of the other half finds zero, so an entry is the difference of two
  // look-ups. Two neighbouring octets share those. Multiply-adds take the difference, because the logic unit is the
  // busiest.
  DEVICE u32 entries(int row, int octet) const {
    const u32 indices = permute_bytes(word(row, octet / 4), 0, octet % 4 < 2 ? 0x20 : 0x31);
    const u32 first = permute_bytes(in_register(CODEBOOK_0), CODEBOOK_1, indices);
    const u32 second = permute_bytes(in_register(CODEBOOK_2), CODEBOOK_3, indices ^ 0x8888);
    const u32 biased = opaque(first * in_register(u32(CODEBOOK_SIGN)) + ENTRY_BIAS * 0x01010101u) +
                       second * in_register(u32(-CODEBOOK_SIGN));
    const u32 selector = in_register(octet % 2 ? 0x5351 : 0x5250);
    if constexpr (ENTRIES_ARE_SUBNORMAL) {
      constexpr u32 LARGEST_POWER = 0x7f00, MINUS_TWO = 0xc000;
      return multiply_add_pairs<bf16>(permute_bytes(biased, 0, selector), in_both_halves(LARGEST_POWER),
                                      in_both_halves(MINUS_TWO));
    }
    return subtract_pairs(permute_bytes(biased, power_with_unit_at(0), selector),
                          in_both_halves(power_with_unit_at(0) | ENTRY_BIAS));
  }

  // Returns the lane's two quants of an octet as exact 16-bit floats. Only unsigned quants take a `centre` to subtract.
  DEVICE u32 pair(int row, int octet, int centre = 0) const {
    if constexpr (HAS_CODEBOOK) return entries(row, octet);
    if constexpr (QUANT_BITS <= MANTISSA_BITS) return subtract_pairs(offset_pair(row, octet), offsets(octet, centre));
    // The sign bit is worth -128, so it can go in what is subtracted.
    const u32 bytes = word(row, octet / 2) >> octet % 2 * 8, power = in_both_halves(power_with_unit_at(0));
    return add_pairs(and_xor(bytes, 0x007f007f, power), and_xor(bytes, 0x00800080, power | PAIR_OF_SIGNS));
  }
};

// ---------------------------------------------------------------- headers

// Returns the scale or minimum that starts at bit `from` of `word` and may end in `next`. Its factor is not applied.
DEVICE float header_number(u32 word, u32 next, int from, u32 zero = 0, u32 flip = 0) {
  // An exponent in a float32's place gives twice the scale, except that 0 must become a subnormal.
  if constexpr (HAS_EXPONENTS) return float_of(max(move_bits(word, from, 23) & 0x7f800000, 1u << 22));
  if constexpr (!HAS_FACTORS) return unpack<f16>(word, from / 16);
  const int shift = from + SCALE_BITS > 23 ? 16 : 0, to = from - shift;
  const u32 power = u32(127 + 23 - to) << 23;
  const u32 bits = shift_pair_right(word, from + SCALE_BITS > 32 ? next : 0, shift);
  return float_of(and_xor(bits, ones(SCALE_BITS) << to, power | flip << to)) - float_of(power | zero << to);
}

// The scales and minimums of some consecutive groups, still packed as in the header.
template <int WORDS>
struct GroupNumbers {
  u32 words[WORDS];

  DEVICE float number(int bit, u32 zero = 0, u32 flip = 0) const {
    return header_number(words[bit / 32], words[min(bit / 32 + 1, WORDS - 1)], bit % 32, zero, flip);
  }
  DEVICE float scale(int group) const { return number(group * GROUP_BITS, SCALE_ZERO, SCALE_FLIP); }
  DEVICE float minimum(int group) const { return number(group * GROUP_BITS + SCALE_BITS); }
};

// The factors by which a K-quant multiplies its groups' scales and minimums.
struct Factors {
  float scale, minimum;
};

// The headers of one row's step, in shared memory.
struct Header {
  static constexpr int FACTORS_BIT = GROUPS * GROUP_BITS, GROUP_WORDS = (FACTORS_BIT + 31) / 32;
  u32 address;

  DEVICE GroupNumbers<GROUP_WORDS> all_groups() const {
    constexpr int AT_ONCE = HEADER_BYTES % 16 ? 1 : 4;
    GroupNumbers<GROUP_WORDS> groups;
#pragma unroll
    for (int i = 0; i < GROUP_WORDS; ++i) {
      groups.words[i] = load_shared<Vector<u32, AT_ONCE>>(address + i / AT_ONCE * AT_ONCE * 4).at[i % AT_ONCE];
    }
    return groups;
  }

  // Returns the scales and minimums of group `first` + 2t and the next.
  DEVICE GroupNumbers<2> two_groups(int first) const {
    const u32 bit = (first + lane_index() % 4 * 2) * GROUP_BITS, from = address + bit / 32 * 4;
    if constexpr (GROUP_BITS == 32) {
      const auto both = load_shared<Vector<u32, 2>>(from);
      return {both.at[0], both.at[1]};
    }
    if constexpr (GROUP_BITS == 8) return {load_shared<u16>(address + bit / 8)};
    if constexpr (HEADER_BYTES == 8) return {u32(load_shared<u64>(address) >> bit)};
    return {shift_pair_right(load_shared<u32>(from), 16 % GROUP_BITS ? load_shared<u32>(from + 4) : 0, bit)};
  }

  DEVICE Factors factors() const {
    if constexpr (!HAS_FACTORS) return {HAS_EXPONENTS ? 0.5f : ENTRY_UNIT, 1.f};
    const u32 word = load_shared<u32>(address + FACTORS_BIT / 32 * 4);
    return {unpack<f16>(word, FACTORS_BIT / 16 % 2) * ENTRY_UNIT, -unpack<f16>(word, 1)};
  }
};
