// Locates a sequence's tokens in a contiguous or paged KV cache.
#pragma once

#include "common/broadcast.cuh"
#include "common/fast_divmod.cuh"

struct KvCache {
  BatchedArray key, key_pe, value;  // [tokens, kv_heads, head_dim]; a page pool has pages * page_size tokens.
  BatchedArray page_table;          // int [pages per sequence], or null if the cache is contiguous.
  BatchedArray latent_scales;       // float [tokens, scales per token], for MLA's float8 latent.
  int scale_stride;                 // The scales per token, or 0 if all tokens share one.
  int kv_heads, pages;
  FastDivmod page_size;
};

// Returns the index of a key's entry in its sequence's row of the page table.
DEVICE int table_index(const KvCache& c, int key) { return floor_div(key, c.page_size); }

// A page table entry may hold any value. The keys of a page that is not in the pool are masked, and never read.
DEVICE bool is_in_pool(const KvCache& c, int entry) { return u32(entry) < u32(c.pages); }

// Returns a key's token index in the pool, given its page table entry. It is in bounds even if the page is not.
DEVICE i64 paged_token(const KvCache& c, int key, int entry) {
  return i64(is_in_pool(c, entry) ? entry : 0) * c.page_size.value + remainder_of(key, c.page_size);
}
