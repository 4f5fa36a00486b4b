// Writes a gradient's zeros where the backward pass writes nothing: in blocks of queries that see no key, or of keys
// that no query sees. Clearing all three gradients instead would move as many bytes as computing them does.
//
// A warp takes one block of rows of one head.
//
// Constants: those of route.cuh.
#include "common/route.cuh"

using Chunk = Vector<u32, 4>;

struct Params {
  Chunk* gradient;  // [batch, length, heads, chunks]
  MaskParams mask;
  CellParams cells;
  u32 warps, heads, chunks;
  int by_keys;         // Whether the rows are keys.
  int heads_per_list;  // Of the gradient's.
  int block_q, block_kv;
};

DEVICE bool is_visited(const Params& p, int batch, int head, int block, Span rows) {
  const Mask mask = Mask::of(p.mask, batch);
  const Span others =
      p.by_keys ? mask.queries_seeing(rows).blocks(p.block_q) : mask.keys_seen_by(rows).blocks(p.block_kv);
  if constexpr (!HAS_PATTERN) {
    return !others.empty();
  } else {
    const int list = floor_div(head, p.heads_per_list);
    u32 bits = 0;
    for (int other = others.begin + lane_index(); other < others.end; other += 32) {
      bits |= cell_at(p.cells, batch, list, p.by_keys ? other : block, p.by_keys ? block : other).bits;
    }
    return any_in_warp(bits != 0);
  }
}

KERNEL(THREADS, 4) jaxattn_sm90_zero_unvisited(PARAMS(Params) p) {
  const u32 index = block_index() * (THREADS / 32) + warp_uniform(thread_index() / 32);
  if (index >= p.warps) return;
  const int length = p.by_keys ? p.mask.kv_len : p.mask.q_len, size = p.by_keys ? p.block_kv : p.block_q;
  const u32 blocks = ceil_div(length, size);
  const int head = index % p.heads, block = index / p.heads % blocks, batch = index / p.heads / blocks;
  const Span rows = {block * size, min((block + 1) * size, length)};
  if (is_visited(p, batch, head, block, rows)) return;
  Chunk* first = p.gradient + ((u64(batch) * length + rows.begin) * p.heads + head) * p.chunks;
  for (u32 i = lane_index(); i < (rows.end - rows.begin) * p.chunks; i += 32) {
    first[u64(i / p.chunks) * p.heads * p.chunks + i % p.chunks] = {};
  }
}
