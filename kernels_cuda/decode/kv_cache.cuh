// Finds a sequence's tokens in its caches, which may be pools of pages.
#pragma once

#include "common/broadcast.cuh"
#include "common/fast_divmod.cuh"

struct Caches {
  BatchedArray key, key_pe, value;  // [tokens, kv_heads, width], where a pool has pages * page_size tokens.
  BatchedArray page_table;          // int. Null if each item has its tokens in order.
  int kv_heads, pages;
  FastDivmod page_size;
};

// Where a key's entry lies in its item's row of the page table.
DEVICE int table_index(const Caches& c, int key) { return floor_div(key, c.page_size); }

// An entry of the page table may be anything. The keys of a page that is not in the pool are hidden, and never read.
DEVICE bool is_in_pool(const Caches& c, int entry) { return u32(entry) < u32(c.pages); }

// A key's token in a pool, given its entry. It is in bounds even if the page is not.
DEVICE i64 paged_token(const Caches& c, int key, int entry) {
  return i64(is_in_pool(c, entry) ? entry : 0) * c.page_size.value + remainder_of(key, c.page_size);
}
