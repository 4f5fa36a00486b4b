// Streams the K and V blocks of a block list through shared memory, for a kernel whose queries are resident.
//
// Each step uses two tiles, one after the other: K then V in the forward pass, V then K for dQ. With one stage, each
// tile is copied while the other is in use, which takes two barriers a step. With two stages, both are copied a step
// ahead, which takes one.
//
// Constants: BLOCK_Q, BLOCK_KV, STAGES.
#pragma once

#include "attention/sm80/work.cuh"

// Each warp has this many of the CTA's queries.
constexpr int WARP_ROWS = BLOCK_Q / (THREADS / 32);
// Recomputes the warp's first row for the epilogue, because the main loop has no register to keep it in.
DEVICE int first_warp_row() { return floor_div(opaque(thread_index()), 32) * WARP_ROWS; }

template <int FIRST_DIM, int SECOND_DIM>
class KvLoader {
  static_assert(STAGES == 1 || STAGES == 2, "the loader has one stage or two");
  using First = LoadedTile<BLOCK_KV, FIRST_DIM>;
  using Second = LoadedTile<BLOCK_KV, SECOND_DIM>;
  static constexpr int STAGE_BYTES = First::BYTES + Second::BYTES;

 public:
  static constexpr int BYTES = STAGES * STAGE_BYTES;

  // Starts the first copies.
  DEVICE KvLoader(u32 address, const QueryBlock& own, const Element* first, const Element* second)
      : block_lists_(own.p.block_lists),
        block_list_(own.block_list()),
        next_(look_up(block_list_.indices.begin)),
        address_(address),
        first_(own.streamed<FIRST_DIM>(first).from(next_.block * BLOCK_KV)),
        second_(own.streamed<SECOND_DIM>(second).from(next_.block * BLOCK_KV)),
        rows_(own.mask.kv_len()) {
    if (!indices().empty()) load_ahead(indices().begin, next_.block);
  }

  DEVICE Span indices() const { return block_list_.indices; }

  // Every thread calls `entry`, `await_first` and `await_second`, in that order, for each index of the block list. The
  // first tile is valid until the call of `await_second`, and the second until the next call of `await_first`.
  DEVICE BlockEntry entry(int index) {
    current_ = HAS_PREPASS ? next_ : look_up(index);
    next_ = block_list_.at(block_lists_, HAS_PREPASS ? min(index + 1, indices().end - 1) : index + 1);
    return current_;
  }

  DEVICE First await_first(int index) {
    if constexpr (STAGES == 1) {
      await_tiles(first_tile(index));
      second_tile(index).load_next(second_, rows_from(current_.block));
    } else {
      await_tiles(first_tile(index), second_tile(index));
    }
    return first_tile(index);
  }

  DEVICE Second await_second(int index) {
    if constexpr (STAGES == 1) await_tiles(second_tile(index));
    if constexpr (HAS_PREPASS) {
      next_ = next_.uniform();
      const int skipped_rows = (next_.block - current_.block - 1) * BLOCK_KV;
      first_.skip(skipped_rows);
      second_.skip(skipped_rows);
    }
    if (index + 1 < indices().end) load_ahead(index + 1, next_.block);
    return second_tile(index);
  }

 private:
  DEVICE BlockEntry look_up(int index) const {
    const BlockEntry entry = block_list_.at(block_lists_, index);
    return HAS_PREPASS ? entry.uniform() : entry;
  }
  DEVICE int rows_from(int block) const { return rows_ - block * BLOCK_KV; }
  DEVICE First first_tile(int index) const {
    return STAGES == 1 ? First{address_}.unhoisted(index) : First{address_ + u32(index) % 2 * STAGE_BYTES};
  }
  DEVICE Second second_tile(int index) const { return {first_tile(index).end()}; }

  DEVICE void load_ahead(int index, int block) {
    first_tile(index).load_next(first_, rows_from(block));
    if constexpr (STAGES == 2) second_tile(index).load_next(second_, rows_from(block));
  }

  const BlockListParams& block_lists_;
  BlockList block_list_;
  BlockEntry current_, next_;
  u32 address_;
  Reader<FIRST_DIM> first_;
  Reader<SECOND_DIM> second_;
  int rows_;
};
