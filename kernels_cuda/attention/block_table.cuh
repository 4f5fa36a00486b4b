// The caller's `block_mask`: a table with one bool for each block of TABLE_Q queries by TABLE_KV keys. Those sizes are
// independent of any kernel's blocks.
//
// Constants: TABLE_Q, TABLE_KV.
#pragma once

#include "attention/block_kind.cuh"
#include "attention/fragment.cuh"
#include "attention/mask.cuh"

constexpr int greatest_common_divisor(int a, int b) { return b ? greatest_common_divisor(b, a % b) : a; }

// Whether the table can differ between the quadrants of a BlockKind, but not within them.
constexpr bool TABLE_HAS_QUADRANTS = greatest_common_divisor(greatest_common_divisor(TABLE_Q, TABLE_KV), 128) == 64;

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

  // The bits of a BlockKind for the square that holds this pair.
  DEVICE u32 quadrants(int query, int key) const {
    u32 bits = BlockKind::HAS_QUADRANTS;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = (query & ~127) + i / 2 * 64, column = (key & ~127) + i % 2 * 64;
      bits |= keeps(row, column) ? BlockKind::quadrant_bit(row, column) : 0;
    }
    return bits;
  }

  // Sets a fragment's hidden scores to minus infinity. Its first column must be a multiple of its 2 N columns.
  template <int N, bool TRANSPOSED>
  DEVICE void hide(float (&s)[N], FragmentOrigin<TRANSPOSED> origin, BlockKind kind) const {
    if (TABLE_HAS_QUADRANTS && kind.has_quadrants()) {
      // A fragment of up to 64 columns lies in one quadrant.
      const int row = origin.warp_row, column = origin.warp_column;
      if (64 % (2 * N) == 0 && !kind.hides_quadrant(TRANSPOSED ? column : row, TRANSPOSED ? row : column)) return;
      hide_unless(s, origin, [&](int query, int key) { return kind.bits & BlockKind::quadrant_bit(query, key); });
    } else {
      hide_unless(s, origin, [&](int query, int key) { return keeps(query, key); });
    }
  }

 private:
  template <int N, bool TRANSPOSED, typename Keeps>
  static DEVICE void hide_unless(float (&s)[N], FragmentOrigin<TRANSPOSED> origin, Keeps keeps) {
    // RUN columns in a row share an entry. If that is a whole number of MMA tiles, one test serves them all.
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
