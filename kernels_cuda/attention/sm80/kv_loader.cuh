// Brings the blocks of keys and values on a route through shared memory, for a kernel that stays with its queries.
//
// Each step needs two tiles, one after the other. With one stage, either is copied while the other is in use, at two
// barriers a step. With two, both are copied a step ahead, at one barrier.
//
// Constants: BLOCK_Q, BLOCK_KV, STAGES.
#pragma once

#include "attention/sm80/work.cuh"

// Each warp has this many of the block's queries.
constexpr int WARP_ROWS = BLOCK_Q / (THREADS / 32);
// For use after the loop, which has no register to keep it in.
DEVICE int first_warp_row() { return floor_div(opaque(thread_index()), 32) * WARP_ROWS; }

template <int FIRST_WIDTH, int SECOND_WIDTH>
class KeyStream {
  static_assert(STAGES == 1 || STAGES == 2, "a stream has one stage or two");
  using First = LoadedTile<BLOCK_KV, FIRST_WIDTH>;
  using Second = LoadedTile<BLOCK_KV, SECOND_WIDTH>;
  static constexpr int STAGE_BYTES = First::BYTES + Second::BYTES;

 public:
  static constexpr int BYTES = STAGES * STAGE_BYTES;

  // Starts the first copies.
  DEVICE KeyStream(u32 address, const QueryBlock& own, const Element* first, const Element* second)
      : block_lists_(own.p.block_lists),
        block_list_(own.block_list()),
        next_(look_up(block_list_.indices.begin)),
        address_(address),
        first_(own.streamed<FIRST_WIDTH>(first).from(next_.block * BLOCK_KV)),
        second_(own.streamed<SECOND_WIDTH>(second).from(next_.block * BLOCK_KV)),
        rows_(own.mask.kv_len()) {
    if (!indices().empty()) load_ahead(indices().begin, next_.block);
  }

  DEVICE Span indices() const { return block_list_.indices; }

  // All threads call these three in turn for each stop. A tile is valid until the next call of `await_first`; the first
  // one only until that of `await_second`.
  DEVICE BlockEntry entry(int stop) {
    current_ = HAS_BLOCK_MASK ? next_ : look_up(stop);
    next_ = block_list_.at(block_lists_, HAS_BLOCK_MASK ? min(stop + 1, indices().end - 1) : stop + 1);
    return current_;
  }

  DEVICE First await_first(int stop) {
    if constexpr (STAGES == 1) {
      await_tiles(first_tile(stop));
      second_tile(stop).load_next(second_, rows_from(current_.block));
    } else {
      await_tiles(first_tile(stop), second_tile(stop));
    }
    return first_tile(stop);
  }

  DEVICE Second await_second(int stop) {
    if constexpr (STAGES == 1) await_tiles(second_tile(stop));
    if constexpr (HAS_BLOCK_MASK) {
      next_ = next_.uniform();
      const int skipped_rows = (next_.block - current_.block - 1) * BLOCK_KV;
      first_.skip(skipped_rows);
      second_.skip(skipped_rows);
    }
    if (stop + 1 < indices().end) load_ahead(stop + 1, next_.block);
    return second_tile(stop);
  }

 private:
  DEVICE BlockEntry look_up(int stop) const {
    const BlockEntry entry = block_list_.at(block_lists_, stop);
    return HAS_BLOCK_MASK ? entry.uniform() : entry;
  }
  DEVICE int rows_from(int block) const { return rows_ - block * BLOCK_KV; }
  DEVICE First first_tile(int stop) const {
    return STAGES == 1 ? First{address_}.during(stop) : First{address_ + u32(stop) % 2 * STAGE_BYTES};
  }
  DEVICE Second second_tile(int stop) const { return {first_tile(stop).end()}; }

  DEVICE void load_ahead(int stop, int block) {
    first_tile(stop).load_next(first_, rows_from(block));
    if constexpr (STAGES == 2) second_tile(stop).load_next(second_, rows_from(block));
  }

  const BlockListParams& block_lists_;
  BlockList block_list_;
  BlockEntry current_, next_;
  u32 address_;
  Reader<FIRST_WIDTH> first_;
  Reader<SECOND_WIDTH> second_;
  int rows_;
};
