// The work of a ragged batch, as schedule.cu writes it and the attention kernels claim it.
//
// A tile is a run of one sequence's tokens, with one split of the keys that they see. It is run once for each head
// tile, which is the heads that one CTA takes. A ticket names such a run: tile * head_tiles + head_tile.
//
// There are two queues, each with its longest tiles first. The short queue has the sequences of one tile, which use
// each key once and so are bound by memory. The long queue has the rest, which are bound by the tensor cores. Either
// each has a launch of its own, or one launch's CTAs are divided between them, so that both kinds of work overlap. A
// CTA whose queue runs out then helps with the other.
#pragma once

#include "attention/mask.cuh"
#include "common/fast_divmod.cuh"
#include "decode/combination.cuh"

constexpr int SHORT_QUEUE = 0, LONG_QUEUE = 1;

struct alignas(16) RaggedTile {
  int batch;
  int first_row, tokens;  // The tile's tokens among those of the whole batch.
  int q_offset;           // The position of the first.
  Span keys;              // The split's keys, or {0, 0}. Splits meet at multiples of the queue's block size.
  int slot, splits;       // If there are several splits, the partial result of token i goes to slot + i * splits.
  int first_key;          // The first key that any query of the sequence sees. Earlier ones may hold anything.
  int tree_start;         // The key that a tree mask's first column stands for. It is past all keys if none applies.
  int head_tile;          // `TileClaims` fills this in.

  DEVICE Destination destination(int token) const {
    return {batch, splits == 1 ? first_row + token : slot + token * splits, splits == 1};
  }
};

struct alignas(16) RaggedHeader {
  int begin[2], end[2];  // Each queue's tickets.
  u32 next[2];           // Each queue's next ticket to draw. The CTAs take their first ones without drawing.
  int long_ctas;         // In a launch for both queues, the CTAs that start with the long one.
  int combinations, gaps;
};

struct RaggedQueues {
  RaggedHeader* header;
  const RaggedTile* tiles;
  FastDivmod head_tiles;
  int queue, serves_both;  // The launch serves `queue` alone, unless `serves_both`.
};

// Iterates over a CTA's tiles. All the threads that use it call it together, and `draw(counter)` must increment the
// counter once and give them all its previous value:
//
//   for (TileClaims claims(queues); claims.has_tile(draw); claims.advance(draw)) { ... claims.tile() ... }
class TileClaims {
 public:
  DEVICE explicit TileClaims(const RaggedQueues& p) : p_(p), may_switch_(p.serves_both) {
    const RaggedHeader header = *p.header;
    const bool is_long = p.serves_both ? block_index() < header.long_ctas : p.queue == LONG_QUEUE;
    queue_ = is_long ? LONG_QUEUE : SHORT_QUEUE;
    ticket_ = block_index() + (is_long ? header.begin[LONG_QUEUE] : header.begin[SHORT_QUEUE]);
    if (p.serves_both && !is_long) ticket_ -= header.long_ctas;
    end_ = is_long ? header.end[LONG_QUEUE] : header.end[SHORT_QUEUE];
  }

  template <typename Draw>
  DEVICE bool has_tile(Draw draw) {
    if (ticket_ >= end_ && may_switch_) {
      may_switch_ = false;
      queue_ ^= 1;
      end_ = p_.header->end[queue_];
      advance(draw);
    }
    return ticket_ < end_;
  }

  template <typename Draw>
  DEVICE void advance(Draw draw) {
    ticket_ = draw(p_.header->next + queue_);
  }

  DEVICE RaggedTile tile() const {
    RaggedTile tile = p_.tiles[floor_div(ticket_, p_.head_tiles)];
    tile.head_tile = remainder_of(ticket_, p_.head_tiles);
    return tile;
  }

 private:
  const RaggedQueues& p_;
  bool may_switch_;
  int queue_, ticket_, end_;
};
