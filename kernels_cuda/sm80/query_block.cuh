// A block's share of the work in the kernels that stay with their queries: BLOCK_Q of them, from one head.
//
// Constants: BLOCK_Q, BLOCK_KV.
#pragma once

#include "common/schedule.cuh"
#include "sm80/scores.cuh"

// Each warp has this many of the block's queries.
constexpr int WARP_ROWS = BLOCK_Q / (THREADS / 32);

struct QueryBlockParams {
  ScoreParams scores;
  Schedule schedule;
  int kv_heads, heads_per_kv;
};

struct QueryBlock {
  const QueryBlockParams& p;
  int batch, head, first_query;

  // Each call works it out afresh. A kernel calls again after its loop, which has no registers to keep the result in.
  static DEVICE QueryBlock own(const QueryBlockParams& p) {
    const Place place = place_of(p.schedule, opaque(block_index()));
    const int tile = HAS_RIGHT_EDGE ? p.schedule.tiles_per_head - 1 - place.rank : place.rank;
    return {p, place.batch, place.head, tile * BLOCK_Q};
  }

  DEVICE Span key_blocks(const Scores& scores) const {
    return scores.mask.keys_seen_by({first_query, first_query + BLOCK_Q}).blocks(BLOCK_KV);
  }

  // From the block's first query on, in an array with a row for each query.
  template <int WIDTH, typename T>
  DEVICE Rows<T, WIDTH> query_rows(T* array) const {
    return head_rows<WIDTH>(array, batch, p.scores.mask.q_len, head, p.schedule.heads).from(first_query);
  }

  // The same in an array [batch, heads, q_len].
  template <typename T>
  DEVICE Rows<T, 1> query_scalars(T* array) const {
    const int q_len = p.scores.mask.q_len;
    return Rows<T, 1>{array + (i64(batch) * p.schedule.heads + head) * q_len, 1, q_len}.from(first_query);
  }

  // All the keys or values that the block's head reads.
  template <int WIDTH, typename T>
  DEVICE Rows<T, WIDTH> key_rows(T* array) const {
    return head_rows<WIDTH>(array, batch, p.scores.mask.kv_len, floor_div(head, p.heads_per_kv), p.kv_heads);
  }
};
