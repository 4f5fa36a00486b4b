// Maps a CTA to its work. A CTA keeps BLOCK_Q queries resident and streams keys past them (QueryBlock), or keeps
// BLOCK_KV keys resident and streams queries (KeyBlock).
//
// Views for reading end at the sequence's length, so that zeros are loaded in place of padding. Views for writing end
// where the array does.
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
  int gqa_splits, heads_per_split;  // How the CTAs for dK and dV divide the query heads of one KV head.
};

// Iterates over a CTA's steps: every entry of its block list, for one query head after another.
struct BlockIterator {
  BlockList block_list;
  int head, end_head, index;

  static DEVICE BlockIterator of(BlockList block_list, Span heads) {
    return {block_list, block_list.indices.empty() ? heads.end : heads.begin, heads.end, block_list.indices.begin};
  }

  DEVICE bool done() const { return head >= end_head; }
  DEVICE BlockEntry entry(const WorkParams& p) const { return block_list.at(p.block_lists, index); }
  // Moves to the next step, and returns whether that starts a new head.
  DEVICE bool advance() {
    if (++index < block_list.indices.end) return false;
    index = block_list.indices.begin;
    ++head;
    return true;
  }
};

// What QueryBlock and KeyBlock have in common.
struct ResidentBlock {
  const WorkParams& p;
  Mask mask;
  int batch, kv_head, first_row;

  DEVICE Scores scores(int head) const { return {p.scores, mask.seq, batch, head}; }

  template <int WIDTH, typename T>
  DEVICE Rows<T, WIDTH> query_rows(T* array, int head) const {
    return interleaved_rows<WIDTH>(array, batch, p.scores.mask.q_len, head, p.scores.heads);
  }
  template <int WIDTH, typename T>
  DEVICE Rows<T, WIDTH> key_rows(T* array) const {
    return interleaved_rows<WIDTH>(array, batch, p.scores.mask.kv_len, kv_head, p.kv_heads);
  }
  // Returns one head's values in an array [batch, heads, q_len].
  template <typename T>
  DEVICE Rows<T, 1> query_scalars(T* array, int head) const {
    const int q_len = p.scores.mask.q_len;
    return {array + (i64(batch) * p.scores.heads + head) * q_len, 1, q_len};
  }
};

// The resident queries of a CTA that computes the output or dQ.
struct QueryBlock : ResidentBlock {
  int head;

  // Returns this CTA's block, computed anew in each call. Kernels call it again after the main loop, which has no
  // registers to keep the result in.
  static DEVICE QueryBlock own(const WorkParams& p) {
    const TileCoord coord = tile_coord_of(p.schedule, opaque(block_index()));
    const int tile = HAS_RIGHT_BOUND || HAS_PREPASS ? p.schedule.tiles_per_head - 1 - coord.rank : coord.rank;
    const int kv_head = floor_div(coord.head, p.heads_per_kv);
    return {{p, Mask::of(p.scores.mask, coord.batch), coord.batch, kv_head, tile * BLOCK_Q}, coord.head};
  }

  DEVICE BlockList block_list() const {
    const Span range = mask.keys_seen_by({first_row, first_row + BLOCK_Q}).blocks(BLOCK_KV);
    const BlockList block_list = BlockList::of(p.block_lists, batch, head, floor_div(first_row, BLOCK_Q), range);
    return HAS_PREPASS ? block_list.uniform() : block_list;
  }
  DEVICE BlockIterator iterator() const { return BlockIterator::of(block_list(), {head, head + 1}); }

  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> resident(const Element* array) const {
    return query_rows<WIDTH>(array, head).up_to(mask.q_len()).from(first_row);
  }
  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> streamed(const Element* array, int /* head */ = 0) const {
    return key_rows<WIDTH>(array).up_to(mask.kv_len());
  }

  // These two views start at the block's first query.
  template <int WIDTH, typename T>
  DEVICE Rows<T, WIDTH> rows(T* array) const {
    return query_rows<WIDTH>(array, head).from(first_row);
  }
  template <typename T>
  DEVICE Rows<T, 1> scalars(T* array) const {
    return query_scalars(array, head).from(first_row);
  }
};

// The resident keys of a CTA that computes dK or dV. The CTA covers one GQA split of the query heads that share those
// keys; without splitting, that is all of them.
struct KeyBlock : ResidentBlock {
  int split;  // The index of the GQA split, counted over all KV heads.

  static DEVICE KeyBlock own(const WorkParams& p) {
    const TileCoord coord = tile_coord_of(p.schedule, opaque(block_index()));
    const int tile = HAS_RIGHT_BOUND || HAS_PREPASS ? coord.rank : p.schedule.tiles_per_head - 1 - coord.rank;
    const int kv_head = floor_div(coord.head, p.gqa_splits);
    return {{p, Mask::of(p.scores.mask, coord.batch), coord.batch, kv_head, tile * BLOCK_KV}, coord.head};
  }

  DEVICE BlockIterator iterator() const {
    const Span heads = {split * p.heads_per_split, (split + 1) * p.heads_per_split};
    const Span range = mask.queries_seeing({first_row, first_row + BLOCK_KV}).blocks(BLOCK_Q);
    const BlockList block_list =
        BlockList::of(p.block_lists, batch, heads.begin, floor_div(first_row, BLOCK_KV), range);
    return BlockIterator::of(HAS_PREPASS ? block_list.uniform() : block_list, heads);
  }

  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> resident(const Element* array) const {
    return key_rows<WIDTH>(array).up_to(mask.kv_len()).from(first_row);
  }
  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> streamed(const Element* array, int head) const {
    return query_rows<WIDTH>(array, head).up_to(mask.q_len());
  }

  // Stores a gradient from `row` of the block on. With several GQA splits it goes to `partials`, which a later kernel
  // sums.
  template <int WIDTH, typename Gradient>
  DEVICE void store(Gradient& gradient, int row, Element* result, float* partials) const {
    check_each_for_repair(p.scores.repair_flag, gradient);
    if (p.gqa_splits == 1) {
      gradient.store(key_rows<WIDTH>(result).from(first_row + row));
    } else {
      const int kv_len = p.scores.mask.kv_len;
      gradient.store(interleaved_rows<WIDTH>(partials, batch, kv_len, split, p.schedule.heads).from(first_row + row));
    }
  }
};
