// Zeroes the gradients where the backward pass writes nothing: in blocks of queries that see no key, or of keys that no
// query sees. Clearing all three gradients instead would move as many bytes as computing them does.
//
// A warp takes one block of rows of one head of one gradient.
//
// Constants: those of attention/block_list.cuh.
#include "attention/block_list.cuh"

using Chunk = Vector<u32, 4>;

struct Gradient {
  Chunk* data;  // [batch, length, heads, chunks]
  u32 warps, heads, chunks;
  int by_keys;  // Whether the rows are keys.
  int heads_per_list;
};

struct Params {
  Gradient gradients[5];
  MaskParams mask;
  BlockKindParams kinds;
  int block_q, block_kv;
  const u32* cancelled;
};

DEVICE bool is_visited(const Params& p, const Gradient& g, int batch, int head, int block, Span rows) {
  const Mask mask = Mask::of(p.mask, batch);
  const Span others =
      g.by_keys ? mask.queries_seeing(rows).blocks(p.block_q) : mask.keys_seen_by(rows).blocks(p.block_kv);
  if constexpr (!HAS_PREPASS) {
    return !others.empty();
  } else {
    const int list = floor_div(head, g.heads_per_list);
    for (int first = others.begin; first < others.end; first += 32) {
      const int other = min(first + lane_index(), others.end - 1);
      const BlockKind kind = block_kind_at(p.kinds, batch, list, g.by_keys ? other : block, g.by_keys ? block : other);
      if (any_in_warp(kind.bits != 0)) return true;
    }
    return false;
  }
}

DEVICE void zero_block(const Params& p, const Gradient& g, u32 index) {
  const int length = g.by_keys ? p.mask.kv_len : p.mask.q_len, size = g.by_keys ? p.block_kv : p.block_q;
  const u32 blocks = ceil_div(length, size);
  const int head = index % g.heads, block = index / g.heads % blocks, batch = index / g.heads / blocks;
  const Span rows = {block * size, min((block + 1) * size, length)};
  if (is_visited(p, g, batch, head, block, rows)) return;
  Chunk* first = g.data + ((u64(batch) * length + rows.begin) * g.heads + head) * g.chunks;
  for (u32 i = lane_index(); i < (rows.end - rows.begin) * g.chunks; i += 32) {
    first[u64(i / g.chunks) * g.heads * g.chunks + i % g.chunks] = {};
  }
}

KERNEL(THREADS, 4) jaxattn_attention_sm90_zero_skipped(PARAMS(Params) p) {
  if (is_cancelled(p.cancelled)) return;
  u32 index = block_index() * (THREADS / 32) + warp_uniform(thread_index() / 32);
#pragma unroll 1
  for (const Gradient& gradient : p.gradients) {
    if (index < gradient.warps) return zero_block(p, gradient, index);
    index -= gradient.warps;
  }
}
