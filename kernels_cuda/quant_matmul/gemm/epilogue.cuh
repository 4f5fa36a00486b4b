// Ends a piece of work. A helper hands its sums to the tile's owner, which adds them in the order of the steps, so
// results repeat. Each warp deals only with the warps that have the same rows of the matrix.
//
// Constants: those of row_tile.cuh; HAS_EVEN_FEATURES.
#pragma once

#include "quant_matmul/gemm/row_tile.cuh"

DEVICE void store_one(float* to, float x) { *to = x; }
DEVICE void store_one(bf16* to, float x) { to->bits = pack<bf16>(x, 0); }
DEVICE void store_one(f16* to, float x) { to->bits = pack<f16>(x, 0); }
DEVICE void store_two(float* to, float x, float y) { *reinterpret_cast<Vector<float, 2>*>(to) = {{x, y}}; }
template <typename Half>
DEVICE void store_two(Half* to, float x, float y) {
  *reinterpret_cast<u32*>(to) = pack<Half>(x, y);
}

// The epilogue of a warp that has TILES consecutive row tiles.
template <int TILES>
class Epilogue {
  using Quad = Vector<float, 4>;
  static constexpr int WARPS = W_ROWS / 16 / TILES, TILE_QUADS = X_ROWS / 8, QUADS = TILES * TILE_QUADS;

  const Gemm& p_;
  Sums (&sums_)[TILES];
  int warp_;

  DEVICE Quad* partial(int worker) const {
    return reinterpret_cast<Quad*>(p_.partials) + (worker * WARPS + warp_) * QUADS * 32 + lane_index();
  }
  DEVICE u32* arrivals(int owner) const { return p_.arrivals + owner * WARPS + warp_; }
  DEVICE float* quad(int i) const { return sums_[i / TILE_QUADS] + i % TILE_QUADS * 4; }

  DEVICE void hand_over(int owner) const {
    Quad* to = partial(Schedule::worker());
#pragma unroll
    for (int i = 0; i < QUADS; ++i) to[32 * i] = {{quad(i)[0], quad(i)[1], quad(i)[2], quad(i)[3]}};
    sync_warp();
    if (lane_index() == 0) increment_release(arrivals(owner));
  }

  DEVICE void collect(int last_helper) const {
    const int owner = Schedule::worker();
    while (load_acquire(arrivals(owner)) < u32(last_helper - owner)) {
    }
    sync_warp();
    // Small sums are loaded from several helpers at once, so that the latencies overlap.
    constexpr int AT_ONCE = QUADS < 8 ? 8 / QUADS : 1;
#pragma unroll 1
    for (int first = owner + 1; first <= last_helper; first += AT_ONCE) {
#pragma unroll
      for (int i = 0; i < AT_ONCE * QUADS; ++i) {
        const int helper = first + i / QUADS;
        const Quad theirs = partial(min(helper, last_helper))[i % QUADS * 32];
#pragma unroll
        for (int j = 0; j < 4; ++j) quad(i % QUADS)[j] += helper <= last_helper ? theirs.at[j] : 0.f;
      }
    }
  }

  DEVICE void store(const Work& work) const {
    const int g = lane_index() / 4, t = lane_index() % 4, first = work.first_feature + 16 * TILES * warp_ + 2 * g;
    const bool is_swapped = row_in_tile(g, 0) % 2;
#pragma unroll
    for (int i = 0; i < X_ROWS / 4; ++i) {
      const int row = i / 2 * 8 + 2 * t + i % 2;
      Element* to = p_.out + first + u64(u32(out_row(p_, work.x, row))) * u32(p_.out_features);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile, to += 16) {
        const float upper = sums_[tile][i / 2 * 4 + i % 2], lower = sums_[tile][i / 2 * 4 + i % 2 + 2];
        const float even = is_swapped ? lower : upper, odd = is_swapped ? upper : lower;
        const int room = row < work.x.rows ? p_.out_features - first - 16 * tile : 0;
        if constexpr (HAS_EVEN_FEATURES) {
          if (room > 0) store_two(to, even, odd);
        } else {
          if (room > 0) store_one(to, even);
          if (room > 1) store_one(to + 1, odd);
        }
      }
    }
  }

 public:
  DEVICE Epilogue(const Gemm& p, Sums (&sums)[TILES], int warp) : p_(p), sums_(sums), warp_(warp) {}

  DEVICE void run(const Schedule& schedule, const Work& work) const {
    if (work.first_step > 0) {
      hand_over(schedule.owner());
    } else {
      if (work.end_step < p_.steps) collect(schedule.last_helper());
      store(work);
    }
    sync_warp();
  }
};
