// The code that the forward and backward repair kernels share. They run after a flash kernel whose call has a block
// mask, and exit at once unless it has raised the flag of flag.cuh. Otherwise they recompute each non-finite row of its
// results.
//
// A warp takes one row, with its lanes along the head dim, and visits the row's visible pairs one at a time. That is
// slow, but no hidden pair is ever touched. There are no barriers.
//
// Constants: Element, HEAD_DIM, VALUE_DIM, TRUE_FLOAT32, and those of attention/scores.cuh.
#pragma once

#include "attention/scores.cuh"
#include "ptx/sm80.cuh"

// An array [batch, tokens, heads, head dim]. The columns from `rotary_start` on are MLA's rotary ones, which lie in an
// array of their own that may have one head for all.
struct TokenArray {
  Element *data, *rotary;
  int tokens, heads, rotary_heads, rotary_start;
};

// Names one row of a TokenArray.
struct Token {
  int batch, index, head;

  // The token of row `number`, counting through the whole array.
  static DEVICE Token of_row(const TokenArray& array, u64 number) {
    return {int(number / array.heads / array.tokens), int(number / array.heads % array.tokens),
            int(number % array.heads)};
  }
  // The token's offset in an array [batch, heads, q_len], such as the lse.
  DEVICE i64 stats_index(const ScoreParams& p) const { return (i64(batch) * p.heads + head) * p.mask.q_len + index; }
};

DEVICE void store_rounded(Element* to, float x) {
  if constexpr (is_same<Element, float>) {
    *reinterpret_cast<float*>(to) = x;
  } else {
    *reinterpret_cast<u16*>(to) = pack<Element>(x, 0.f);
  }
}

// A row in a warp's registers. Lane l has columns l, l + 32 and so on.
template <int DIM>
struct WarpRow {
  static constexpr int PER_LANE = ceil_div(DIM, 32);

  float at[PER_LANE] = {};

  static DEVICE WarpRow load(const TokenArray& array, Token token) {
    WarpRow row;
    for_each_column(array, token, [&](int i, const Element* from) { row.at[i] = to_float(*from); });
    return row;
  }
  // Loads a row and rounds it as the flash kernels round a GEMM's operands, so that both compute the same scores.
  static DEVICE WarpRow load_operand(const TokenArray& array, Token token) {
    WarpRow row = load(array, token);
#pragma unroll
    for (float& x : row.at) x = is_same<Element, float> && !TRUE_FLOAT32 ? float_of(round_tf32(x) & ~0x1fffu) : x;
    return row;
  }
  DEVICE void store(const TokenArray& array, Token token, float factor) const {
    for_each_column(array, token, [&](int i, Element* to) { store_rounded(to, at[i] * factor); });
  }

  DEVICE float dot(const WarpRow& other) const {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sum = fmaf(at[i], other.at[i], sum);
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) sum += shuffle_xor(sum, distance);
    return sum;
  }
  // Sets this row to `decay` times itself plus `weight` times the other.
  DEVICE void add(float weight, const WarpRow& other, float decay = 1.f) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) at[i] = fmaf(weight, other.at[i], at[i] * decay);
  }
  DEVICE bool is_finite() const { return dot({}) == 0.f; }

 private:
  template <typename Fn>
  static DEVICE void for_each_column(const TokenArray& a, Token token, Fn fn) {
    const i64 place = i64(token.batch) * a.tokens + token.index;
    const i64 own = (place * a.heads + token.head) * a.rotary_start;
    const i64 rotary =
        (place * a.rotary_heads + min(token.head, a.rotary_heads - 1)) * (DIM - a.rotary_start) - a.rotary_start;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const int column = 32 * i + lane_index();
      if (column < DIM) fn(i, column < a.rotary_start ? a.data + (own + column) : a.rotary + (rotary + column));
    }
  }
};

using QkRow = WarpRow<HEAD_DIM>;
using ValueRow = WarpRow<VALUE_DIM>;

DEVICE float bias_at(const Scores& scores, int query, int key) {
  return HAS_BIAS ? to_float(scores.bias().at(query, key)) : 0.f;
}

// Whether a pair within the Mask's range is visible.
DEVICE bool is_visible(const Scores& scores, int query, int key) {
  return scores.keeps_pair(query, key) && bias_at(scores, query, key) != minus_infinity();
}

// Calls fn(i) in the whole warp for each i of the span that `is_wanted`, until it returns false.
template <typename Test, typename Fn>
DEVICE void for_each_where(Span span, Test is_wanted, Fn fn) {
#pragma unroll 1
  for (int first = span.begin; first < span.end; first += 32) {
    u32 wanted = u32(is_wanted(min(first + lane_index(), span.end - 1))) << lane_index();
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) wanted |= shuffle_xor(wanted, distance);
#pragma unroll 1
    for (int i = first; wanted && i < span.end; ++i, wanted >>= 1) {
      if (wanted & 1 && !fn(i)) return;
    }
  }
}

// Calls repair(token) for the warp's share of an array's rows.
template <typename Repair>
DEVICE void for_each_own_row(const TokenArray& array, int batch, Repair repair) {
  constexpr int WARPS = THREADS / 32;
  const u64 rows = u64(batch) * array.tokens * array.heads;
#pragma unroll 1
  for (u64 row = u64(block_index()) * WARPS + thread_index() / 32; row < rows; row += u64(block_count()) * WARPS) {
    repair(Token::of_row(array, row));
  }
}
