// Brings one block of keys and values after another through shared memory, for a kernel that stays with its queries.
//
// Each step needs two tiles, one after the other. With one stage, either is copied while the other is in use, at two
// barriers a step. With two, both are copied a step ahead, at one barrier.
//
// Constants: BLOCK_KV, STAGES.
#pragma once

#include "common/mask.cuh"
#include "sm80/tile.cuh"

template <int FIRST_WIDTH, int SECOND_WIDTH>
class KeyStream {
  static_assert(STAGES == 1 || STAGES == 2, "a stream has one stage or two");
  using First = LoadedTile<BLOCK_KV, FIRST_WIDTH>;
  using Second = LoadedTile<BLOCK_KV, SECOND_WIDTH>;
  static constexpr int STAGE_BYTES = First::BYTES + Second::BYTES;

 public:
  static constexpr int BYTES = STAGES * STAGE_BYTES;

  // Starts the first copies.
  DEVICE KeyStream(u32 address, Rows<const Element, FIRST_WIDTH> first, Rows<const Element, SECOND_WIDTH> second,
                   Span blocks)
      : address_(address),
        first_(first.from(blocks.begin * BLOCK_KV)),
        second_(second.from(blocks.begin * BLOCK_KV)),
        rows_(first.count),
        end_(blocks.end) {
    if (!blocks.empty()) load_ahead(blocks.begin);
  }

  // All threads call these two in turn for each block. A tile is valid until the next call of `await_first`; the first
  // one only until that of `await_second`.
  DEVICE First await_first(int block) {
    if constexpr (STAGES == 1) {
      await_tiles(first_tile(block));
      second_tile(block).load_next(second_, rows_from(block));
    } else {
      await_tiles(first_tile(block), second_tile(block));
    }
    return first_tile(block);
  }

  DEVICE Second await_second(int block) {
    if constexpr (STAGES == 1) await_tiles(second_tile(block));
    if (block + 1 < end_) load_ahead(block + 1);
    return second_tile(block);
  }

 private:
  DEVICE int rows_from(int block) const { return rows_ - block * BLOCK_KV; }
  DEVICE First first_tile(int block) const { return {address_ + u32(block) % STAGES * STAGE_BYTES}; }
  DEVICE Second second_tile(int block) const { return {first_tile(block).end()}; }

  DEVICE void load_ahead(int block) {
    first_tile(block).load_next(first_, rows_from(block));
    if constexpr (STAGES == 2) second_tile(block).load_next(second_, rows_from(block));
  }

  u32 address_;
  Reader<FIRST_WIDTH> first_;
  Reader<SECOND_WIDTH> second_;
  int rows_, end_;
};
