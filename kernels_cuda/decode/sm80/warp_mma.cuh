// One warp's QK^T and PV GEMMs, on its share of a stage's keys and its slice of the columns.
//
// A warp has 16 rows, laid out as in any tensor-core accumulator: a lane holds part of rows lane / 4 and lane / 4 + 8.
// With LANE_ROWS = 1 only the first eight rows are in use. FP8 and INT8 caches are converted in registers.
#pragma once

#include "arch/sm80/mma.cuh"
#include "decode/sm80/kv_loader.cuh"
#include "ptx/narrow.cuh"

constexpr int WARP_KV = BLOCK_KV / KEY_WARPS;

// A lane's element i is in its row i / 2 % 2, and belongs to key 8 (i / 4) + 2 (lane % 4) + i % 2.
using ScoreFragment = float[WARP_KV / 2];

// Converts bytes LOW and HIGH of a word to the bits of two floats.
template <typename Byte, int LOW, int HIGH>
DEVICE Vector<u32, 2> widen_to_floats(u32 word) {
  const u32 pair = widen_pair<Byte, LOW, HIGH>(word);
  return {{bits_of(unpack<f16>(pair, 0)), bits_of(unpack<f16>(pair, 1))}};
}

// Rounds an MMA operand to TF32 where that is in use. The tensor cores would truncate it, which biases every product.
DEVICE u32 as_operand(u32 bits) { return IS_TF32 ? round_tf32(float_of(bits)) : bits; }

// The A operand of QK^T, in registers: the columns of Q that match one slice of Tile.
template <typename Tile, int WIDTH>
class QuerySlice {
  using Stored = typename Tile::Stored;
  static constexpr bool IS_8_BIT = sizeof(Stored) == 1;
  static constexpr int PER_WORD = 4 / sizeof(Element);
  static constexpr int WORDS = Tile::SLICE_COLUMNS / (4 * PER_WORD);  // Words per row in a lane. An MMA takes two.

 public:
  // Starts to load the slice of a row that begins at column `first`, or zeros if the row is not `valid`.
  DEVICE void load(int r, const Element* row, int first, bool valid) {
    // A word of keys holds RUN columns. A dot product may be summed in any order, so Q follows the order of K.
    constexpr int RUN = 4 / sizeof(Stored), RUN_WORDS = RUN / PER_WORD;
#pragma unroll
    for (int w = 0; w < WORDS; ++w) {
      const int column = first + (w / RUN_WORDS * 4 + lane_index() % 4) * RUN + w % RUN_WORDS * PER_WORD;
      const auto has = [&](int i) { return valid && (Tile::HEAD_BYTES == Tile::WIDTH_BYTES || column + i < WIDTH); };
      if constexpr (WIDTH % PER_WORD == 0) {
        words_[r][w] = has(0) ? *reinterpret_cast<const u32*>(row + column) : 0;
      } else {
        const u16* halves = reinterpret_cast<const u16*>(row + column);
        words_[r][w] = (has(0) ? halves[0] : 0) | u32(has(1) ? halves[1] : 0) << 16;
      }
    }
  }

  // s += Q K^T, over the slice that starts at `first_byte` of each token.
  DEVICE void multiply(ScoreFragment& s, Tile tile, u32 first_byte) const {
    const u32 lane = lane_index();
#pragma unroll
    for (int byte = 0; byte < Tile::SLICE_BYTES; byte += 32) {
#pragma unroll
      for (int key = 0; key < WARP_KV; key += 16) {
        u32 k[4];
        load_matrices(
            k, tile.at(lane / 16 * 8 + lane % 8, first_byte + byte + lane / 8 % 2 * 16) + key * Tile::TOKEN_BYTES);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float* c = s + key / 2 + 4 * half;
          if constexpr (IS_8_BIT) {
            multiply_8_bit(c, byte / 16, k[2 * half]);
            multiply_8_bit(c, byte / 16 + 1, k[2 * half + 1]);
          } else {
            multiply(c, byte / 32, as_operand(k[2 * half]), as_operand(k[2 * half + 1]));
          }
        }
      }
    }
  }

 private:
  DEVICE void multiply(float* c, int step, u32 b0, u32 b1) const {
    const auto word = [&](int r, int w) { return r < LANE_ROWS ? as_operand(words_[r][2 * step + w]) : 0; };
    mma_step(c, {word(0, 0), word(1, 0), word(0, 1), word(1, 1)}, b0, b1);
  }

  // `word` is the lane's part of the slice's `chunk`-th 16 columns.
  DEVICE void multiply_8_bit(float* c, int chunk, u32 word) const {
    if constexpr (is_same<Element, f16>) {
      multiply(c, chunk, widen_pair<Stored, 0, 1>(word), widen_pair<Stored, 2, 3>(word));
    } else {
      const Vector<u32, 2> low = widen_to_floats<Stored, 0, 1>(word), high = widen_to_floats<Stored, 2, 3>(word);
      if constexpr (IS_FLOAT32) {
        multiply(c, 2 * chunk, low.at[0], low.at[1]);
        multiply(c, 2 * chunk + 1, high.at[0], high.at[1]);
      } else {
        const auto packed = [](Vector<u32, 2> x) { return pack<Element>(float_of(x.at[0]), float_of(x.at[1])); };
        multiply(c, chunk, packed(low), packed(high));
      }
    }
  }

  u32 words_[2][WORDS ? WORDS : 1];
};

// The accumulator of PV, for one slice of the value columns.
class OutSlice {
  static constexpr bool IS_8_BIT = sizeof(Value) == 1;
  static constexpr int COLUMNS = ValueTile::SLICE_COLUMNS;

 public:
  // A lane has RUN neighbouring columns in every 4 RUN, from RUN (lane % 4) on. ldmatrix transposes pairs of bytes, so
  // of 16 8-bit columns one MMA gets the even ones and another the odd ones.
  static constexpr int RUN = IS_8_BIT ? 4 : 2, RUNS = COLUMNS / (4 * RUN);

  DEVICE void get(int r, int run, float (&x)[RUN]) const {
#pragma unroll
    for (int i = 0; i < RUN; ++i) x[i] = sums_[index_of_sum(r, run, i)];
  }

  static constexpr int ROW_SUMS = COLUMNS / 4;  // A lane has this many accumulators for each row.

  DEVICE float& sum(int r, int i) { return sums_[i / 2 * 4 + 2 * r + i % 2]; }

  DEVICE void scale_row(int r, float factor) {
#pragma unroll
    for (int i = 0; i < ROW_SUMS; ++i) sum(r, i) *= factor;
  }

  // Accumulates P V, over the slice that starts at `first_byte` of each token.
  DEVICE void add(const ScoreFragment& probs, ValueTile tile, u32 first_byte) {
    const u32 lane = lane_index();
#pragma unroll
    for (int key = 0; key < WARP_KV; key += 16) {
      const ProbOperand p(probs + key / 2);
      const u32 key_offset = key * ValueTile::TOKEN_BYTES;
#pragma unroll
      for (int byte = 0; byte < ValueTile::SLICE_BYTES; byte += 32) {
        float* c = sums_ + byte / sizeof(Value) / 2;
        u32 v[4];
        if constexpr (sizeof(Value) == 4) {  // ldmatrix cannot transpose 32-bit elements.
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const u32 at = tile.at(lane % 4 * 2 + i % 2, first_byte + byte + lane / 4 * 4);
            v[i] = as_operand(load_shared<u32>(at + key_offset + i / 2 * 8 * ValueTile::TOKEN_BYTES));
          }
          mma_step(c, p.at[0], v[0], v[1]);
          mma_step(c, p.at[1], v[2], v[3]);
        } else {
          load_matrices_transposed(v, tile.at(lane % 16, first_byte + byte + lane / 16 * 16) + key_offset);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            if constexpr (IS_8_BIT) {
              add_8_bit<0>(c + 8 * half, p, v[2 * half], v[2 * half + 1]);
              add_8_bit<1>(c + 8 * half + 4, p, v[2 * half], v[2 * half + 1]);
            } else {
              mma_step(c + 4 * half, p.at[0], v[2 * half], v[2 * half + 1]);
            }
          }
        }
      }
    }
  }

  // Returns whether all values of that slice are finite. A NaN or an infinity has every one of BITS set.
  static DEVICE bool is_finite(ValueTile tile, u32 first_byte) {
    constexpr u32 BITS = is_same<Value, float>  ? 0x7f800000
                         : is_same<Value, bf16> ? 0x7f807f80
                         : is_same<Value, f16>  ? 0x7c007c00
                         : is_same<Value, e4m3> ? 0x7f7f7f7f
                                                : 0;
    constexpr u32 LOWEST = BITS & ~(BITS << 1), CARRIES = BITS << 1 & ~BITS;
    u32 sums = 0;
#pragma unroll 4
    for (int i = lane_index(); i < WARP_KV * ValueTile::SLICE_BYTES / 16; i += 32) {
      const auto chunk = load_shared<Vector<u32, 4>>(tile.at(u32(i) % WARP_KV, first_byte + u32(i) / WARP_KV * 16));
#pragma unroll
      for (const u32 word : chunk.at) sums |= (word & BITS) + LOWEST;
    }
    return !any_in_warp(sums & CARRIES);
  }

  // Does what `add` does, but slowly, one key at a time, and skips each probability whose bit in `masked` is set.
  DEVICE void add_unmasked(const ScoreFragment& probs, u32 masked, ValueTile tile, u32 first_byte) {
    const int in_quad = lane_index() % 4;
#pragma unroll 1
    for (int key = 0; key < WARP_KV; ++key) {
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        const int index = key / 8 * 4 + 2 * r + key % 2, to_owner = in_quad ^ key / 2 % 4;
        float prob = 0;
#pragma unroll
        for (int i = 0; i < WARP_KV / 2; ++i) prob = i == index ? probs[i] : prob;
        prob = shuffle_xor(prob, to_owner);
        if (shuffle_xor(masked, to_owner) >> index & 1) continue;
#pragma unroll
        for (int i = 0; i < RUNS * RUN; ++i) {
          const int column = (i / RUN * 4 + in_quad) * RUN + i % RUN;
          sums_[index_of_sum(r, i / RUN, i % RUN)] +=
              prob * load_value<Value>(tile.at(key, first_byte + column * sizeof(Value)));
        }
      }
    }
  }

 private:
  static constexpr int index_of_sum(int r, int run, int i) {
    return 2 * RUN * run + 2 * r + (IS_8_BIT ? i % 2 * 4 + i / 2 : i);
  }

  template <typename T>
  static DEVICE float load_value(u32 address) {
    if constexpr (sizeof(T) == 1) {
      return unpack<f16>(widen_pair<T, 0, 1>(load_shared<u8>(address)), 0);
    } else {
      return to_float(load_shared<T>(address));
    }
  }

  // P of 16 keys, as the A operand of an MMA. Floats stay in their lanes, and the rows of V are taken in the same
  // order. 8-bit values convert fastest to f16, which suits P too, since no probability is above 1.
  struct ProbOperand {
    u32 at[2][4];

    DEVICE ProbOperand(const float* p) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (IS_FLOAT32) {
#pragma unroll
          for (int step = 0; step < 2; ++step) at[step][i] = as_operand(bits_of(p[4 * step + i % 2 * 2 + i / 2]));
        } else {
          at[0][i] = IS_8_BIT ? pack<f16>(p[2 * i], p[2 * i + 1]) : pack<Element>(p[2 * i], p[2 * i + 1]);
        }
      }
    }
  };

  // `first` and `second` each hold two keys' bytes of two columns, of which PARITY picks one.
  template <int PARITY>
  static DEVICE void add_8_bit(float* c, const ProbOperand& p, u32 first, u32 second) {
    if constexpr (IS_FLOAT32) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const Vector<u32, 2> v = widen_to_floats<Value, PARITY, PARITY + 2>(step ? second : first);
        mma_step(c, p.at[step], v.at[0], v.at[1]);
      }
    } else {
      mma_m16n8k16<f16>(c, p.at[0], widen_pair<Value, PARITY, PARITY + 2>(first),
                        widen_pair<Value, PARITY, PARITY + 2>(second));
    }
  }

  float sums_[COLUMNS ? COLUMNS / 2 : 1] = {};
};
