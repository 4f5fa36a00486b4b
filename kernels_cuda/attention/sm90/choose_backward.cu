// Chooses between two backward passes that are both launched; see
// jaxattn/_backends/cuda/attention/sm90/backward_scattered.py. It moves the loser's tile counters past all tiles, so
// those kernels exit at once.
//
// It is one CTA, which estimates from the ends of the key tiles' block lists how many steps the fused kernel would
// wait.
#include "attention/block_kind.cuh"
#include "constants.cuh"

struct Params {
  const BlockEntry* lists;  // [matrices, tiles, list_stride], as attention/block_list.cuh describes them.
  u32 list_count, tiles, list_stride;
  int concurrent_tiles;  // The tiles of one head that run at once.
  int upward;            // As in backward.cuh.
  u32* counters;
  int fused_counter, dkv_counter, dq_counter;
  u32* keeps_fused;  // This cancels the other pass's pre-pass.
};

// The other pass takes this much longer than a fused kernel that never waits.
constexpr float SPLIT_COST = 0.25f;

struct Extent {
  int count, first, last;

  static DEVICE Extent of(const Params& p, u32 index) {
    const BlockEntry* list = p.lists + u64(index) * p.list_stride;
    const BlockEntry header = load_constant(list);
    return {header.block, load_constant(&list[1].block), BlockEntry::unpacked(header.kind).block};
  }
};

// `next` is the list of the keys that follow.
DEVICE float waits(const Params& p, Extent own, Extent next) {
  if (own.count == 0) return 0.f;
  // A tile with many gaps reaches its blocks at other times than its neighbours do.
  const float scattered = 2 * (own.last - own.first + 1) > 3 * own.count ? own.count : 0;
  // A tile that adds first but starts further back, as that of a few global keys does, holds up all that follow it.
  const int lag = next.count == 0 ? 0 : p.upward ? own.first - next.first : own.last - next.last;
  return scattered + float(max(lag, 0)) * p.concurrent_tiles;
}

KERNEL(THREADS, 1) jaxattn_attention_sm90_choose_backward(PARAMS(Params) p) {
  float loss = 0.f;  // That of the fused kernel beside the other pass, in steps.
#pragma unroll 4
  for (u32 index = thread_index(); index < p.list_count; index += THREADS) {
    const Extent own = Extent::of(p, index), next = Extent::of(p, (index + 1) % p.tiles ? index + 1 : index);
    loss += waits(p, own, next) - SPLIT_COST * own.count;
  }
  static_assert(THREADS == 32 * 32, "each lane reads one warp's sum");
  loss = warp_sum(loss);
  if (lane_index() == 0) store_shared(shared_base() + thread_index() / 32 * sizeof(float), loss);
  sync_block();
  loss = warp_sum(load_shared<float>(shared_base() + lane_index() * sizeof(float)));
  if (thread_index() != 0) return;

  constexpr u32 PAST_ALL_TILES = 1u << 31;
  *p.keeps_fused = loss <= 0.f;
  if (loss > 0.f) {
    p.counters[p.fused_counter] = PAST_ALL_TILES;
  } else {
    p.counters[p.dkv_counter] = p.counters[p.dq_counter] = PAST_ALL_TILES;
  }
}
