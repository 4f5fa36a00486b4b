// Sparse MLA as its kernels see it.
//
// Each query has a list of key indices for each KV head. The query heads that share a list are the rows of a GEMM, and
// a tile is up to BLOCK_HEADS of them. So queries and outputs are [lists, heads_per_kv, head_dim], and keys and values
// are [rows, head_dim].
//
// Constants: Element, BLOCK_HEADS, and HEAD_DIM, ROTARY_DIM and VALUE_DIM, each a multiple of 16 bytes.
#pragma once

#include "common/math.cuh"
#include "constants.cuh"

struct IndexLists {
  const int* rows;    // [lists, length]: the valid keys' rows, and then -1.
  const int* counts;  // [lists]: the number of valid keys.
  int length;         // The padded length is a multiple of every kernel's block of keys.
  int heads_per_kv, tiles_per_list;
};

struct Operands {
  const Element *query, *query_pe, *key, *key_pe, *value;
};

// A tile of heads, with their list of keys. Tiles of one list are neighbours, so they find each other's keys in L2.
struct HeadTile {
  const int* rows;
  int count;
  u32 first_head;  // Heads are counted through all lists.
  int heads;
  u32 list;

  static DEVICE HeadTile at(const IndexLists& lists, u32 index) {
    const u32 list = index / lists.tiles_per_list;
    const int first = index % lists.tiles_per_list * BLOCK_HEADS;
    return {lists.rows + u64(list) * lists.length, load_constant(lists.counts + list),
            list * lists.heads_per_kv + first, min(lists.heads_per_kv - first, BLOCK_HEADS), list};
  }

  // Stores a warp's accumulator for 16 heads, clipped to the tile's heads and the array's WIDTH. `first_row` and
  // `first_column` are the fragment's origin.
  template <int WIDTH, int N>
  DEVICE void store(Element* array, int first_row, int first_column, const float (&x)[N], float factor = 1.f) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + lane_index() / 4 + 8 * r, column = first_column + lane_index() % 4 * 2;
      Element* to = array + u64(first_head + row) * WIDTH + column;
#pragma unroll
      for (int i = 0; i < N / 4; ++i) {
        if (row >= heads || column + 8 * i >= WIDTH) continue;
        const float low = x[4 * i + 2 * r] * factor, high = x[4 * i + 2 * r + 1] * factor;
        if constexpr (is_same<Element, float>) {
          *reinterpret_cast<Vector<float, 2>*>(to + 8 * i) = {{low, high}};
        } else {
          *reinterpret_cast<u32*>(to + 8 * i) = pack<Element>(low, high);
        }
      }
    }
  }
};
