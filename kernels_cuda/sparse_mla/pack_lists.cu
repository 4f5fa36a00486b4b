// The pre-pass of every sparse kernel. It drops the invalid indices from each list, and turns the rest into the rows of
// `IndexLists` (lists.cuh). One warp packs one list.
#include "common/math.cuh"
#include "constants.cuh"
#include "ptx/math.cuh"
#include "ptx/scatter.cuh"

struct Params {
  const int* indices;    // [batch, q_len, kv_heads, topk]
  const int* q_offsets;  // [batch], or null to use `q_offset`.
  int *rows, *counts;
  u32 lists;
  int topk, length;  // A list has `topk` entries before packing, and `length` after.
  int q_len, kv_len, kv_heads;
  int is_causal, q_offset;
};

constexpr int LOADS_IN_FLIGHT = 8;

KERNEL(THREADS, 1) jaxattn_sparse_mla_pack_lists(PARAMS(Params) p) {
  const u32 list = block_index() * (THREADS / 32) + thread_index() / 32, lane = lane_index();
  if (list >= p.lists) return;
  const int kv_head = list % p.kv_heads, query = list / p.kv_heads % p.q_len, batch = list / p.kv_heads / p.q_len;
  const i64 position = i64(query) + (p.q_offsets ? p.q_offsets[batch] : p.q_offset);
  const u32 end = p.is_causal ? max(min(position + 1, i64(p.kv_len)), i64(0)) : p.kv_len;
  const int* from = p.indices + u64(list) * p.topk;
  int* to = p.rows + u64(list) * p.length;

  u32 count = 0;
  for (u32 first = 0; first < p.topk; first += 32 * LOADS_IN_FLIGHT) {
    u32 indices[LOADS_IN_FLIGHT];  // They are unsigned, so a negative index fails the bounds check too.
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const u32 at = first + 32 * i + lane;
      indices[i] = at < p.topk ? load_constant(from + at) : -1;
    }
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const bool valid = indices[i] < end;
      const u32 votes = warp_votes(valid), place = count + count_ones(votes & ((1u << lane) - 1));
      if (valid) to[place] = (batch * p.kv_len + indices[i]) * p.kv_heads + kv_head;
      count += count_ones(votes);
    }
  }
  for (u32 at = count + lane; at < p.length; at += 32) to[at] = -1;
  if (lane == 0) p.counts[list] = count;
}
