// Sorts the rows of a matmul with experts by expert, and cuts each expert's rows into x tiles for the GEMM. It also
// writes the zeros of the rows whose id is out of range.
//
// CTA e lists the rows of expert e. It counts every expert's rows itself, to learn where its own begin, so no CTA
// waits for another. Each warp scans a consecutive range of ids, which keeps the sort stable and the results
// repeatable.
#include "common/math.cuh"
#include "constants.cuh"
#include "ptx/math.cuh"
#include "ptx/scatter.cuh"
#include "quant_matmul/gemm/x_tile.cuh"
#include "quant_matmul/swizzled.cuh"

struct Params {
  const int* ids;  // [rows]
  int* order;      // [rows]
  XTile* x_tiles;
  int* x_tile_count;
  u32* arrivals;  // The GEMM's counters, which are cleared here to save a launch.
  u8* out;        // [rows, row_bytes]
  i64 row_bytes;
  int rows, experts, tile_rows, arrival_count;
};

constexpr int WARPS = THREADS / 32;

// Shared memory has each warp's count of the CTA's own rows, then the counts of the experts before the CTA's.
DEVICE u32 warp_count(int warp) { return shared_base() + 4 * warp; }
DEVICE u32 expert_count(int expert) { return warp_count(WARPS + expert); }

// Calls visit(row, id) for the warp's range of rows, 32 at a time. Past the last row, the id is out of range.
template <typename Visit>
DEVICE void scan(const Params& p, int warp, Visit visit) {
  constexpr int AT_ONCE = 4;
  const int length = round_up(ceil_div(p.rows, WARPS), 32 * AT_ONCE), end = min((warp + 1) * length, p.rows);
#pragma unroll 1
  for (int first = warp * length; first < end; first += 32 * AT_ONCE) {
    const int row = first + lane_index();
    u32 ids[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) ids[i] = row + 32 * i < end ? load_constant(p.ids + row + 32 * i) : -1;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) visit(row + 32 * i, ids[i]);
  }
}

DEVICE void list_rows(const Params& p, u32 expert, int warp) {
  const int lane = lane_index();
  for (u32 i = thread_index(); i < expert; i += THREADS) store_shared(expert_count(i), 0);
  sync_block();
  int own = 0;
  scan(p, warp, [&](int, u32 id) {
    if (id < expert) increment_shared(expert_count(id));
    own += id == expert;
  });
  own = warp_sum(own);
  if (lane == 0) store_shared(warp_count(warp), own);
  sync_block();

  int first_row = 0, first_tile = 0;
  for (u32 i = lane; i < expert; i += 32) {
    const int count = load_shared<int>(expert_count(i));
    first_row += count;
    first_tile += ceil_div(count, p.tile_rows);
  }
  first_row = warp_sum(first_row);
  first_tile = warp_sum(first_tile);
  const int of_lane = lane < WARPS ? load_shared<int>(warp_count(lane)) : 0, rows = warp_sum(of_lane);
  const int tiles = ceil_div(rows, p.tile_rows);
  for (int i = thread_index(); i < tiles; i += THREADS) {
    p.x_tiles[first_tile + i] = {int(expert), first_row + i * p.tile_rows, min(rows - i * p.tile_rows, p.tile_rows)};
  }
  if (expert == p.experts - 1 && thread_index() == 0) *p.x_tile_count = first_tile + tiles;

  int next = first_row + warp_sum(lane < warp ? of_lane : 0);
  if (own == 0) return;
  scan(p, warp, [&](int row, u32 id) {
    const u32 matches = warp_votes(id == expert);
    if (id == expert) p.order[next + count_ones(matches & ((1u << lane) - 1))] = row;
    next += count_ones(matches);
  });
}

template <typename Unit>
DEVICE void clear_row(const Params& p, int row) {
  Unit* units = reinterpret_cast<Unit*>(p.out + row * p.row_bytes);
  for (u64 i = lane_index(); i < p.row_bytes / sizeof(Unit); i += 32) units[i] = {};
}

KERNEL(THREADS, 1) jaxattn_quant_matmul_gemm_group_rows(PARAMS(Params) p) {
  const int warp = warp_uniform(thread_index() / 32);
  for (int i = block_index() * THREADS + thread_index(); i < p.arrival_count; i += block_count() * THREADS) {
    p.arrivals[i] = 0;
  }
  if (block_index() < p.experts) list_rows(p, block_index(), warp);
  for (int row = warp * block_count() + block_index(); row < p.rows; row += WARPS * block_count()) {
    if (u32(load_constant(p.ids + row)) < p.experts) continue;
    p.row_bytes % sizeof(Chunk) ? clear_row<u16>(p, row) : clear_row<Chunk>(p, row);
  }
}
