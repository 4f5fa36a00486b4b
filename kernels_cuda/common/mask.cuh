// Which keys a query sees: the one place that every attention kernel asks.
//
// A kernel uses three layers. Spans tell it which blocks to visit at all, `is_partial` which of those need a closer
// look, and `apply` hides single scores in them.
//
// Constants: HAS_LEFT_EDGE, HAS_RIGHT_EDGE (the window has that side; causality is a right edge at 0).
#pragma once

#include "common/math.cuh"
#include "constants.cuh"

struct MaskParams {
  const int* q_offsets;  // One for each batch item; if null, `q_offset` serves all.
  int q_offset;
  int q_len, kv_len;
  int left, right;  // The query at position p sees keys p - left to p + right.
};

// Rows or blocks from `begin` up to, but without, `end`.
struct Span {
  int begin, end;

  DEVICE bool empty() const { return end <= begin; }
  // The blocks of `size` rows that hold any of these rows; none, and then {0, 0}, if there are no rows.
  DEVICE Span blocks(int size) const {
    return empty() ? Span{0, 0} : Span{floor_div(begin, size), ceil_div(end, size)};
  }
};

// The mask of one batch item. Queries and keys are named by their rows in the arrays.
struct Mask {
  const MaskParams& p;
  int q_offset;

  static DEVICE Mask of(const MaskParams& p, int batch) {
    if constexpr (!HAS_LEFT_EDGE && !HAS_RIGHT_EDGE) return {p, 0};
    return {p, p.q_offsets ? p.q_offsets[batch] : p.q_offset};
  }

  // The keys that any of these queries sees. Rows past the last query see none.
  DEVICE Span keys_seen_by(Span queries) const {
    const int end = min(queries.end, p.q_len);
    if (end <= queries.begin) return {0, 0};
    return {max(first_key(queries.begin), 0), min(end_key(end - 1), p.kv_len)};
  }

  // The queries that see any of these keys. A block of queries and one of keys are in both spans or in neither.
  DEVICE Span queries_seeing(Span keys) const {
    const int end = min(keys.end, p.kv_len);
    if (end <= keys.begin) return {0, 0};
    return {max(first_query(keys.begin), 0), min(end_query(end - 1), p.q_len)};
  }

  // Whether any of these keys may be hidden from any of these queries. Keys past the last are hidden. Rows past the
  // last query are the kernel's business.
  DEVICE bool is_partial(Span queries, Span keys) const {
    return keys.end > p.kv_len || (HAS_RIGHT_EDGE && keys.end > end_key(queries.begin)) ||
           (HAS_LEFT_EDGE && keys.begin < first_key(queries.end - 1));
  }

  // Sets hidden scores to minus infinity in a thread's share of a tensor-core accumulator, where s[i] lies
  // 8 (i / 2 % 2) rows below and 8 (i / 4) + i % 2 columns to the right of s[0]. Here the rows are queries.
  template <int N>
  DEVICE void apply(float (&s)[N], int query, int key) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = query + 8 * r;
      hide_outside<HAS_LEFT_EDGE, true>(s, r, first_key(row) - key, min(end_key(row), p.kv_len) - key);
    }
  }

  // The same where the rows are keys.
  template <int N>
  DEVICE void apply_transposed(float (&s)[N], int key, int query) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = key + 8 * r;
      hide_outside<true, HAS_LEFT_EDGE>(s, r, row < p.kv_len ? first_query(row) - query : 2 * N,
                                        end_query(row) - query);
    }
  }

 private:
  DEVICE int first_key(int query) const { return HAS_LEFT_EDGE ? query + q_offset - p.left : 0; }
  DEVICE int end_key(int query) const { return HAS_RIGHT_EDGE ? query + q_offset + p.right + 1 : p.kv_len; }
  DEVICE int first_query(int key) const { return HAS_RIGHT_EDGE ? key - q_offset - p.right : 0; }
  DEVICE int end_query(int key) const { return HAS_LEFT_EDGE ? key - q_offset + p.left + 1 : p.q_len; }

  // The bounds are relative to the thread's first column, so that each test compares a register with a constant.
  template <bool TEST_BEGIN, bool TEST_END, int N>
  static DEVICE void hide_outside(float (&s)[N], int r, int begin, int end) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const int column = i / 2 * 8 + i % 2;
      if ((TEST_BEGIN && column < begin) || (TEST_END && column >= end))
        s[i / 2 * 4 + 2 * r + i % 2] = minus_infinity();
    }
  }
};
