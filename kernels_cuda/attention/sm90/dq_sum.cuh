// Sums the key tiles' shares of dQ in a fixed order, so that the result repeats bit for bit.
//
// A block of queries has a float32 sum in global memory and a counter of the tiles that have added to it. The first
// tile stores its share, the next ones add theirs when the counter says so, and the last fetches the sum, adds its own
// share and writes dQ. So nothing is zeroed before or converted after. A tile waits only for tiles that were claimed
// before it, by blocks that are running, so the waits cannot deadlock.
//
// A step's dQ is computed transposed, in two shares of 64 columns by SHARE_QUERIES queries, one for each consumer
// warpgroup. The sum keeps a share in register order: [accumulator / 4][thread][4].
//
//   adders      one thread for each warpgroup moves its shares out. Barriers: `granted` and `filled`
//   announcer   one thread bumps the counter once both adders are done. The release that this needs is a device-wide
//               fence, which would cost an adder 14% of the kernel's time (H100, 4096 tokens)
#pragma once

#include "attention/sm90/backward.cuh"

constexpr bool SHARES_SPLIT_QUERIES = HeldScoreTile::PANELS == 1;
constexpr int SHARE_QUERIES = SHARES_SPLIT_QUERIES ? STEP_ROWS / 2 : STEP_ROWS;
constexpr int SHARE_FLOATS = PANEL_COLUMNS * SHARE_QUERIES, SHARE_BYTES = SHARE_FLOATS * sizeof(float);
static_assert(HeldScoreTile::PANELS <= 2, "two warpgroups cover two panels of dQ");

DEVICE int share_panel(int group) { return SHARES_SPLIT_QUERIES ? 0 : group; }
DEVICE int share_row(int group) { return SHARES_SPLIT_QUERIES ? group * SHARE_QUERIES : 0; }

using ShareBuffers = Ring<StreamedValueRing, 2, SHARE_BYTES>;  // Not a ring: stage g is warpgroup g's.
using NewsRing = Ring<ShareBuffers, 4, 0, u32*>;               // The counter to bump; null ends the announcer.

// A tile's place among those that add to one block of queries.
struct Turn {
  int before;
  bool is_last;

  static DEVICE Turn of(const Params& p, const Work& work, BlockEntry entry) {
    if constexpr (HAS_BLOCK_MASK) return {entry.kind.turn(), entry.kind.is_last()};
    const Mask mask{p.scores.mask, work.seq};
    const Span keys = mask.keys_seen_by({entry.block * STEP_ROWS, (entry.block + 1) * STEP_ROWS});
    const int tile = floor_div(work.row, RESIDENT_ROWS);
    const int below = tile - floor_div(keys.begin, RESIDENT_ROWS),
              above = floor_div(keys.end - 1, RESIDENT_ROWS) - tile;
    return p.upward ? Turn{above, below == 0} : Turn{below, above == 0};
  }
};

// One side's view of a warpgroup's buffer.
struct ShareBuffer {
  ShareBuffers at;

  DEVICE explicit ShareBuffer(int group) { at.stage = group; }
  DEVICE Barrier granted() const { return at.empty(); }
  DEVICE Barrier filled() const { return at.full(); }

  // For a consumer warp. Leaves the share as it is or, in the last turn, as a finished tile of dQ.
  DEVICE void hand_over(float (&share)[SHARE_QUERIES / 2], Turn turn, float scale, u32* repair_flag) {
    using Four = Vector<float, 4>;
    constexpr int STRIDE_BYTES = WARPGROUP_THREADS * sizeof(Four);
    pin(share);
    consumer_wait(granted(), at.parity);
    at.parity ^= 1;
    const u32 mine = at.data() + u32(thread_index()) % WARPGROUP_THREADS * sizeof(Four);
    if (turn.is_last) {
      u32 rounded[SHARE_QUERIES / 4];
      float probe = 0.f;  // As in check_for_repair.
#pragma unroll
      for (int i = 0; i < SHARE_QUERIES / 8; ++i) {
        const Four sum = turn.before > 0 ? load_shared<Four>(mine + i * STRIDE_BYTES) : Four{};
        auto total = [&](int j) { return (share[4 * i + j] + sum.at[j]) * scale; };
        rounded[2 * i] = pack<Element>(total(0), total(1));
        rounded[2 * i + 1] = pack<Element>(total(2), total(3));
        probe = fmaf(total(0), 0.f, fmaf(total(1), 0.f, i == 0 ? total(2) * 0.f : probe));
      }
      if (HAS_BLOCK_MASK) request_repair_unless_zero(repair_flag, probe);
      pin(rounded);
      sync_named(1 + at.stage, WARPGROUP_THREADS);  // The buffer changes its layout.
      store_transposed(at.data(), rounded);
    } else {
#pragma unroll
      for (int i = 0; i < SHARE_QUERIES / 8; ++i) {
        store_shared(mine + i * STRIDE_BYTES,
                     Four{{share[4 * i], share[4 * i + 1], share[4 * i + 2], share[4 * i + 3]}});
      }
    }
    fence_async_shared();
    sync_warp();
    filled().arrive(lane_index() == 0);
  }
};

DEVICE void init_dq_sum() {
  ShareBuffers::init(4, 1);
  NewsRing::init(2, 1);
}

DEVICE void announce_additions() {
  for (NewsRing news;; news.advance()) {
    producer_wait(news.full(), news.parity);
    u32* counter = news.metadata();
    if (!counter) return;
    news.empty().arrive();
    increment_release(counter);
  }
}

DEVICE void add_shares(const Params& p, int group) {
  constexpr int FIRST_COUNTER = 2;
  WorkRing tiles;
  NewsRing news;
  ShareBuffer buffer(group);
  u32 unreported = 0;  // The counter of the addition that was started last, if a tile will wait for it.
  auto report = [&](u32* counter) {
    wait_stores_written();
    fence_async_global();
    news.wait_empty();
    if (group == 0) news.set_metadata(counter);
    news.full().arrive();
    news.advance();
  };

  for (;; tiles.empty().arrive(), tiles.advance()) {
    producer_wait(tiles.full(), tiles.parity);
    Cursor cursor(p, tiles.metadata());
    if (cursor.left == 0) break;
#pragma unroll 1
    do {
      const Work work = tiles.metadata();  // Read again in each step, for want of registers.
      const BlockEntry entry = work.block_list.at(p.block_lists, cursor.stop);
      const Turn turn = Turn::of(p, work, entry);
      const int head = work.first_member + cursor.member;
      const u32 index = (work.batch * p.heads + head) * floor_div(p.padded_q_len, STEP_ROWS) + entry.block;
      const bool fetches = turn.is_last && turn.before > 0;

      if (!fetches) buffer.granted().arrive();
      if (unreported) report(p.counters + unreported);
      if (turn.before > 0) {
        spin_until([&] { return load_acquire(p.counters + FIRST_COUNTER + index) >= u32(turn.before); });
        fence_async_global();
      }
      float* sum = p.dq_sum + (2 * u64(index) + group) * SHARE_FLOATS;
      if (fetches) {
        buffer.granted().arrive_expecting(SHARE_BYTES);
        bulk_load(buffer.at.data(), sum, SHARE_BYTES, buffer.granted());
      }

      producer_wait(buffer.filled(), buffer.at.parity);
      buffer.at.parity ^= 1;
      if (turn.is_last) {
        const int row = entry.block * STEP_ROWS + share_row(group);
        tma_store(d_query_map(p), {share_panel(group) * PANEL_COLUMNS, row, head, tiles.metadata().batch},
                  buffer.at.data());
      } else if (turn.before == 0) {
        bulk_store(sum, buffer.at.data(), SHARE_BYTES);
      } else {
        bulk_add(sum, buffer.at.data(), SHARE_BYTES);
      }
      commit_stores();
      wait_stores_read();
      unreported = turn.is_last ? 0 : FIRST_COUNTER + index;
    } while (cursor.advance(p));
  }
  if (unreported) report(p.counters + unreported);
  report(nullptr);
}
