// Zeroes dS in the blocks that the kernel that stores it does not visit. A warp takes one block of one head.
//
// Constants: those of attention/block_list.cuh.
#include "attention/block_list.cuh"

using Chunk = Vector<u32, 4>;

struct Params {
  Chunk* d_scores;  // [batch, heads, q_len, row_chunks]
  BlockKindParams kinds;
  u32 warps, heads;
  int heads_per_list, q_len, block_q;
  int row_chunks, block_chunks;  // The chunks that a row of dS takes, and a block of keys.
};

KERNEL(THREADS, 4) jaxattn_attention_zero_skipped_ds(PARAMS(Params) p) {
  const u32 index = block_index() * (THREADS / 32) + warp_uniform(thread_index() / 32);
  if (index >= p.warps) return;
  const u32 q_blocks = ceil_div(p.q_len, p.block_q), kv_blocks = ceil_div(p.row_chunks, p.block_chunks);
  const u32 kv_block = index % kv_blocks, q_block = index / kv_blocks % q_blocks,
            flat_head = index / kv_blocks / q_blocks;
  if (block_kind_at(p.kinds, flat_head / p.heads, floor_div(flat_head % p.heads, p.heads_per_list), q_block, kv_block)
          .bits)
    return;
  const int query = q_block * p.block_q, chunk = kv_block * p.block_chunks;
  const u32 rows = min(p.block_q, p.q_len - query), chunks = min(p.block_chunks, p.row_chunks - chunk);
  Chunk* first = p.d_scores + (u64(flat_head) * p.q_len + query) * p.row_chunks + chunk;
  for (u32 i = lane_index(); i < rows * chunks; i += 32) first[u64(i / chunks) * p.row_chunks + i % chunks] = {};
}
