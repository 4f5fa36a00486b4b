// Sums the key tiles' partials of dQ in a fixed order, so that the result is deterministic.
//
// A block of queries has a float32 sum in global memory and a counter of the tiles that have added to it. The first
// tile stores its partial, the next ones add theirs when the counter reaches their turn, and the last fetches the sum,
// adds its own partial and writes dQ. So nothing is zeroed before or converted after. A tile waits only for tiles that
// were claimed before it, by CTAs that are running, so the waits cannot deadlock.
//
// A step's dQ is computed transposed, as two partials of 64 columns by PARTIAL_QUERIES queries, one for each consumer
// warpgroup. The sum keeps a partial in register order: [accumulator / 4][thread][4].
//
//   dQ writers   one thread for each warpgroup moves its partials to global memory. Barriers: `granted` and `filled`
//   signaller    one thread increments the counter once both writers are done. The release that this needs is a
//                device-wide fence, which in a writer would cost 14% of the kernel's time (H100, 4096 tokens)
#pragma once

#include "attention/sm90/backward.cuh"

// Each warpgroup takes one panel of dQ or, if there is only one panel, half of its queries.
constexpr bool PARTIALS_SPLIT_QUERIES = ResidentScoreTile::PANELS == 1;
constexpr int PARTIAL_QUERIES = PARTIALS_SPLIT_QUERIES ? STEP_ROWS / 2 : STEP_ROWS;
constexpr int PARTIAL_FLOATS = PANEL_COLUMNS * PARTIAL_QUERIES, PARTIAL_BYTES = PARTIAL_FLOATS * sizeof(float);
static_assert(ResidentScoreTile::PANELS <= 2, "two warpgroups cover two panels of dQ");

DEVICE int partial_panel(int warpgroup) { return PARTIALS_SPLIT_QUERIES ? 0 : warpgroup; }
DEVICE int partial_row(int warpgroup) { return PARTIALS_SPLIT_QUERIES ? warpgroup * PARTIAL_QUERIES : 0; }

using DqBuffers = Ring<StreamedValueRing, 2, PARTIAL_BYTES>;  // This never advances: stage g is warpgroup g's.
using SignalRing = Ring<DqBuffers, 4, 0, u32*>;               // It carries counters; null stops the signaller.

// A tile's place among those that add to one block of queries.
struct Turn {
  int before;  // The tiles that add before this one.
  bool is_last;

  static DEVICE Turn of(const Params& p, const Work& work, BlockEntry entry) {
    if constexpr (HAS_PREPASS) return {entry.kind.turn(), entry.kind.is_last()};
    const Mask mask{p.scores.mask, work.seq};
    const Span keys = mask.keys_seen_by({entry.block * STEP_ROWS, (entry.block + 1) * STEP_ROWS});
    const int tile = floor_div(work.row, RESIDENT_ROWS);
    const int below = tile - floor_div(keys.begin, RESIDENT_ROWS),
              above = floor_div(keys.end - 1, RESIDENT_ROWS) - tile;
    return p.upward ? Turn{above, below == 0} : Turn{below, above == 0};
  }
};

// A consumer's or dQ writer's view of a warpgroup's buffer.
struct DqBuffer {
  DqBuffers stages;

  DEVICE explicit DqBuffer(int warpgroup) { stages.stage = warpgroup; }
  DEVICE Barrier granted() const { return stages.empty(); }
  DEVICE Barrier filled() const { return stages.full(); }

  // A consumer warp calls this to put its partial in the buffer: in float32 or, in the last turn, as finished dQ.
  DEVICE void hand_over(float (&partial)[PARTIAL_QUERIES / 2], Turn turn, float scale, u32* repair_flag) {
    using Float4 = Vector<float, 4>;
    constexpr int STRIDE_BYTES = WARPGROUP_THREADS * sizeof(Float4);
    pin(partial);
    consumer_wait(granted(), stages.parity);
    stages.parity ^= 1;
    const u32 address = stages.data() + u32(thread_index()) % WARPGROUP_THREADS * sizeof(Float4);
    if (turn.is_last) {
      u32 rounded[PARTIAL_QUERIES / 4];
      float probe = 0.f;  // This detects non-finite results, as in check_for_repair.
#pragma unroll
      for (int i = 0; i < PARTIAL_QUERIES / 8; ++i) {
        const Float4 sum = turn.before > 0 ? load_shared<Float4>(address + i * STRIDE_BYTES) : Float4{};
        auto total = [&](int j) { return (partial[4 * i + j] + sum.at[j]) * scale; };
        rounded[2 * i] = pack<Element>(total(0), total(1));
        rounded[2 * i + 1] = pack<Element>(total(2), total(3));
        probe = fmaf(total(0), 0.f, fmaf(total(1), 0.f, i == 0 ? total(2) * 0.f : probe));
      }
      if (HAS_PREPASS) request_repair_unless_zero(repair_flag, probe);
      pin(rounded);
      // The buffer changes its layout, so every thread must have read its part of the sum.
      sync_named(1 + stages.stage, WARPGROUP_THREADS);
      store_transposed(stages.data(), rounded);
    } else {
#pragma unroll
      for (int i = 0; i < PARTIAL_QUERIES / 8; ++i) {
        store_shared(address + i * STRIDE_BYTES,
                     Float4{{partial[4 * i], partial[4 * i + 1], partial[4 * i + 2], partial[4 * i + 3]}});
      }
    }
    fence_async_shared();
    sync_warp();
    filled().arrive(lane_index() == 0);
  }
};

DEVICE void init_dq_sum() {
  DqBuffers::init(4, 1);
  SignalRing::init(2, 1);
}

// The signaller's loop.
DEVICE void signal_additions() {
  for (SignalRing signals;; signals.advance()) {
    producer_wait(signals.full(), signals.parity);
    u32* counter = signals.metadata();
    if (!counter) return;
    signals.empty().arrive();
    increment_release(counter);
  }
}

// A dQ writer's loop, which follows the same tiles and steps as its warpgroup.
DEVICE void write_dq_partials(const Params& p, int warpgroup) {
  constexpr int FIRST_COUNTER = 1;  // The tile counter comes first.
  WorkRing tiles;
  SignalRing signals;
  DqBuffer buffer(warpgroup);
  u32 unsignalled = 0;  // The counter of the addition that was started last, if a tile will wait for it.
  auto signal = [&](u32* counter) {
    wait_stores_written();
    fence_async_global();
    signals.wait_empty();
    if (warpgroup == 0) signals.set_metadata(counter);
    signals.full().arrive();
    signals.advance();
  };

  for (;; tiles.empty().arrive(), tiles.advance()) {
    producer_wait(tiles.full(), tiles.parity);
    Cursor cursor(p, tiles.metadata());
    if (cursor.steps_left == 0) break;
#pragma unroll 1
    do {
      const Work work = tiles.metadata();  // Each step reads it again, to save registers.
      const BlockEntry entry = work.block_list.at(p.block_lists, cursor.index);
      const Turn turn = Turn::of(p, work, entry);
      const int head = work.first_streamed_head + cursor.head_in_split;
      const u32 query_block = (work.batch * p.heads + head) * floor_div(p.padded_q_len, STEP_ROWS) + entry.block;
      const bool fetches = turn.is_last && turn.before > 0;

      if (!fetches) buffer.granted().arrive();
      if (unsignalled) signal(p.counters + unsignalled);
      if (turn.before > 0) {
        spin_until([&] { return load_acquire(p.counters + FIRST_COUNTER + query_block) >= u32(turn.before); });
        fence_async_global();
      }
      float* sum = p.dq_sum + (2 * u64(query_block) + warpgroup) * PARTIAL_FLOATS;
      if (fetches) {
        buffer.granted().arrive_expecting(PARTIAL_BYTES);
        bulk_load(buffer.stages.data(), sum, PARTIAL_BYTES, buffer.granted());
      }

      producer_wait(buffer.filled(), buffer.stages.parity);
      buffer.stages.parity ^= 1;
      if (turn.is_last) {
        const int row = entry.block * STEP_ROWS + partial_row(warpgroup);
        tma_store(d_query_map(p), {partial_panel(warpgroup) * PANEL_COLUMNS, row, head, tiles.metadata().batch},
                  buffer.stages.data());
      } else if (turn.before == 0) {
        bulk_store(sum, buffer.stages.data(), PARTIAL_BYTES);
      } else {
        bulk_add(sum, buffer.stages.data(), PARTIAL_BYTES);
      }
      commit_stores();
      wait_stores_read();
      unsignalled = turn.is_last ? 0 : FIRST_COUNTER + query_block;
    } while (cursor.advance(p));
  }
  if (unsignalled) signal(p.counters + unsignalled);
  signal(nullptr);
}
