// The range of keys that a query sees, from causality, a sliding window and sequence lengths.
//
// This is the first of three layers of masking. `keys_seen_by` and `queries_seeing` tell a kernel which blocks to
// visit, `is_partial` which of those need masking, and `apply` hides single scores in them. A mask of any other shape
// adds the second layer, which skips empty blocks (block_list.cuh), and the third, which tests each pair (scores.cuh).
//
// Constants: HAS_LEFT_BOUND and HAS_RIGHT_BOUND (the window is bounded on that side; causality is a right bound of 0),
// HAS_TRACED_WINDOW (those bounds are read for each sequence), HAS_LENGTHS.
#pragma once

#include "common/math.cuh"
#include "constants.cuh"

// Each pointer is to one value for each sequence. Where it is null, the matching scalar applies to all of them.
struct MaskParams {
  const int *q_offsets, *q_lengths, *kv_lengths;
  const int* window_sides;      // [batch, 2], in place of `left` and `right`. These may be negative.
  int q_offset, q_len, kv_len;  // q_len and kv_len are also the sizes of the arrays.
  int left, right;              // The query at position p sees keys p - left to p + right.
};

// The half-open range [begin, end) of rows or of blocks.
struct Span {
  int begin, end;

  DEVICE bool empty() const { return end <= begin; }
  // The blocks of `size` rows that overlap this range of rows, or {0, 0} if it is empty.
  DEVICE Span blocks(int size) const {
    return empty() ? Span{0, 0} : Span{floor_div(begin, size), ceil_div(end, size)};
  }
};

// One sequence's sliding window. A static one stays in the MaskParams, where it takes no registers.
template <bool IS_TRACED>
struct SeqWindow {
  int sides[2];

  static DEVICE SeqWindow of(const MaskParams& p, int batch) {
    return {{p.window_sides[2 * batch], p.window_sides[2 * batch + 1]}};
  }
  DEVICE SeqWindow uniform() const { return {{warp_uniform(sides[0]), warp_uniform(sides[1])}}; }
  DEVICE int left(const MaskParams&) const { return sides[0]; }
  DEVICE int right(const MaskParams&) const { return sides[1]; }
};

template <>
struct SeqWindow<false> {
  static DEVICE SeqWindow of(const MaskParams&, int) { return {}; }
  DEVICE SeqWindow uniform() const { return {}; }
  DEVICE int left(const MaskParams& p) const { return p.left; }
  DEVICE int right(const MaskParams& p) const { return p.right; }
};

// One sequence's query offset, lengths and window. The lengths are read only with HAS_LENGTHS.
struct SeqInfo {
  int q_offset, q_len, kv_len;
  SeqWindow<HAS_TRACED_WINDOW> window;

  DEVICE SeqInfo uniform() const {
    return {warp_uniform(q_offset), HAS_LENGTHS ? warp_uniform(q_len) : 0, HAS_LENGTHS ? warp_uniform(kv_len) : 0,
            window.uniform()};
  }
};

// The mask of one sequence. Queries and keys are named by their rows in the arrays.
struct Mask {
  const MaskParams& p;
  SeqInfo seq;

  static DEVICE Mask of(const MaskParams& p, int batch) {
    SeqInfo seq = {p.q_offsets ? p.q_offsets[batch] : p.q_offset, 0, 0, SeqWindow<HAS_TRACED_WINDOW>::of(p, batch)};
    if constexpr (HAS_LENGTHS) {
      seq.q_len = p.q_lengths ? p.q_lengths[batch] : p.q_len;
      seq.kv_len = p.kv_lengths ? p.kv_lengths[batch] : p.kv_len;
    }
    return {p, seq};
  }

  // The sequence's lengths. Later rows are padding and may hold NaN, which a probability of zero would let through, so
  // a kernel must load zeros in their place.
  DEVICE int q_len() const { return HAS_LENGTHS ? seq.q_len : p.q_len; }
  DEVICE int kv_len() const { return HAS_LENGTHS ? seq.kv_len : p.kv_len; }
  DEVICE int position(int query) const { return query + seq.q_offset; }

  // The keys that any of these queries sees.
  DEVICE Span keys_seen_by(Span queries) const {
    const int end = min(queries.end, q_len());
    if (end <= queries.begin) return {0, 0};
    return {max(first_key(queries.begin), 0), min(end_key(end - 1), kv_len())};
  }

  // The queries that see any of these keys. For any pair of blocks it agrees with `keys_seen_by` on whether they meet.
  DEVICE Span queries_seeing(Span keys) const {
    const int end = min(keys.end, kv_len());
    if (end <= keys.begin) return {0, 0};
    return {max(first_query(keys.begin), 0), min(end_query(end - 1), q_len())};
  }

  // Whether any of these keys may be hidden from any of these queries. Without HIDES_PADDED_QUERIES, rows past the last
  // query count as queries, which is cheaper where their results are dropped.
  template <bool HIDES_PADDED_QUERIES = HAS_LENGTHS>
  DEVICE bool is_partial(Span queries, Span keys) const {
    return keys.end > kv_len() || (HIDES_PADDED_QUERIES && queries.end > q_len()) ||
           (HAS_RIGHT_BOUND && keys.end > end_key(queries.begin)) ||
           (HAS_LEFT_BOUND && keys.begin < first_key(queries.end - 1));
  }

  // Sets the hidden scores of a fragment (fragment.cuh) whose rows are queries to minus infinity. s[0] is the score of
  // `query` and `key`, and s[i] lies 8 (i / 2 % 2) rows below and 8 (i / 4) + i % 2 columns to the right of it.
  template <bool HIDES_PADDED_QUERIES = HAS_LENGTHS, int N>
  DEVICE void apply(float (&s)[N], int query, int key) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = query + 8 * r;
      const int end = HIDES_PADDED_QUERIES && row >= q_len() ? 0 : min(end_key(row), kv_len()) - key;
      hide_outside<HAS_LEFT_BOUND, true>(s, r, first_key(row) - key, end);
    }
  }

  // Does the same for a fragment whose rows are keys.
  template <bool HIDES_PADDED_QUERIES = HAS_LENGTHS, int N>
  DEVICE void apply_transposed(float (&s)[N], int key, int query) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = key + 8 * r;
      const int begin = row < kv_len() ? first_query(row) - query : 2 * N;
      const int end = (HIDES_PADDED_QUERIES ? min(end_query(row), q_len()) : end_query(row)) - query;
      hide_outside<true, HAS_LEFT_BOUND || HIDES_PADDED_QUERIES>(s, r, begin, end);
    }
  }

 private:
  DEVICE int left() const { return seq.window.left(p); }
  DEVICE int right() const { return seq.window.right(p); }
  DEVICE int first_key(int query) const { return HAS_LEFT_BOUND ? position(query) - left() : 0; }
  DEVICE int end_key(int query) const { return HAS_RIGHT_BOUND ? position(query) + right() + 1 : kv_len(); }
  DEVICE int first_query(int key) const { return HAS_RIGHT_BOUND ? key - seq.q_offset - right() : 0; }
  DEVICE int end_query(int key) const { return HAS_LEFT_BOUND ? key - seq.q_offset + left() + 1 : q_len(); }

  // The bounds are relative to the thread's first column, so that each test compares a register with a constant.
  template <bool TEST_BEGIN, bool TEST_END, int N>
  static DEVICE void hide_outside(float (&s)[N], int r, int begin, int end) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const int column = i / 2 * 8 + i % 2;
      const bool hidden = (TEST_BEGIN && column < begin) || (TEST_END && column >= end);
      if (hidden) s[i / 2 * 4 + 2 * r + i % 2] = minus_infinity();
    }
  }
};
