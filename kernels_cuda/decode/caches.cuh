// Finds a sequence's tokens in its caches, which may be pools of pages.
#pragma once

#include "common/operands.cuh"
#include "decode/divisor.cuh"

struct Caches {
  Items key, key_pe, value;  // [tokens, kv_heads, width], where a pool has pages * page_size tokens.
  Items page_table;          // int. Null if each item has its tokens in order.
  int kv_heads, pages;
  Divisor page_size;
};

// Where a key's entry lies in its item's row of the page table.
DEVICE int table_index(const Caches& c, int key) { return floor_div(key, c.page_size); }

// A key's token in a pool. `entry` is what the table holds for it, which may be anything.
DEVICE i64 paged_token(const Caches& c, int key, int entry) {
  return i64(min(max(entry, 0), c.pages - 1)) * c.page_size.value + remainder_of(key, c.page_size);
}
