// The caller's `block_mask`: a table with one bool for each block of TABLE_Q queries by TABLE_KV keys. Those sizes are
// independent of any kernel's blocks.
//
// Constants: TABLE_Q, TABLE_KV.
#pragma once

#include "attention/fragment.cuh"
#include "attention/mask.cuh"

constexpr int greatest_common_divisor(int a, int b) { return b ? greatest_common_divisor(b, a % b) : a; }

// The table of one head of one sequence.
struct BlockTable {
  HeadMatrix<u8> entries;

  DEVICE bool keeps(int query, int key) const {
    return entries.at(floor_div(query, TABLE_Q), floor_div(key, TABLE_KV)) != 0;
  }

  // Calls fn(keeps) for each entry that overlaps these queries and keys, until it returns false.
  template <typename Fn>
  DEVICE void for_each_entry(Span queries, Span keys, Fn fn) const {
    const Span rows = queries.blocks(TABLE_Q), columns = keys.blocks(TABLE_KV);
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int column = columns.begin; column < columns.end; ++column) {
        if (!fn(entries.at(row, column) != 0)) return;
      }
    }
  }

  // Sets a fragment's hidden scores to minus infinity. Its first column must be a multiple of its 2 N columns.
  template <int N, bool TRANSPOSED>
  DEVICE void hide(float (&s)[N], FragmentOrigin<TRANSPOSED> origin) const {
    // RUN columns in a row share an entry. If that is a whole number of MMA tiles, one load serves them all.
    constexpr int RUN = greatest_common_divisor(TRANSPOSED ? TABLE_Q : TABLE_KV, 2 * N);
    constexpr bool ROWS_SHARE = (TRANSPOSED ? TABLE_KV : TABLE_Q) % 16 == 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int row = ROWS_SHARE ? origin.warp_row : origin.row(i);
      const int column = RUN % 8 == 0 ? origin.warp_column + i / 4 * 8 / RUN * RUN : origin.column(i);
      if (!keeps(TRANSPOSED ? column : row, TRANSPOSED ? row : column)) s[i] = minus_infinity();
    }
  }
};
