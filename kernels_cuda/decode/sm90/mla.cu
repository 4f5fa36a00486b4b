// MLA decoding on Hopper, where the cached latent is both key and value. attention/sm90_large_head/roles.cuh gives the
// warp roles, and attention/sm90_large_head/slots.cuh the barriers.
//
// A tile is 64 of a sequence's rows, which are its queries times its heads, by one split of its keys
// (decode/split_kv_scheduler.cuh). The CTAs of a group have the same splits and differ in their rows. A slot holds the
// latent's panels, then the rotary panel.
//
// Keys come by TMA in boxes of BOX_ROWS tokens, none of which crosses a page. A cache's tensor map is like a LoadMap of
// attention/sm90/load_map.cuh, with a box in place of a sequence, so tokens past a split's end arrive as zeros.
//
// Constants: IS_PAGED, BOX_ROWS, and those of attention/sm90_large_head/slots.cuh, attention/scores.cuh and
// decode/epilogue.cuh.
#include "attention/sm90_large_head/roles.cuh"
#include "decode/epilogue.cuh"
#include "decode/kv_cache.cuh"
#include "ptx/prefetch.cuh"

struct Params {
  TensorMap query_map, query_pe_map;
  RaggedMap key_map, key_pe_map;
  TensorMap out_map, partial_map;
  BatchedArray query, query_pe;  // These only tell which slice of its tensor map a sequence uses.
  KvCache cache;
  SplitKvScheduler scheduler;
  Results results;
  ScoreParams scores;
  int row_tiles;
  int tokens;  // The number of tokens in one sequence's cache, or in the page pool.
};

constexpr int LATENT_PANELS = 2 * PV_PANELS, BOXES = BLOCK / BOX_ROWS;
static_assert(VALUE_DIM == LATENT_PANELS * PANEL_COLUMNS && KEY_PANELS == LATENT_PANELS + 1);

struct alignas(16) Work {
  int batch;
  int slot;  // Where the partial result goes. It is negative if the split is its sequence's only one.
  int q_offset, q_len, end_key;

  DEVICE Work uniform() const {
    return {warp_uniform(batch), warp_uniform(slot), warp_uniform(q_offset), warp_uniform(q_len),
            warp_uniform(end_key)};
  }
  DEVICE bool is_final() const { return slot < 0; }
  DEVICE i64 flat_row(const Results& r, int row) const { return i64(is_final() ? batch : slot) * r.rows + row; }
};

DEVICE int cta_group_index(const Params& p) { return floor_div(block_index(), p.row_tiles); }
DEVICE int first_row(const Params& p) { return block_index() % u32(p.row_tiles) * BLOCK; }
// Returns which slice of the array a sequence uses.
DEVICE int slice_index(const BatchedArray& array, int batch) {
  return array.indices ? load_constant(array.indices + batch) : array.stride ? batch : 0;
}

struct Box {
  int used;            // How many of the box's tokens belong to the split and lie in the pool.
  int latent, rotary;  // The box's first token in each cache.
};

// PV warp w loads boxes w, w + 8 and so on of each block, and its lane i locates the i-th of those. Warp 0 also loads Q
// and writes the slots' metadata.
struct Loader {
  static constexpr int ARRIVALS = 1;
  static constexpr bool GATHERS = false;
  using TileMetadata = Work;
  static constexpr int OWN_BOXES = ceil_div(BOXES, PV_WARPS);

  const Params& p;
  const int warp;
  SplitIterator splits;
  int batch = 0;
  Span keys = {0, 0};  // The keys of this split that are still to be loaded.
  int entry = 0;       // The page table entry of the next block to be located.
  Box box = {};        // This lane's box of the next block, once that is located.
  bool is_located = false, ended;

  DEVICE Loader(const Params& p, int warp)
      : p(p), warp(warp), splits(p.scheduler, cta_group_index(p)), ended(warp >= BOXES) {
    if (warp == PV_WARPS - 1 && first_row(p) == 0 && lane_index() == 0)
      write_combine_task(p.results, cta_group_index(p), splits.has_next() ? SplitIterator(splits).next() : Split{});
    sync_warp();
  }

  DEVICE int own_key() const { return keys.begin + (warp + u32(lane_index()) % OWN_BOXES * PV_WARPS) * BOX_ROWS; }

  DEVICE void open_tile(const Slot& slot) {
    ended = !warp_uniform(splits.has_next());
    const Split split = ended ? Split{} : splits.next();
    batch = warp_uniform(split.batch);
    keys = {warp_uniform(split.keys.begin), warp_uniform(split.keys.end)};
    load_page_entry(own_key());
    if (warp != 0) return;
    const int latent = warp_uniform(slice_index(p.query, batch)), rotary = warp_uniform(slice_index(p.query_pe, batch));
    slot.wait_empty();
    if (elect_one()) {
      const Work work = {batch, split.count == 1 ? -1 : split.slot, split.q_offset, split.q_len, keys.end};
      slot.set_metadata(ended ? SlotKind::END : SlotKind::QUERIES, work);
      ended ? slot.keys_full(0).arrive() : slot.expect_keys();
      if (!ended) load_panels(slot, 0, p.query_map, {0, first_row(p), 0, latent}, p.query_pe_map, rotary);
    }
    sync_warp();
  }

  template <typename Map>
  static DEVICE void load_panels(const Slot& slot, u32 offset_bytes, const Map& latent, Coordinates at,
                                 const Map& rotary, int rotary_batch) {
#pragma unroll
    for (int i = 0; i < LATENT_PANELS; ++i) {
      tma_load(slot.panel(i) + offset_bytes, latent, {i * PANEL_COLUMNS, at.row, 0, at.batch}, slot.panel_full(i));
    }
    tma_load(slot.panel(LATENT_PANELS) + offset_bytes, rotary, {0, at.row, 0, rotary_batch},
             slot.panel_full(LATENT_PANELS));
  }

  DEVICE void load_page_entry(int key) {
    if (!IS_PAGED || keys.empty()) return;
    entry =
        load_constant(batch_slice_of<int>(p.cache.page_table, batch) + table_index(p.cache, min(key, keys.end - 1)));
  }

  // Calls visit(i, box) in one thread for each of the warp's boxes.
  template <typename Visitor>
  DEVICE void for_each_box(Visitor visit) const {
#pragma unroll 1
    for (int i = 0; i < OWN_BOXES; ++i) {
      auto of_lane = [&](int x) { return warp_uniform(OWN_BOXES > 1 ? shuffle_xor(x, i) : x); };
      const Box shared = {of_lane(box.used), of_lane(box.latent), of_lane(box.rotary)};
      if (elect_one()) visit(i, shared);
      sync_warp();
    }
  }

  DEVICE void locate_block() {
    const int key = own_key(), token = IS_PAGED ? int(paged_token(p.cache, key, entry)) : key;
    auto within = [&](const BatchedArray& cache) { return slice_index(cache, batch) * p.tokens + token; };
    const int used = IS_PAGED && !is_in_pool(p.cache, entry) ? 0 : min(max(keys.end - key, 0), BOX_ROWS);
    box = {used, within(p.cache.key), within(p.cache.key_pe)};
    load_page_entry(key + BLOCK);
    is_located = true;
  }

  DEVICE void load_block(const Slot& slot) {
    if (!is_located) locate_block();
    slot.wait_empty();
    for_each_box([&](int i, Box b) {
      if (warp == 0 && i == 0) {
        slot.set_metadata(SlotKind::KEYS, keys.begin);
        slot.expect_keys();
      }
      const u32 offset_bytes = (warp + i * PV_WARPS) * BOX_ROWS * ROW_BYTES;
      const Coordinates at = {0, RAGGED_ROWS - b.used, 0, b.latent + b.used};
      load_panels(slot, offset_bytes, p.key_map, at, p.key_pe_map, b.rotary + b.used);
    });
    keys.begin += BLOCK;
    is_located = false;
  }

  DEVICE void refill(const Slot& slot) {
    if (!ended) keys.empty() ? open_tile(slot) : load_block(slot);
  }

  // Locates the next block early: the warp is idle while PV runs, and the next load is due the moment that it ends.
  DEVICE void after_keys(const Slot&) {
    if (keys.empty() || is_located) return;
    locate_block();
    // One CTA of a group prefetches into L2 for the others. That saves 1% on ragged lengths (H100, 128 heads), but
    // costs time where every CTA does it, or for small boxes.
    if (BOX_ROWS < 16 || p.row_tiles == 1 || first_row(p) != 0) return;
    for_each_box([&](int, Box b) {
      auto prefetch = [&](const BatchedArray& cache, i64 token, int width) {
        bulk_prefetch_l2(static_cast<const Element*>(cache.data) + token * width, b.used * width * sizeof(Element));
      };
      if (b.used) prefetch(p.cache.key, b.latent, VALUE_DIM);
      if (b.used) prefetch(p.cache.key_pe, b.rotary, HEAD_DIM - VALUE_DIM);
    });
  }

  DEVICE void wait_values(const Slot&) const {}
};

struct ScorePolicy {
  const Params& p;
  const Work work;
  const Scores scores;
  FragmentOrigin<false> origin;
  bool has_absent_box = false;  // Whether a box that this lane looked up has its page outside the pool.

  DEVICE ScorePolicy(const Params& p, int warp, const Slot& slot)
      : p(p),
        work(slot.metadata<Work>().uniform()),
        scores(p.scores, {}, work.batch, 0),
        origin{first_row(p) + WARP_ROWS * warp, 0} {}

  DEVICE bool is_absent(int key) const {
    const int* table = batch_slice_of<int>(p.cache.page_table, work.batch);
    return !is_in_pool(p.cache, load_constant(table + table_index(p.cache, min(key, work.end_key - 1))));
  }

  DEVICE void begin_block(const Slot& slot) {
    origin.warp_column = warp_uniform(slot.metadata<int>());
    if constexpr (IS_PAGED) {
      const int key = origin.warp_column + u32(lane_index()) % BOXES * BOX_ROWS;
      has_absent_box = is_absent(key) | (BOXES > 32 && is_absent(key + 32));
    }
  }

  DEVICE FragmentOrigin<false> evaluate(float (&s)[BLOCK / 2], const Slot&) const {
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
    if (IS_PAGED && any_in_warp(has_absent_box)) {
      u32 absent = 0;
#pragma unroll 1
      for (int c = 0; c < BLOCK / 4; ++c) absent |= u32(is_absent(origin.column() + c / 2 * 8 + c % 2)) << c;
#pragma unroll
      for (int i = 0; i < BLOCK / 2; ++i) s[i] = absent >> (i / 4 * 2 + i % 2) & 1 ? minus_infinity() : s[i];
    }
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
    prefetch_map(p.key_map);
    prefetch_map(p.key_pe_map);
  }
  run_roles<ScorePolicy, Loader>(p, [&](auto&&... args) { write_output(p, args...); });
}
