// Divides the keys of a batch among workers, by the lengths that the sequences have at run time.
//
// Keys are counted in blocks, from the first that a sequence's queries see. The blocks of all sequences are laid end to
// end and each worker takes an equal run of them, so a long sequence goes to many workers and many short ones to one.
// What a worker has of one sequence is a piece. All thread blocks of a worker get the same pieces, for different heads.
// Every warp works the division out for itself, which is quicker than launching a kernel to do it. The planner sees to
// it that the blocks of a full batch can be counted in an int.
//
// Constants: BLOCK_KV, HAS_LEFT_EDGE.
#pragma once

#include "common/mask.cuh"
#include "common/operands.cuh"

struct Division {
  Items lengths;     // int. They may be anything; without them, `capacity`.
  Items first_keys;  // int. If given, an item sees no more than `split_length` keys from here on.
  int items, q_len, capacity, split_length, workers;
  int left;             // Of the window.
  int parts_per_item;   // If not 0, each item has so many workers to itself, whatever the lengths.
  int smallest_share;   // In blocks. Less would save less time than another partial result takes.
  int blocks_to_start;  // What the start and end of a piece cost. An item's run begins with so many idle blocks.
};

struct Sequence {
  int q_offset;  // The position of the first query.
  Span keys;     // Those that any query sees, by position. No others may be read.

  static DEVICE Sequence of(const Division& d, int item) {
    const int length = d.lengths.data ? min(max(*item_of<int>(d.lengths, item), 0), d.capacity) : d.capacity;
    Span keys = {HAS_LEFT_EDGE ? max(length - d.q_len - d.left, 0) : 0, length};
    if (d.first_keys.data) {
      const int first = *item_of<int>(d.first_keys, item);
      keys = {max(keys.begin, first), min(keys.end, first + d.split_length)};
    }
    return {length - d.q_len, {min(keys.begin, keys.end), keys.end}};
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
  DEVICE Pieces(const Division& d, int worker) : d_(d), worker_(worker) {
    if (d.parts_per_item) {
      const int item = floor_div(worker, d.parts_per_item), blocks = Sequence::of(d, item).blocks();
      share_ = max(ceil_div(blocks, d.parts_per_item), d.smallest_share);
      item_ = (worker - item * d.parts_per_item) * share_ < max(blocks, 1) ? item : d.items;
      return;
    }
    // Each lane sums a run of items. The sums before it then tell whether the worker starts among them.
    const int lane = lane_index(), per_lane = ceil_div(d.items, 32);
    const int first = min(lane * per_lane, d.items), end = min(first + per_lane, d.items);
    int own = 0;
#pragma unroll 1
    for (int item = first; item < end; ++item) own += cost(Sequence::of(d, item));
    int before = 0, total = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = shuffle_xor(total, distance);
      before += lane & distance ? other : 0;
      total += other;
    }
    share_ = max(ceil_div(total, d.workers), d.smallest_share);

    const int start = worker * share_;
    item_ = d.items;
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

  DEVICE bool remain() const { return item_ < d_.items; }

  DEVICE Piece next() {
    const int item = item_;
    const Sequence sequence = Sequence::of(d_, item);
    if (d_.parts_per_item) {
      const int number = worker_ - item * d_.parts_per_item, count = max(ceil_div(sequence.blocks(), share_), 1);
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
  DEVICE int cost(const Sequence& sequence) const { return d_.blocks_to_start + sequence.blocks(); }

  // The keys in a share that starts at `block`, which may lie outside the sequence.
  DEVICE Span keys_from(const Sequence& sequence, int block) const {
    const auto key = [&](int b) {
      return min(sequence.keys.begin + min(max(b, 0), sequence.blocks()) * BLOCK_KV, sequence.keys.end);
    };
    return {key(block), key(block + share_)};
  }

  const Division& d_;
  int worker_, item_;
  int share_;           // In blocks.
  int item_start_ = 0;  // The blocks before the item's run.
};
