// What the two repair kernels share. They follow a flash kernel whose call has a pattern, and exit at once unless it
// has raised the flag of attention/repair/flag.cuh. Then they redo each row of its results that is not finite.
//
// A warp takes one row, with its lanes along the columns, and visits the row's visible pairs one at a time. That is
// slow, but no hidden pair is ever touched. There are no barriers.
//
// Constants: Element, HEAD_DIM, VALUE_DIM, TRUE_FLOAT32, and those of attention/scores.cuh.
#pragma once

#include "attention/scores.cuh"
#include "ptx/sm80.cuh"

// [batch, tokens, heads, width]. The columns from `split` on are rotary ones, in an array of their own, whose one head
// may serve all.
struct TokenArray {
  Element *data, *rotary;
  int tokens, heads, rotary_heads, split;
};

struct Token {
  int batch, index, head;

  // Counts through an array's rows.
  static DEVICE Token numbered(const TokenArray& array, u64 number) {
    return {int(number / array.heads / array.tokens), int(number / array.heads % array.tokens),
            int(number % array.heads)};
  }
  // Its place in an array [batch, heads, q_len].
  DEVICE i64 per_query(const ScoreParams& p) const { return (i64(batch) * p.heads + head) * p.mask.q_len + index; }
};

DEVICE void store_rounded(Element* to, float x) {
  if constexpr (is_same<Element, float>) {
    *reinterpret_cast<float*>(to) = x;
  } else {
    *reinterpret_cast<u16*>(to) = pack<Element>(x, 0.f);
  }
}

// A row in a warp's registers. Lane l has columns l, l + 32 and so on.
template <int WIDTH>
struct WarpRow {
  static constexpr int PER_LANE = ceil_div(WIDTH, 32);

  float at[PER_LANE] = {};

  static DEVICE WarpRow load(const TokenArray& array, Token token) {
    WarpRow row;
    each_column(array, token, [&](int i, const Element* from) { row.at[i] = to_float(*from); });
    return row;
  }
  // Rounded as the flash kernels round a product's factors, so that both find the same scores.
  static DEVICE WarpRow load_factor(const TokenArray& array, Token token) {
    WarpRow row = load(array, token);
#pragma unroll
    for (float& x : row.at) x = is_same<Element, float> && !TRUE_FLOAT32 ? float_of(round_tf32(x) & ~0x1fffu) : x;
    return row;
  }
  DEVICE void store(const TokenArray& array, Token token, float factor) const {
    each_column(array, token, [&](int i, Element* to) { store_rounded(to, at[i] * factor); });
  }

  DEVICE float dot(const WarpRow& other) const {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sum = fmaf(at[i], other.at[i], sum);
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) sum += shuffle_xor(sum, distance);
    return sum;
  }
  // Makes it `decay` times itself plus `weight` times the other.
  DEVICE void add(float weight, const WarpRow& other, float decay = 1.f) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) at[i] = fmaf(weight, other.at[i], at[i] * decay);
  }
  DEVICE bool is_finite() const { return dot({}) == 0.f; }

 private:
  template <typename Fn>
  static DEVICE void each_column(const TokenArray& a, Token token, Fn fn) {
    const i64 place = i64(token.batch) * a.tokens + token.index;
    const i64 own = (place * a.heads + token.head) * a.split;
    const i64 rotary = (place * a.rotary_heads + min(token.head, a.rotary_heads - 1)) * (WIDTH - a.split) - a.split;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const int column = 32 * i + lane_index();
      if (column < WIDTH) fn(i, column < a.split ? a.data + (own + column) : a.rotary + (rotary + column));
    }
  }
};

using ScoreRow = WarpRow<HEAD_DIM>;
using ValueRow = WarpRow<VALUE_DIM>;

DEVICE float bias_at(const Scores& scores, int query, int key) {
  return HAS_BIAS ? to_float(scores.bias().at(query, key)) : 0.f;
}

// For a pair within the Mask's range.
DEVICE bool is_visible(const Scores& scores, int query, int key) {
  return scores.keeps_pair(query, key) && bias_at(scores, query, key) != minus_infinity();
}

// Calls fn(i) in the whole warp for each i of the span that `is_wanted`, until it returns false.
template <typename Test, typename Fn>
DEVICE void for_wanted(Span span, Test is_wanted, Fn fn) {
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
DEVICE void for_own_rows(const TokenArray& array, int batch, Repair repair) {
  constexpr int WARPS = THREADS / 32;
  const u64 rows = u64(batch) * array.tokens * array.heads;
#pragma unroll 1
  for (u64 row = u64(block_index()) * WARPS + thread_index() / 32; row < rows; row += u64(block_count()) * WARPS) {
    repair(Token::numbered(array, row));
  }
}
