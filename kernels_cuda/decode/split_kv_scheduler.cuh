// The split-KV (flash-decoding) scheduler. It divides a batch's keys among CTA groups, by the lengths that the
// sequences have at run time.
//
// A split is the range of one sequence's keys that one CTA group attends to. All CTAs of a group get the same splits,
// for different heads. Keys are counted in blocks of BLOCK_KV, from the first that a sequence's queries see. There are
// two modes:
//
//   balanced       The blocks of all sequences are laid end to end and each group takes an equal run of them. So a long
//                  sequence goes to many groups, and many short ones go to one.
//   per sequence   Each sequence has the same number of groups to itself, so no group has more than one split.
//
// Every warp computes the schedule for itself, which is quicker than launching a kernel to do it. The planner ensures
// that the block count of a full batch fits in an int.
//
// Constants: BLOCK_KV, HAS_LEFT_BOUND, HAS_RIGHT_BOUND.
#pragma once

#include "attention/mask.cuh"
#include "common/broadcast.cuh"
#include "common/fast_divmod.cuh"
#include "decode/per_sequence.cuh"

struct SplitKvScheduler {
  PerSequence lengths;     // KV lengths, which may hold any value. The default is `capacity`.
  PerSequence q_lengths;   // The real queries, which may hold any value too. The default is `q_len`.
  PerSequence q_offsets;   // First query positions, for causal calls. By default the last query is at the last key.
  PerSequence first_keys;  // A sequence sees at most `split_length` keys from this one on. The default is 0.
  int batch_size, q_len, capacity;
  int split_length;  // The length of one of `mla_decode_partials`' key ranges, and otherwise `capacity`.
  FastDivmod cta_groups;
  int left;                   // The sliding window's left bound.
  FastDivmod groups_per_seq;  // cta_groups / batch_size, rounded down.
  int always_per_sequence;    // If not 0, the mode is per sequence whatever the lengths.
  int min_blocks_per_split;   // Fewest KV blocks in a split; fewer would not repay the combine step.
  int overhead_blocks;        // The cost of a split's prologue and epilogue, as idle blocks before each sequence.
};

// Where one sequence's queries are, and which keys they see.
struct Sequence {
  int q_offset;  // The position of the first query.
  int q_len;     // The queries that are real. The others see no key.
  Span keys;     // The positions of the keys that any query sees. No other key may be read.

  static DEVICE Sequence of(const SplitKvScheduler& s, int batch) {
    const int length = length_or(s.lengths, batch, s.capacity), queries = length_or(s.q_lengths, batch, s.q_len);
    const int q_offset = HAS_RIGHT_BOUND ? value_or(s.q_offsets, batch, length - queries) : length - queries;
    Span keys = {HAS_LEFT_BOUND ? max(q_offset - s.left, 0) : 0,
                 queries ? min(max(q_offset + queries, 0), min(length, s.capacity)) : 0};
    const int first = value_or(s.first_keys, batch, 0);
    keys = {max(keys.begin, first), min(keys.end, first + s.split_length)};
    return {q_offset, min(queries, s.q_len), {min(keys.begin, keys.end), keys.end}};
  }

  DEVICE int blocks() const { return ceil_div(keys.end - keys.begin, BLOCK_KV); }
};

struct Split {
  int batch, q_offset, q_len;
  Span keys;  // The range may be empty. Only a sequence's last split ends in an incomplete block.
  int index;  // The index among the sequence's splits, in key order. Only a group's first split can have one above 0.
  int count;  // The sequence's number of splits. It is at least 1, so every sequence's result gets written.
  int slot;   // Where the partial result goes. A sequence's splits have consecutive slots, and no two splits share one.
};

// Iterates over the splits of one CTA group:
//
//   for (SplitIterator splits(scheduler, cta_group); splits.has_next();) { Split split = splits.next(); ... }
class SplitIterator {
 public:
  // All lanes of a warp must call the constructor together.
  DEVICE SplitIterator(const SplitKvScheduler& s, int cta_group)
      : s_(s), cta_group_(cta_group), is_per_sequence_(s.always_per_sequence), batch_(s.batch_size) {
    if (!is_per_sequence_) start_balanced();
    if (!is_per_sequence_ || cta_group >= s.batch_size * s.groups_per_seq.value) return;
    const int batch = floor_div(cta_group, s.groups_per_seq), blocks = Sequence::of(s, batch).blocks();
    blocks_per_group_ = max(ceil_div(blocks, s.groups_per_seq), s.min_blocks_per_split);
    if ((cta_group - batch * s.groups_per_seq.value) * blocks_per_group_ < max(blocks, 1)) batch_ = batch;
  }

  DEVICE bool has_next() const { return batch_ < s_.batch_size; }

  DEVICE Split next() {
    const int batch = batch_;
    const Sequence sequence = Sequence::of(s_, batch);
    if (is_per_sequence_) {
      const int index = cta_group_ - batch * s_.groups_per_seq.value,
                count = max(ceil_div(sequence.blocks(), blocks_per_group_), 1);
      batch_ = s_.batch_size;
      const Span keys = keys_from(sequence, index * blocks_per_group_);
      return {batch, sequence.q_offset, sequence.q_len, keys, index, count, cta_group_};
    }
    const int start = cta_group_ * blocks_per_group_, seq_end = seq_start_ + cost(sequence);
    const int first_group = floor_div(seq_start_, blocks_per_group_),
              last_group = floor_div(seq_end - 1, blocks_per_group_);
    const Span keys = keys_from(sequence, start - seq_start_ - s_.overhead_blocks);
    batch_ = seq_end < start + blocks_per_group_ ? batch + 1 : s_.batch_size;
    seq_start_ = seq_end;
    const int index = cta_group_ - first_group, count = last_group - first_group + 1;
    return {batch, sequence.q_offset, sequence.q_len, keys, index, count, cta_group_ + batch};
  }

 private:
  // Finds the group's first sequence in balanced mode. Switches to per-sequence mode instead if that is no slower,
  // because then no group has a second split to start.
  DEVICE void start_balanced() {
    const SplitKvScheduler& s = s_;
    // Each lane sums the costs of a run of sequences. A prefix sum then tells in which lane's run the group starts.
    const int lane = lane_index(), per_lane = ceil_div(s.batch_size, 32);
    const int first = min(lane * per_lane, s.batch_size), end = min(first + per_lane, s.batch_size);
    int lane_cost = 0, longest = 0;
#pragma unroll 1
    for (int batch = first; batch < end; ++batch) {
      const Sequence sequence = Sequence::of(s, batch);
      lane_cost += cost(sequence);
      longest = max(longest, sequence.blocks());
    }
    int before = 0, total = lane_cost;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = shuffle_xor(total, distance);
      before += lane & distance ? other : 0;
      total += other;
    }
    blocks_per_group_ = max(ceil_div(total, s.cta_groups), s.min_blocks_per_split);
    if (s.groups_per_seq.value && !any_in_warp(longest > i64(blocks_per_group_) * s.groups_per_seq.value)) {
      is_per_sequence_ = true;
      return;
    }

    const int start = cta_group_ * blocks_per_group_;
    if (before <= start && start < before + lane_cost) {
      int after = before;
      batch_ = first - 1;
#pragma unroll 1
      while (after <= start) seq_start_ = after, after += cost(Sequence::of(s, ++batch_));
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      batch_ = min(batch_, shuffle_xor(batch_, distance));
      seq_start_ = max(seq_start_, shuffle_xor(seq_start_, distance));
    }
  }

  DEVICE int cost(const Sequence& sequence) const { return s_.overhead_blocks + sequence.blocks(); }

  // Returns the sequence's keys in a group's run that starts at `block`, which may lie outside the sequence.
  DEVICE Span keys_from(const Sequence& sequence, int block) const {
    const auto key = [&](int b) {
      return min(sequence.keys.begin + min(max(b, 0), sequence.blocks()) * BLOCK_KV, sequence.keys.end);
    };
    return {key(block), key(block + blocks_per_group_)};
  }

  const SplitKvScheduler& s_;
  int cta_group_;
  bool is_per_sequence_;
  int batch_;  // The sequence of the next split, or `batch_size` if there is none.
  int blocks_per_group_;
  int seq_start_ = 0;  // In balanced mode, the total cost of the sequences before `batch_`, in blocks.
};
