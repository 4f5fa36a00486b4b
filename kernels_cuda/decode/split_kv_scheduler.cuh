// Divides the keys of a batch among workers, by the lengths that the sequences have at run time.
//
// Keys are counted in blocks, from the first that a sequence's queries see. The blocks of all sequences are laid end to
// end and each worker takes an equal run of them, so a long sequence goes to many workers and many short ones to one.
// What a worker has of one sequence is a piece. All thread blocks of a worker get the same pieces, for different heads.
// Every warp works the division out for itself, which is quicker than launching a kernel to do it. The planner sees to
// it that the blocks of a full batch can be counted in an int.
//
// Constants: BLOCK_KV, HAS_LEFT_EDGE, HAS_RIGHT_EDGE.
#pragma once

#include "attention/mask.cuh"
#include "common/broadcast.cuh"
#include "common/fast_divmod.cuh"

// An int for each batch item, or none.
struct PerItem {
  const int* data;
  int stride;  // 0 if all items share one.
};

DEVICE int value_or(const PerItem& x, int item, int otherwise) {
  return x.data ? load_constant(x.data + item * x.stride) : otherwise;
}

struct Division {
  PerItem lengths;     // They may be anything; without them, `capacity`.
  PerItem q_offsets;   // Only for causal calls. Without them, the last query is at the last key.
  PerItem first_keys;  // An item sees no more than `split_length` keys from here on; without them, from 0.
  int items, q_len, capacity, split_length;
  FastDivmod workers;
  int left;             // Of the window.
  FastDivmod parts;     // workers / items, rounded down.
  int always_in_parts;  // If not 0, each item has so many workers to itself, whatever the lengths.
  int smallest_share;   // In blocks. Less would save less time than another partial result takes.
  int blocks_to_start;  // What the start and end of a piece cost. An item's run begins with so many idle blocks.
};

struct Sequence {
  int q_offset;  // The position of the first query.
  Span keys;     // Those that any query sees, by position. No others may be read.

  static DEVICE Sequence of(const Division& d, int item) {
    // A length past the capacity still places the queries. Its bound keeps sums of positions within an int.
    const int length = min(max(value_or(d.lengths, item, d.capacity), 0), 1 << 30);
    const int q_offset = HAS_RIGHT_EDGE ? value_or(d.q_offsets, item, length - d.q_len) : length - d.q_len;
    Span keys = {HAS_LEFT_EDGE ? max(q_offset - d.left, 0) : 0,
                 min(max(q_offset + d.q_len, 0), min(length, d.capacity))};
    const int first = value_or(d.first_keys, item, 0);
    keys = {max(keys.begin, first), min(keys.end, first + d.split_length)};
    return {q_offset, {min(keys.begin, keys.end), keys.end}};
  }

  DEVICE int blocks() const { return ceil_div(keys.end - keys.begin, BLOCK_KV); }
};

struct Piece {
  int item, q_offset;
  Span keys;   // It may be empty. Only an item's last piece ends in part of a block.
  int number;  // Among the item's pieces, in the order of their keys. Only a worker's first piece can have more than 0.
  int count;   // Of the item's pieces. It is at least 1, so every item's result gets written.
  int slot;    // For its partial result. An item's pieces have consecutive slots, and no two pieces share one.
};

// The pieces of one worker:   for (Pieces pieces(d, worker); pieces.remain();) { Piece piece = pieces.next(); ... }
class Pieces {
 public:
  // All lanes of a warp take part.
  DEVICE Pieces(const Division& d, int worker)
      : d_(d), worker_(worker), is_in_parts_(d.always_in_parts), item_(d.items) {
    if (!is_in_parts_) start_balanced();
    if (!is_in_parts_ || worker >= d.items * d.parts.value) return;
    const int item = floor_div(worker, d.parts), blocks = Sequence::of(d, item).blocks();
    share_ = max(ceil_div(blocks, d.parts), d.smallest_share);
    if ((worker - item * d.parts.value) * share_ < max(blocks, 1)) item_ = item;
  }

  DEVICE bool remain() const { return item_ < d_.items; }

  DEVICE Piece next() {
    const int item = item_;
    const Sequence sequence = Sequence::of(d_, item);
    if (is_in_parts_) {
      const int number = worker_ - item * d_.parts.value, count = max(ceil_div(sequence.blocks(), share_), 1);
      item_ = d_.items;
      return {item, sequence.q_offset, keys_from(sequence, number * share_), number, count, worker_};
    }
    const int start = worker_ * share_, item_end = item_start_ + cost(sequence);
    const int first_worker = floor_div(item_start_, share_), last_worker = floor_div(item_end - 1, share_);
    const Span keys = keys_from(sequence, start - item_start_ - d_.blocks_to_start);
    item_ = item_end < start + share_ ? item + 1 : d_.items;
    item_start_ = item_end;
    return {item, sequence.q_offset, keys, worker_ - first_worker, last_worker - first_worker + 1, worker_ + item};
  }

 private:
  // Sets `is_in_parts_` instead if that is no slower. Then no worker has a second piece to start.
  DEVICE void start_balanced() {
    const Division& d = d_;
    // Each lane sums a run of items. The sums before it then tell whether the worker starts among them.
    const int lane = lane_index(), per_lane = ceil_div(d.items, 32);
    const int first = min(lane * per_lane, d.items), end = min(first + per_lane, d.items);
    int own = 0, longest = 0;
#pragma unroll 1
    for (int item = first; item < end; ++item) {
      const Sequence sequence = Sequence::of(d, item);
      own += cost(sequence);
      longest = max(longest, sequence.blocks());
    }
    int before = 0, total = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = shuffle_xor(total, distance);
      before += lane & distance ? other : 0;
      total += other;
    }
    share_ = max(ceil_div(total, d.workers), d.smallest_share);
    if (d.parts.value && !any_in_warp(longest > i64(share_) * d.parts.value)) {
      is_in_parts_ = true;
      return;
    }

    const int start = worker_ * share_;
    if (before <= start && start < before + own) {
      int after = before;
      item_ = first - 1;
#pragma unroll 1
      while (after <= start) item_start_ = after, after += cost(Sequence::of(d, ++item_));
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      item_ = min(item_, shuffle_xor(item_, distance));
      item_start_ = max(item_start_, shuffle_xor(item_start_, distance));
    }
  }

  DEVICE int cost(const Sequence& sequence) const { return d_.blocks_to_start + sequence.blocks(); }

  // The keys in a share that starts at `block`, which may lie outside the sequence.
  DEVICE Span keys_from(const Sequence& sequence, int block) const {
    const auto key = [&](int b) {
      return min(sequence.keys.begin + min(max(b, 0), sequence.blocks()) * BLOCK_KV, sequence.keys.end);
    };
    return {key(block), key(block + share_)};
  }

  const Division& d_;
  int worker_;
  bool is_in_parts_;
  int item_;
  int share_;           // In blocks.
  int item_start_ = 0;  // The blocks before the item's run.
};
