// Packs a dense mask into bits; see attention/packed_mask.cuh.
//
// A warp takes 32 rows by GROUP_COLUMNS columns, and each lane writes one row's MaskGroup. Whether the rows are queries
// or keys, the lanes read along the keys, so that the loads coalesce.
//
// Constants: ROWS_ARE_KEYS, PACKS_MASK.
#include "attention/packed_mask.cuh"
#include "ptx/scatter.cuh"

struct Params {
  const u8* mask;     // [matrices, queries, keys]
  MaskGroup* packed;  // [matrices, groups, rows]
  u64 warps;
  int queries, keys;
};

constexpr int column_of(int word, int bit) { return bit / 2 * 8 + 2 * word + bit % 2; }

DEVICE MaskGroup pack_rows(const HeadMatrix<u8>& mask, int first_row, int first_column) {
  MaskGroup group = {};
  if (mask.rows == 1) {  // A mask per key needs few loads.
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const bool kept =
          mask.at(0, ROWS_ARE_KEYS ? first_row + lane_index() : first_column + column_of(word, lane_index()));
      group.at[word] = ROWS_ARE_KEYS ? -u32(kept) : warp_votes(kept);
    }
    return group;
  }
#pragma unroll 16
  for (int i = 0; i < 32; ++i) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if constexpr (ROWS_ARE_KEYS) {
        group.at[word] |= u32(mask.at(first_column + column_of(word, i), first_row + lane_index()) != 0) << i;
      } else {
        const u32 bits = warp_votes(mask.at(first_row + i, first_column + column_of(word, lane_index())) != 0);
        if (i == lane_index()) group.at[word] = bits;
      }
    }
  }
  return group;
}

KERNEL(THREADS, 4) jaxattn_attention_prepass_pack_mask(PARAMS(Params) p) {
  const u64 index = u64(block_index()) * (THREADS / 32) + warp_uniform(thread_index() / 32);
  if (index >= p.warps) return;
  const int rows = ROWS_ARE_KEYS ? p.keys : p.queries;
  const u32 row_tiles = ceil_div(rows, 32), groups = ceil_div(ROWS_ARE_KEYS ? p.queries : p.keys, GROUP_COLUMNS);
  const u64 matrix = index / (u64(row_tiles) * groups), within = index - matrix * row_tiles * groups;
  // Neighbouring warps read neighbouring keys.
  const int slow = within / (ROWS_ARE_KEYS ? row_tiles : groups), fast = within % (ROWS_ARE_KEYS ? row_tiles : groups);
  const int first_row = 32 * (ROWS_ARE_KEYS ? fast : slow), group = ROWS_ARE_KEYS ? slow : fast;

  const HeadMatrix<u8> mask = {p.mask + matrix * p.queries * p.keys, p.queries, p.keys};
  const MaskGroup bits = pack_rows(mask, first_row, group * GROUP_COLUMNS);
  const int row = first_row + lane_index();
  if (row < rows) p.packed[(matrix * groups + group) * rows + row] = bits;
}
