// The producer of Hopper's backward kernels: one thread that claims tiles and loads their operands by TMA.
#pragma once

#include "attention/sm90/backward.cuh"

template <bool IS_FUSED>
DEVICE Work work_at(const Params& p, u32 tile_index) {
  const int first_rows = p.upward ? p.schedule.tiles_per_head - 1 : 0;
  const TileCoord coord = MAY_HAVE_GLOBAL_TOKENS && !IS_FUSED ? tile_coord_with_lead(p.schedule, tile_index, first_rows)
                                                              : tile_coord_of(p.schedule, tile_index);
  const int row = RESIDENT_ROWS * (p.upward ? p.schedule.tiles_per_head - 1 - coord.rank : coord.rank);
  const Mask mask = Mask::of(p.scores.mask, coord.batch);
  const Span rows = {row, row + RESIDENT_ROWS};
  Span range = (KV_IS_RESIDENT ? mask.queries_seeing(rows) : mask.keys_seen_by(rows)).blocks(STEP_ROWS);
  int head = coord.head * p.heads_per_split;
  if (KV_IS_RESIDENT && !TILE_WORK_VARIES) {
    const int head_split = floor_div(coord.head, p.query_splits),
              query_split = coord.head - head_split * p.query_splits;
    range = {floor_div(range.end * query_split, p.query_splits),
             floor_div(range.end * (query_split + 1), p.query_splits)};
    head = head_split * p.heads_per_split;
  }
  const BlockList block_list = BlockList::of(p.block_lists, coord.batch, head, floor_div(row, RESIDENT_ROWS), range);
  const int steps = (block_list.indices.end - block_list.indices.begin) * p.heads_per_split;
  return {row,      coord.head, coord.batch, steps, KV_IS_RESIDENT ? head : floor_div(head, p.heads_per_kv),
          mask.seq, block_list};
}

template <typename TileType, typename RingType, typename Map>
DEVICE void load_stage(const RingType& ring, const Map& map, int row, int head, int batch, int more_bytes = 0) {
  ring.wait_empty();
  ring.full().arrive_expecting(TileType::BYTES + more_bytes);
  TileType{ring.data()}.load(map, row, head, batch, ring.full());
}

// Claims tiles and loads their operands. Tiles with no steps are skipped; zero_skipped.py clears their gradients
// beforehand. The fused kernel must claim its tiles in the order of their turns, and releases V before K.
template <bool IS_FUSED>
DEVICE void produce(const Params& p) {
  Rings rings;
  auto publish = [&](const Work& work) {
    rings.work.wait_empty();
    rings.work.set_metadata(work);
    rings.work.full().arrive();
    rings.work.advance();
  };
  auto load_resident = [&](int row, int head, int batch) {
    if (IS_FUSED) load_stage<ResidentValueTile>(rings.resident_value, p.resident_value, row, head, batch);
    load_stage<ResidentScoreTile>(rings.resident_score, resident_score_map(p), row, head, batch);
    if (!IS_FUSED) load_stage<ResidentValueTile>(rings.resident_value, p.resident_value, row, head, batch);
    rings.resident_score.advance();
    rings.resident_value.advance();
  };

  for (u32 tile_index; (tile_index = fetch_increment(p.counters + p.tile_counter)) < tile_count(p.schedule);) {
    const Work work = work_at<IS_FUSED>(p, tile_index);
    if (work.steps == 0) continue;
    publish(work);
    const int resident_head = KV_IS_RESIDENT ? floor_div(work.head, p.splits) : work.head;
    const SeqStart queries = SeqStart::of(work.batch, p.scores.mask.q_len, work.seq.q_len);
    const SeqStart keys = SeqStart::of(work.batch, p.scores.mask.kv_len, work.seq.kv_len);
    const SeqStart resident = KV_IS_RESIDENT ? keys : queries, streamed = KV_IS_RESIDENT ? queries : keys;
    ResidentScoreTile::prefetch(resident_score_map(p), resident.row + work.row, resident_head, resident.batch);
    ResidentValueTile::prefetch(p.resident_value, resident.row + work.row, resident_head, resident.batch);

    Cursor cursor(p, work);
    bool is_first_step = true;
#pragma unroll 1
    do {
      const int row = work.block_list.at(p.block_lists, cursor.index).block * STEP_ROWS,
                head = work.first_streamed_head + cursor.head_in_split;
      load_stage<StreamedScoreTile>(rings.streamed_score, streamed_score_map(p), streamed.row + row, head,
                                    streamed.batch, STATISTICS_BYTES);
      if constexpr (KV_IS_RESIDENT) {
        const PackedStats* from = p.statistics + u64(work.batch * p.heads + head) * p.padded_q_len + row;
        bulk_load(rings.statistics(), from, STATISTICS_BYTES, rings.streamed_score.full());
      }
      load_stage<StreamedValueTile>(rings.streamed_value, p.streamed_value, streamed.row + row, head, streamed.batch);
      rings.streamed_score.advance();
      rings.streamed_value.advance();
      // The resident tiles are loaded after the first streamed ones, because their buffers come free later.
      if (is_first_step) load_resident(resident.row + work.row, resident_head, resident.batch);
      is_first_step = false;
    } while (cursor.advance(p));
  }
  publish({});
  if (WATCHDOG) rings.resident_score.drain();
}

// The body of a kernel that has only this producer, and consumer warps that are all alike.
template <typename ConsumerType>
DEVICE void produce_and_consume(const Params& p) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    Rings::init(p, CONSUMER_WARPS, CONSUMER_WARPS);
    fence_barrier_init();
  }
  sync_block();

  if (warp < 4) {
    shrink_registers<producer_registers(CONSUMER_REGISTERS)>();
    if (warp == 0 && elect_one()) produce<false>(p);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    ConsumerType(p, warp - 4).run();
  }
}
