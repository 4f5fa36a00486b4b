// Sparse MLA's backward pass on Hopper, where the key is the value. A CTA takes 64 heads through their list, 64 keys at
// a time. Q, dO and one block of keys fill its shared memory.
//
//   warps 0..3    compute S and P, then the left half of dQ
//   warps 4..7    compute dP and dS, then the right half of dQ. These eight warps also gather the keys
//   warps 8..11   take P^T and dS^T into registers, compute dK + dV 32 columns at a time, and add that to the atomic
//                 sums. Those atomics set the pace, so the other warps work one block ahead
//
// Barriers: all are named ones, each between two warpgroups; see NamedBarrier.
//
// Constants: those of sparse_mla/gradients.cuh.
#include "arch/sm90/pipeline.cuh"
#include "sparse_mla/gradients.cuh"
#include "sparse_mla/sm90/gather.cuh"

struct Params {
  Operands operands;
  Gradients gradients;
  IndexLists lists;
  float scale;
};

constexpr int BLOCK = WARPGROUP_ROWS;
static_assert(THREADS == 3 * WARPGROUP_THREADS && SUM_WIDTH == HEAD_DIM + ROTARY_DIM);
static_assert(HEAD_DIM % (2 * PANEL_COLUMNS) == 0 && ROTARY_DIM == PANEL_COLUMNS && VALUE_DIM == HEAD_DIM);
// Half of dQ and a block's scores take 176 registers, and ptxas keeps wgmma operands out of 26 more.
constexpr int QK_REGISTERS = 208, DKV_REGISTERS = 88;

using JoinedTile = Tile<BLOCK, HEAD_DIM + ROTARY_DIM>;
using ValueTile = Tile<BLOCK, VALUE_DIM>;
using ScoreTile = Tile<BLOCK, BLOCK>;
using QRegion = Region<SharedStart, JoinedTile::BYTES>;
using DoRegion = Region<QRegion, ValueTile::BYTES>;
using KRegion = Region<DoRegion, JoinedTile::BYTES>;
using PRegion = Region<KRegion, ScoreTile::BYTES>;
using DsRegion = Region<PRegion, ScoreTile::BYTES>;

enum class NamedBarrier {
  QK_WARPGROUPS = 1,  // The first two warpgroups wait for each other.
  P_FULL,             // The first tells the second that P is written.
  P_DS_FULL,          // The second tells the third that P and dS are written.
  P_DS_EMPTY,         // The third tells the first that it has read them.
};
DEVICE void wait_at(NamedBarrier barrier, bool active = true) {
  sync_named(int(barrier), 2 * WARPGROUP_THREADS, active);
}
DEVICE void arrive_at(NamedBarrier barrier, bool active = true) {
  arrive_named(int(barrier), 2 * WARPGROUP_THREADS, active);
}

// Returns a tile's columns from `first` on, as the operand of a GEMM that sums over its rows.
DEVICE auto columns_from(u32 tile, u32 first) {
  return ScoreTile{tile + first / PANEL_COLUMNS * ScoreTile::BYTES + first % PANEL_COLUMNS * 2}.over_rows();
}

DEVICE void load_joined(u32 tile, OwnRows rows, const Element* array, const Element* rotary) {
  rows.copy<HEAD_DIM>(tile, array);
  rows.copy<ROTARY_DIM>(tile + ValueTile::BYTES, rotary);
}

DEVICE void load_keys(const Params& p, OwnRows rows) {
  load_joined(KRegion::address(), rows, p.operands.key, p.operands.key_pe);
  commit_copies();
}

// ---------------------------------------------------------------- the two QK warpgroups

template <int HALF>
struct QkWarpgroup {
  const Params& p;
  const HeadTile& tile;
  const int first_row;  // The first of the warp's 16 heads.
  float acc[BLOCK / 2];
  float dq[accumulators(HEAD_DIM / 2)], dq_pe[accumulators(ROTARY_DIM / 2)];

  DEVICE QkWarpgroup(const Params& p, const HeadTile& tile, int warp) : p(p), tile(tile), first_row(WARP_ROWS * warp) {}

  DEVICE HeadStats stats(int r) const {
    return load_shared<HeadStats>(shared_base() + (first_row + lane_index() / 4 + 8 * r) * sizeof(HeadStats));
  }
  // Returns this lane's ldmatrix or stmatrix offset for 16 keys of the warp's heads.
  DEVICE u32 fragment(int step) const { return swizzled(first_row + lane_index() % 16, lane_index() / 16) ^ step * 32; }

  template <typename TileType>
  DEVICE void gemm_with_keys(TileType heads) {
    start_mma(acc, heads.over_columns(), TileType{KRegion::address()}.over_columns());
    wgmma_wait<0>();
    pin(acc);
  }

  DEVICE void write_p(int key) {
    gemm_with_keys(JoinedTile{QRegion::address()});
    const float lses[2] = {stats(0).lse, stats(1).lse};
    const int own_left = tile.count - key - lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < BLOCK / 2; ++i) {
      // Keys past the end are zeros, but must be masked all the same: exp(0 - lse) could overflow.
      const float prob = fast_exp2(fmaf(acc[i], p.scale * LOG2_E, -lses[i / 2 % 2]));
      acc[i] = i / 4 * 8 + i % 2 < own_left ? prob : 0.f;
    }
    u32 packed[BLOCK / 4];
    round_into(packed, acc);
    pin(packed);
    wait_at(NamedBarrier::P_DS_EMPTY, key > 0);
#pragma unroll
    for (int k = 0; k < BLOCK / 16; ++k) store_matrices(PRegion::address() + fragment(k), packed + 4 * k);
    arrive_at(NamedBarrier::P_FULL);
  }

  // dS is written with the scale applied, since dK shares its accumulator with dV.
  DEVICE void write_ds() {
    gemm_with_keys(ValueTile{DoRegion::address()});
    const float deltas[2] = {stats(0).delta, stats(1).delta};
#pragma unroll
    for (int i = 0; i < BLOCK / 2; ++i) acc[i] = (acc[i] - deltas[i / 2 % 2]) * p.scale;
    pin(acc);
    wait_at(NamedBarrier::P_FULL);
#pragma unroll
    for (int k = 0; k < BLOCK / 16; ++k) {
      u32 pairs[4];
      load_matrices(pairs, PRegion::address() + fragment(k));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* x = acc + 8 * k + 2 * i;
        pairs[i] = pack<Element>(x[0] * unpack<Element>(pairs[i], 0), x[1] * unpack<Element>(pairs[i], 1));
      }
      store_matrices(DsRegion::address() + fragment(k), pairs);
    }
    fence_async_shared();
    arrive_at(NamedBarrier::P_DS_FULL);
  }

  DEVICE void add_to_dq() {
    const auto ds = ScoreTile{DsRegion::address()}.over_columns();
    const auto keys = columns_from(KRegion::address(), HALF * HEAD_DIM / 2);
    const auto rotary = columns_from(KRegion::address(), HEAD_DIM + HALF * ROTARY_DIM / 2);
    pin(dq);
    pin(dq_pe);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK / 16; ++k) {
      Wgmma<Element, HEAD_DIM / 2>::from_shared<false, true>(dq, ds.slice(k), keys.slice(k), true);
      Wgmma<Element, ROTARY_DIM / 2>::from_shared<false, true>(dq_pe, ds.slice(k), rotary.slice(k), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(dq);
    pin(dq_pe);
  }

  DEVICE void run() {
    clear(dq);
    clear(dq_pe);
#pragma unroll 1
    for (int key = 0; key < tile.count; key += BLOCK) {
      const bool is_last = key + BLOCK >= tile.count;
      const OwnRows next_rows = OwnRows::listed(tile.rows + (is_last ? key : key + BLOCK));
      wait_copies<0>();
      fence_async_shared();
      wait_at(NamedBarrier::QK_WARPGROUPS);
      if constexpr (HALF == 0) {
        write_p(key);
      } else {
        write_ds();
      }
      wait_at(NamedBarrier::QK_WARPGROUPS);
      add_to_dq();
      if (is_last) break;
      wait_at(NamedBarrier::QK_WARPGROUPS);
      load_keys(p, next_rows);
    }
    tile.store<HEAD_DIM>(p.gradients.d_query, first_row, HALF * HEAD_DIM / 2, dq);
    tile.store<ROTARY_DIM>(p.gradients.d_query_pe, first_row, HALF * ROTARY_DIM / 2, dq_pe);
  }
};

// ---------------------------------------------------------------- the dK and dV warpgroup

DEVICE void load_transposed(u32 (&fragments)[BLOCK / 4], u32 tile, int warp) {
  const u32 lane = lane_index(), first = tile + swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
  for (int k = 0; k < BLOCK / 16; ++k) {
    u32 step[4];
    load_matrices_transposed(step, first + k * 16 * ROW_BYTES);
#pragma unroll
    for (int i = 0; i < 4; ++i) fragments[4 * k + i] = step[i];
  }
}

DEVICE void add_key_gradients(const Params& p, const HeadTile& tile, int warp) {
  constexpr int COLUMNS = 32;
  u32 probs[BLOCK / 4], ds[BLOCK / 4];
  float gradient[accumulators(COLUMNS)];
#pragma unroll 1
  for (int key = 0; key < tile.count; key += BLOCK) {
    const DkvSums sums(p.gradients.sums, tile.rows + key + WARP_ROWS * warp);
    wait_at(NamedBarrier::P_DS_FULL);
    load_transposed(probs, PRegion::address(), warp);
    load_transposed(ds, DsRegion::address(), warp);
    arrive_at(NamedBarrier::P_DS_EMPTY, key + BLOCK < tile.count);

    auto add = [&](int column, bool is_value) {
      start_accumulating(gradient, ds, columns_from(QRegion::address(), column), false);
      if (is_value) start_accumulating(gradient, probs, columns_from(DoRegion::address(), column));
      wgmma_wait<0>();
      pin(gradient);
      pin(probs);
      pin(ds);
      sums.add(column, gradient);
    };
#pragma unroll 1
    for (int column = 0; column < HEAD_DIM; column += COLUMNS) add(column, true);
#pragma unroll 1
    for (int column = HEAD_DIM; column < SUM_WIDTH; column += COLUMNS) add(column, false);
  }
}

KERNEL(THREADS, 1) jaxattn_sparse_mla_sm90_backward(PARAMS(Params) p) {
  const int warp = warp_uniform(thread_index() / 32);
  HeadTile tile = HeadTile::at(p.lists, block_index());
  tile.count = warp_uniform(tile.count);
  if (warp < 8 && tile.count > 0) {
    load_joined(QRegion::address(), OwnRows::heads_of(tile), p.operands.query, p.operands.query_pe);
    OwnRows::heads_of(tile).copy<VALUE_DIM>(DoRegion::address(), p.gradients.d_out);
    load_keys(p, OwnRows::listed(tile.rows));
  }
  write_head_stats(p.gradients, tile, shared_base());
  sync_block();

  if (warp >= 8) {
    shrink_registers<DKV_REGISTERS>();
    add_key_gradients(p, tile, warp - 8);
  } else {
    grow_registers<QK_REGISTERS>();
    if (warp < 4) {
      QkWarpgroup<0>(p, tile, warp).run();
    } else {
      QkWarpgroup<1>(p, tile, warp - 4).run();
    }
  }
}
