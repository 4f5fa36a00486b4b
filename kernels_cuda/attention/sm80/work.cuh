// A block's share of the work. It holds BLOCK_Q queries and streams keys past them, or BLOCK_KV keys and streams
// queries.
//
// Rows that are read end at the batch item's length, so that zeros take the place of padding. Rows that are written end
// with the array.
//
// Constants: BLOCK_Q, BLOCK_KV.
#pragma once

#include "arch/sm80/tile.cuh"
#include "attention/scores.cuh"
#include "attention/tile_scheduler.cuh"

struct WorkParams {
  ScoreParams scores;
  BlockListParams block_lists;
  TileSchedule schedule;
  int kv_heads, heads_per_kv;
  int parts, heads_per_part;  // How the blocks that hold keys divide a group of query heads.
};

// The steps of a block: all stops of its route, for one query head after another.
struct Walk {
  BlockList block_list;
  int head, end_head, stop;

  static DEVICE Walk of(BlockList block_list, Span heads) {
    return {block_list, block_list.indices.empty() ? heads.end : heads.begin, heads.end, block_list.indices.begin};
  }

  DEVICE bool done() const { return head >= end_head; }
  DEVICE BlockEntry entry(const WorkParams& p) const { return block_list.at(p.block_lists, stop); }
  // Tells whether it went on to the next head.
  DEVICE bool advance() {
    if (++stop < block_list.indices.end) return false;
    stop = block_list.indices.begin;
    ++head;
    return true;
  }
};

// What the two kinds of block have in common.
struct Block {
  const WorkParams& p;
  Mask mask;
  int batch, kv_head, first_row;

  DEVICE Scores scores(int head) const { return {p.scores, mask.seq, batch, head}; }

  template <int WIDTH, typename T>
  DEVICE Rows<T, WIDTH> query_rows(T* array, int head) const {
    return head_rows<WIDTH>(array, batch, p.scores.mask.q_len, head, p.scores.heads);
  }
  template <int WIDTH, typename T>
  DEVICE Rows<T, WIDTH> key_rows(T* array) const {
    return head_rows<WIDTH>(array, batch, p.scores.mask.kv_len, kv_head, p.kv_heads);
  }
  // In an array [batch, heads, q_len].
  template <typename T>
  DEVICE Rows<T, 1> query_scalars(T* array, int head) const {
    const int q_len = p.scores.mask.q_len;
    return {array + (i64(batch) * p.scores.heads + head) * q_len, 1, q_len};
  }
};

struct QueryBlock : Block {
  int head;

  // Each call works it out afresh. A kernel calls again after its loop, which has no registers to keep the result in.
  static DEVICE QueryBlock own(const WorkParams& p) {
    const TileCoord coord = tile_coord_of(p.schedule, opaque(block_index()));
    const int tile = HAS_RIGHT_EDGE || HAS_BLOCK_MASK ? p.schedule.tiles_per_head - 1 - coord.rank : coord.rank;
    const int kv_head = floor_div(coord.head, p.heads_per_kv);
    return {{p, Mask::of(p.scores.mask, coord.batch), coord.batch, kv_head, tile * BLOCK_Q}, coord.head};
  }

  DEVICE BlockList block_list() const {
    const Span range = mask.keys_seen_by({first_row, first_row + BLOCK_Q}).blocks(BLOCK_KV);
    const BlockList block_list = BlockList::of(p.block_lists, batch, head, floor_div(first_row, BLOCK_Q), range);
    return HAS_BLOCK_MASK ? block_list.uniform() : block_list;
  }
  DEVICE Walk walk() const { return Walk::of(block_list(), {head, head + 1}); }

  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> held(const Element* array) const {
    return query_rows<WIDTH>(array, head).up_to(mask.q_len()).from(first_row);
  }
  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> streamed(const Element* array, int /* head */ = 0) const {
    return key_rows<WIDTH>(array).up_to(mask.kv_len());
  }

  // From the block's first query on.
  template <int WIDTH, typename T>
  DEVICE Rows<T, WIDTH> rows(T* array) const {
    return query_rows<WIDTH>(array, head).from(first_row);
  }
  template <typename T>
  DEVICE Rows<T, 1> scalars(T* array) const {
    return query_scalars(array, head).from(first_row);
  }
};

// It serves all the query heads that share its keys, or one part of them.
struct KeyBlock : Block {
  int part;  // Counted over all key heads.

  static DEVICE KeyBlock own(const WorkParams& p) {
    const TileCoord coord = tile_coord_of(p.schedule, opaque(block_index()));
    const int tile = HAS_RIGHT_EDGE || HAS_BLOCK_MASK ? coord.rank : p.schedule.tiles_per_head - 1 - coord.rank;
    const int kv_head = floor_div(coord.head, p.parts);
    return {{p, Mask::of(p.scores.mask, coord.batch), coord.batch, kv_head, tile * BLOCK_KV}, coord.head};
  }

  DEVICE Walk walk() const {
    const Span heads = {part * p.heads_per_part, (part + 1) * p.heads_per_part};
    const Span range = mask.queries_seeing({first_row, first_row + BLOCK_KV}).blocks(BLOCK_Q);
    const BlockList block_list =
        BlockList::of(p.block_lists, batch, heads.begin, floor_div(first_row, BLOCK_KV), range);
    return Walk::of(HAS_BLOCK_MASK ? block_list.uniform() : block_list, heads);
  }

  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> held(const Element* array) const {
    return key_rows<WIDTH>(array).up_to(mask.kv_len()).from(first_row);
  }
  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> streamed(const Element* array, int head) const {
    return query_rows<WIDTH>(array, head).up_to(mask.q_len());
  }

  // Stores a gradient, from `row` of the block on. If there are several parts it goes to `parts`, to be added up later.
  template <int WIDTH, typename Gradient>
  DEVICE void store(Gradient& gradient, int row, Element* whole, float* parts) const {
    check_each_for_repair(p.scores.repair_flag, gradient);
    if (p.parts == 1) {
      gradient.store(key_rows<WIDTH>(whole).from(first_row + row));
    } else {
      const int kv_len = p.scores.mask.kv_len;
      gradient.store(head_rows<WIDTH>(parts, batch, kv_len, part, p.schedule.heads).from(first_row + row));
    }
  }
};
