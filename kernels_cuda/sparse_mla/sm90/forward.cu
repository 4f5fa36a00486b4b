// Sparse MLA's forward pass on Hopper, where the key is the value. CTAs are persistent, and take tiles of 64 heads in
// turn. attention/sm90_large_head/roles.cuh gives the warp roles; all threads of both PV warpgroups gather.
//
// Constants: those of sparse_mla/lists.cuh, attention/sm90_large_head/slots.cuh and attention/scores.cuh. Here HEAD_DIM
// includes the rotary columns.
#include "attention/sm90_large_head/roles.cuh"
#include "ptx/gather.cuh"
#include "sparse_mla/sm90/gather.cuh"

struct Params {
  TensorMap out;  // The map's rows are a list's heads, and its batch axis runs over the lists.
  Operands operands;
  float* lse;
  IndexLists lists;
  ScoreParams scores;
  u32 tiles;
};

static_assert(HEAD_DIM == VALUE_DIM + ROTARY_DIM && VALUE_DIM == 2 * PV_COLUMNS);

// The metadata of QUERIES is their tile's index. That of KEYS is an int: how many keys are left in the list.
struct TileIndex {
  int index;

  DEVICE TileIndex uniform() const { return {warp_uniform(index)}; }
};

struct Loader {
  static constexpr int ARRIVALS = 32 * PV_WARPS + 1;
  static constexpr bool GATHERS = true;
  using TileMetadata = TileIndex;

  const Params& p;
  const int warp;
  u32 next_tile = block_index();
  const int* block = nullptr;  // The next block of the tile's list.
  int keys_left = 0;
  OwnRows own = {};  // This thread's rows of that block, fetched one load ahead.
  bool ended = false;

  DEVICE Loader(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE void set_metadata(const Slot& slot, SlotKind kind, int metadata) const {
    if (warp == 0 && elect_one()) {
      slot.set_metadata(kind, metadata);
      slot.keys_full(0).arrive();
      slot.keys_full(1).arrive();
    }
    sync_warp();
  }

  static DEVICE void gather(const Slot& slot, OwnRows rows, const Element* array, const Element* rotary) {
    rows.copy<VALUE_DIM, 0, FIRST_HALF_PANELS>(slot.panel(0), array);
    arrive_after_copies(slot.keys_full(0));
    rows.copy<VALUE_DIM, FIRST_HALF_PANELS>(slot.panel(0), array);
    rows.copy<ROTARY_DIM>(slot.panel(panels_of(VALUE_DIM)), rotary);
    arrive_after_copies(slot.keys_full(1));
  }

  DEVICE void refill(const Slot& slot) {
    if (ended) return;
    slot.wait_empty();
    if (keys_left > 0) {
      gather(slot, own, p.operands.key, p.operands.key_pe);
      set_metadata(slot, SlotKind::KEYS, keys_left);
      keys_left -= BLOCK;
      block += keys_left > 0 ? BLOCK : 0;
    } else if (next_tile < p.tiles) {
      const HeadTile tile = HeadTile::at(p.lists, next_tile);
      gather(slot, OwnRows::heads_of(tile), p.operands.query, p.operands.query_pe);
      set_metadata(slot, SlotKind::QUERIES, next_tile);
      next_tile += block_count();
      block = tile.rows;
      keys_left = warp_uniform(tile.count);
    } else {
      slot.keys_full(0).arrive();
      set_metadata(slot, SlotKind::END, 0);
      ended = true;
    }
    own = OwnRows::listed(block);
  }

  DEVICE void after_keys(const Slot&) const {}
  DEVICE void wait_values(const Slot&) const {}
};

struct ScorePolicy {
  const Params& p;
  const int warp, index;
  const Scores scores;
  int keys_left;

  DEVICE ScorePolicy(const Params& p, int warp, const Slot& slot)
      : p(p), warp(warp), index(slot.metadata<TileIndex>().uniform().index), scores(p.scores, SeqInfo{}, 0, 0) {}

  DEVICE void begin_block(const Slot& slot) { keys_left = warp_uniform(slot.metadata<int>()); }

  DEVICE FragmentOrigin<false> evaluate(float (&s)[BLOCK / 2], const Slot&) const {
    const FragmentOrigin<false> origin = {0, 0};
    if (keys_left < BLOCK) {
      const int own_left = keys_left - origin.key(0);
#pragma unroll
      for (int i = 0; i < BLOCK / 2; ++i) s[i] = i / 4 * 8 + i % 2 < own_left ? s[i] : minus_infinity();
    }
    return origin;
  }

  DEVICE void finish_tile(const Softmax& softmax, float (&factors)[2]) const {
    const RowResult rows[2] = {softmax.finish(0, scores), softmax.finish(1, scores)};
    const HeadTile tile = HeadTile::at(p.lists, index);
    write_lse(p.lse, nullptr, nullptr, tile.first_head, opaque(WARP_ROWS * warp), tile.heads, rows);
    factors[0] = rows[0].factor;
    factors[1] = rows[1].factor;
  }
};

KERNEL(THREADS, 1) jaxattn_sparse_mla_sm90_forward(PARAMS(Params) p) {
  if (thread_index() == 32) prefetch_map(p.out);
  run_roles<ScorePolicy, Loader>(
      p, [&](TileIndex tile, int warp, const PvOutput& out, const float (&factors)[2], PvStaging staging) {
        const int list = floor_div(tile.index, p.lists.tiles_per_list);
        const int row = (tile.index - list * p.lists.tiles_per_list) * BLOCK + warp % 4 * WARP_ROWS;
        staging.store(p.out, row, 0, list, out, factors, warp / 4 * PV_COLUMNS);
      });
}
