// MLA decoding on Hopper, where the cached latent is both key and value. attention/sm90_large_head/roles.cuh gives the
// warp roles, and attention/sm90_large_head/slots.cuh the barriers.
//
// A tile is 64 of a sequence's rows, which are its queries times its heads, by one split of its keys
// (decode/split_kv_scheduler.cuh). The CTAs of a group have the same splits and differ in their rows. A slot holds the
// latent's panels, then the rotary panel.
//
// Keys come by TMA (mla_box_loader.cuh), or with GATHERS_KEYS token by token (mla_gather_loader.cuh).
//
// Constants: IS_PAGED, GATHERS_KEYS, and those of the loaders, attention/sm90_large_head/slots.cuh,
// attention/scores.cuh and decode/epilogue.cuh.
#include "decode/sm90/mla_box_loader.cuh"
#include "decode/sm90/mla_gather_loader.cuh"

struct ScorePolicy {
  const Params& p;
  const Work work;
  const Scores scores;
  FragmentOrigin<false> origin;
  bool has_absent_key = false;  // Whether the lane has found a key of the block whose page is not in the pool.

  DEVICE ScorePolicy(const Params& p, int warp, const Slot& slot)
      : p(p),
        work(slot.metadata<Work>().uniform()),
        scores(p.scores, {}, work.batch, 0),
        origin{first_row(p) + WARP_ROWS * warp, 0} {}

  DEVICE bool is_absent(int key) const {
    const int* table = batch_slice_of<int>(p.cache.page_table, work.batch);
    return !is_in_pool(p.cache, load_constant(table + table_index(p.cache, min(key, work.end_key - 1))));
  }

  // Hides the scores of the keys whose page is not in the pool.
  DEVICE void hide_absent(float (&s)[BLOCK / 2], const Slot& slot) const {
    if constexpr (GATHERS_KEYS) {
      const Vector<u32, 2> absent = slot.metadata<KeyBlock>().absent;
      const u32 first = opaque(lane_index()) % 4 * 2;
#pragma unroll
      for (int i = 0; i < BLOCK / 2; ++i) {
        if (absent.at[i / 16] >> first & 1 << (i / 4 % 4 * 8 + i % 2)) s[i] = minus_infinity();
      }
    } else {
      u32 absent = 0;
#pragma unroll 1
      for (int c = 0; c < BLOCK / 4; ++c) absent |= u32(is_absent(origin.column() + c / 2 * 8 + c % 2)) << c;
#pragma unroll
      for (int i = 0; i < BLOCK / 2; ++i) s[i] = absent >> (i / 4 * 2 + i % 2) & 1 ? minus_infinity() : s[i];
    }
  }

  DEVICE void begin_block(const Slot& slot) {
    origin.warp_column = warp_uniform(slot.metadata<int>());
    if constexpr (IS_PAGED && GATHERS_KEYS) {
      const Vector<u32, 2> absent = slot.metadata<KeyBlock>().absent;
      has_absent_key = absent.at[0] | absent.at[1];
    } else if constexpr (IS_PAGED) {
      const int key = origin.warp_column + u32(lane_index()) % BOXES * BOX_ROWS;
      has_absent_key = is_absent(key);
    }
  }

  DEVICE FragmentOrigin<false> evaluate(float (&s)[BLOCK / 2], const Slot& slot) const {
#pragma unroll
    for (int i = 0; i < BLOCK / 2; ++i) s[i] = scores.transform(s[i], 0.f, 0, 0);
    if (origin.warp_column + BLOCK > min(work.end_key, work.q_offset + 1) || work.q_len < p.scheduler.q_len) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int query = floor_div(origin.row(2 * r), p.results.heads);
        const int seen = query < work.q_len ? min(work.end_key, work.q_offset + query + 1) - origin.column() : 0;
#pragma unroll
        for (int i = 0; i < BLOCK / 4; ++i) {
          if (i / 2 * 8 + i % 2 >= seen) s[i / 2 * 4 + 2 * r + i % 2] = minus_infinity();
        }
      }
    }
    if (IS_PAGED && any_in_warp(has_absent_key)) hide_absent(s, slot);
    return origin;
  }

  DEVICE void finish_tile(const Softmax& softmax, float (&factors)[2]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = origin.row(2 * r);
      const float sum = quad_sum(softmax.sum[r]);
      const SoftmaxStats stats = {sum == 0 ? minus_infinity() : softmax.row_max[r].score(p.scores), sum};
      const FinalRow final_row = finalize_row(p.results, work.batch, row, stats);
      factors[r] = work.is_final() ? final_row.factor : 1.f;
      if (row < p.results.rows && lane_index() % 4 == 0) {
        if (work.is_final()) p.results.lse[work.flat_row(p.results, row)] = final_row.lse;
        if (!work.is_final()) p.results.partial_stats[work.flat_row(p.results, row)] = stats;
      }
      sync_warp();
    }
  }
};

// Writes a float16 partial output. Each row is scaled so that its largest element lies in float16's second highest
// binade.
DEVICE void write_float16_partial(const Params& p, const Work& work, FragmentOrigin<false> origin, PvOutput& out,
                                  PvStaging staging) {
  float inverse_scales[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float largest = 0x1p-112f;
#pragma unroll
    for (int i = 0; i < PV_COLUMNS / 4; ++i) largest = fmaxf(largest, magnitude(out[i / 2 * 4 + 2 * r + i % 2]));
    const u32 scale = (bits_of(quad_max(largest)) & 0x7f800000) - (14 << 23);
    inverse_scales[r] = float_of((254 << 23) - scale);
    if (origin.row(2 * r) < p.results.rows && lane_index() % 4 == 0) {
      const i64 row = work.flat_row(p.results, origin.row(2 * r));
      p.results.partial_scales[2 * row + origin.warp_column / PV_COLUMNS] = float_of(scale);
    }
    sync_warp();
  }
  rescale(out, inverse_scales);
  staging.store<f16>(p.partial_map, origin.warp_row, 0, work.slot, out, {1.f, 1.f}, origin.warp_column);
}

DEVICE void write_output(const Params& p, const Work& work, int warp, PvOutput& out, const float (&factors)[2],
                         PvStaging staging) {
  const FragmentOrigin<false> origin = {first_row(p) + warp % 4 * WARP_ROWS, warp / 4 * PV_COLUMNS};
  rescale(out, factors);
  if (is_same<Out, Element> && work.is_final()) {
    return staging.store(p.out_map, origin.warp_row, 0, work.batch, out, {1.f, 1.f}, origin.warp_column);
  }
  if constexpr (is_same<PartialSum, f16>) return write_float16_partial(p, work, origin, out, staging);
  float* rows = static_cast<float*>(work.is_final() ? static_cast<void*>(p.results.out) : p.results.partial_out);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (origin.row(2 * r) >= p.results.rows) continue;
    auto* to = reinterpret_cast<Vector<float, 2>*>(rows + work.flat_row(p.results, origin.row(2 * r)) * VALUE_DIM +
                                                   origin.column());
#pragma unroll
    for (int i = 0; i < PV_COLUMNS / 8; ++i) to[4 * i] = {{out[4 * i + 2 * r], out[4 * i + 2 * r + 1]}};
  }
  sync_warp();
}

KERNEL(THREADS, 1) jaxattn_decode_sm90_mla(PARAMS(Params) p) {
  if (thread_index() == 32) {
    prefetch_map(p.query_map);
    prefetch_map(p.query_pe_map);
    if (!GATHERS_KEYS) prefetch_map(p.key_map);
    if (!GATHERS_KEYS) prefetch_map(p.key_pe_map);
  }
  const auto write = [&](auto&&... args) { write_output(p, args...); };
  if constexpr (GATHERS_KEYS) {
    run_roles<ScorePolicy, GatherLoader>(p, write);
  } else {
    run_roles<ScorePolicy, BoxLoader>(p, write);
  }
}
