// Decoding with a latent that is both key and value, on Hopper. attention/sm90_large_head/roles.cuh says who does what,
// and attention/sm90_large_head/slots.cuh names the barriers.
//
// A tile is 64 of an item's rows, which are its queries times its heads, and one piece of its keys (division.cuh). The
// blocks of a worker have the same pieces and differ in their rows. A slot holds the latent's panels, then the rotary
// panel.
//
// Keys come by TMA in boxes of BOX_ROWS tokens, none of which crosses a page. A cache's map is like a LoadMap of
// arch/sm90/tile.cuh, with a box in place of a batch item, so tokens past a piece's end arrive as zeros.
//
// Constants: IS_PAGED, BOX_ROWS, and those of attention/sm90_large_head/slots.cuh, attention/scores.cuh and
// results.cuh.
#include "attention/sm90_large_head/roles.cuh"
#include "decode/epilogue.cuh"
#include "decode/kv_cache.cuh"
#include "ptx/prefetch.cuh"

struct Params {
  TensorMap query_map, query_pe_map;
  RaggedMap key_map, key_pe_map;
  TensorMap out_map, partial_map;
  BatchedArray query, query_pe;  // Only to tell which part of its map an item has.
  Caches caches;
  Division division;
  Results results;
  ScoreParams scores;
  int row_tiles;
  int tokens;  // In one item's cache, or in a pool.
};

constexpr int LATENT_PANELS = 2 * PV_PANELS, BOXES = BLOCK / BOX_ROWS;
static_assert(VALUE_DIM == LATENT_PANELS * PANEL_COLUMNS && KEY_PANELS == LATENT_PANELS + 1);

struct alignas(16) Work {
  int item;
  int slot;  // For the partial result; negative if the piece is its item's only one.
  int q_offset, end_key;

  DEVICE Work uniform() const {
    return {warp_uniform(item), warp_uniform(slot), warp_uniform(q_offset), warp_uniform(end_key)};
  }
  DEVICE bool is_final() const { return slot < 0; }
  DEVICE i64 flat_row(const Results& r, int row) const { return i64(is_final() ? item : slot) * r.rows + row; }
};

DEVICE int worker_index(const Params& p) { return floor_div(block_index(), p.row_tiles); }
DEVICE int first_row(const Params& p) { return block_index() % u32(p.row_tiles) * BLOCK; }
DEVICE int number_of(const BatchedArray& items, int item) {
  return items.indices ? load_constant(items.indices + item) : items.stride ? item : 0;
}

struct Box {
  int used;            // How many of its tokens belong to the piece, and lie in the pool.
  int latent, rotary;  // Its first token in each cache.
};

// Warp w loads boxes w, w + 8 and so on of each block, and its lane i locates the i-th of those. Warp 0 also
// loads the queries and writes the notes.
struct Loader {
  static constexpr int ARRIVALS = 1;
  static constexpr bool GATHERS = false;
  using TileMetadata = Work;
  static constexpr int OWN_BOXES = ceil_div(BOXES, PV_WARPS);

  const Params& p;
  const int warp;
  Pieces pieces;
  int item = 0;
  Span keys = {0, 0};  // Those of this piece that are left.
  int entry = 0;       // Of the page table, for the next block to be located.
  Box box = {};        // Of the next block, once that is located.
  bool is_located = false, ended;

  DEVICE Loader(const Params& p, int warp)
      : p(p), warp(warp), pieces(p.division, worker_index(p)), ended(warp >= BOXES) {
    if (warp == PV_WARPS - 1 && first_row(p) == 0 && lane_index() == 0)
      write_duty(p.results, worker_index(p), pieces.remain() ? Pieces(pieces).next() : Piece{});
    sync_warp();
  }

  DEVICE int own_key() const { return keys.begin + (warp + u32(lane_index()) % OWN_BOXES * PV_WARPS) * BOX_ROWS; }

  DEVICE void open_tile(const Slot& slot) {
    ended = !warp_uniform(pieces.remain());
    const Piece piece = ended ? Piece{} : pieces.next();
    item = warp_uniform(piece.item);
    keys = {warp_uniform(piece.keys.begin), warp_uniform(piece.keys.end)};
    ask_for_entry(own_key());
    if (warp != 0) return;
    const int latent = warp_uniform(number_of(p.query, item)), rotary = warp_uniform(number_of(p.query_pe, item));
    slot.wait_empty();
    if (elect_one()) {
      const Work work = {item, piece.count == 1 ? -1 : piece.slot, piece.q_offset, keys.end};
      slot.describe(ended ? Kind::END : Kind::QUERIES, work);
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

  DEVICE void ask_for_entry(int key) {
    if (!IS_PAGED || keys.empty()) return;
    entry =
        load_constant(batch_slice_of<int>(p.caches.page_table, item) + table_index(p.caches, min(key, keys.end - 1)));
  }

  // Calls visit(i, box) in one thread for each of the warp's boxes.
  template <typename Visitor>
  DEVICE void each_box(Visitor visit) const {
#pragma unroll 1
    for (int i = 0; i < OWN_BOXES; ++i) {
      auto of_lane = [&](int x) { return warp_uniform(OWN_BOXES > 1 ? shuffle_xor(x, i) : x); };
      const Box shared = {of_lane(box.used), of_lane(box.latent), of_lane(box.rotary)};
      if (elect_one()) visit(i, shared);
      sync_warp();
    }
  }

  DEVICE void locate_block() {
    const int key = own_key(), token = IS_PAGED ? int(paged_token(p.caches, key, entry)) : key;
    auto within = [&](const BatchedArray& cache) { return number_of(cache, item) * p.tokens + token; };
    const int used = IS_PAGED && !is_in_pool(p.caches, entry) ? 0 : min(max(keys.end - key, 0), BOX_ROWS);
    box = {used, within(p.caches.key), within(p.caches.key_pe)};
    ask_for_entry(key + BLOCK);
    is_located = true;
  }

  DEVICE void load_block(const Slot& slot) {
    if (!is_located) locate_block();
    slot.wait_empty();
    each_box([&](int i, Box b) {
      if (warp == 0 && i == 0) {
        slot.describe(Kind::KEYS, keys.begin);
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

  // The warp has nothing else to do while PV runs, and the next load is due the moment that it ends.
  DEVICE void after_keys(const Slot&) {
    if (keys.empty() || is_located) return;
    locate_block();
    // One of a worker's blocks asks ahead for the others. That saves 1% on ragged lengths (H100, 128 heads), but costs
    // time where every block does it, or for small boxes.
    if (BOX_ROWS < 16 || p.row_tiles == 1 || first_row(p) != 0) return;
    each_box([&](int, Box b) {
      auto prefetch = [&](const BatchedArray& cache, i64 token, int width) {
        bulk_prefetch_l2(static_cast<const Element*>(cache.data) + token * width, b.used * width * sizeof(Element));
      };
      if (b.used) prefetch(p.caches.key, b.latent, VALUE_DIM);
      if (b.used) prefetch(p.caches.key_pe, b.rotary, HEAD_DIM - VALUE_DIM);
    });
  }

  DEVICE void wait_values(const Slot&) const {}
};

struct Rule {
  const Params& p;
  const Work work;
  const Scores scores;
  FragmentOrigin<false> origin;
  bool has_absent_box = false;  // Among those that this lane has looked up.

  DEVICE Rule(const Params& p, int warp, const Slot& slot)
      : p(p),
        work(slot.metadata<Work>().uniform()),
        scores(p.scores, {}, work.item, 0),
        origin{first_row(p) + WARP_ROWS * warp, 0} {}

  DEVICE bool is_absent(int key) const {
    const int* table = batch_slice_of<int>(p.caches.page_table, work.item);
    return !is_in_pool(p.caches, load_constant(table + table_index(p.caches, min(key, work.end_key - 1))));
  }

  DEVICE void approach(const Slot& slot) {
    origin.warp_column = warp_uniform(slot.metadata<int>());
    if constexpr (IS_PAGED) {
      const int key = origin.warp_column + u32(lane_index()) % BOXES * BOX_ROWS;
      has_absent_box = is_absent(key) | (BOXES > 32 && is_absent(key + 32));
    }
  }

  DEVICE FragmentOrigin<false> evaluate(float (&s)[BLOCK / 2], const Slot&) const {
#pragma unroll
    for (int i = 0; i < BLOCK / 2; ++i) s[i] = scores.value(s[i], 0.f, 0, 0);
    if (origin.warp_column + BLOCK > min(work.end_key, work.q_offset + 1)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int position = work.q_offset + floor_div(origin.row(2 * r), p.results.heads);
        const int seen = min(work.end_key, position + 1) - origin.column();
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

  DEVICE void close(const Softmax& softmax, float (&factors)[2]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = origin.row(2 * r);
      const float sum = quad_sum(softmax.sum[r]);
      const Totals totals = {sum == 0 ? minus_infinity() : softmax.reference[r].score(p.scores), sum};
      const Ending ending = ending_of(p.results, work.item, row, totals);
      factors[r] = work.is_final() ? ending.factor : 1.f;
      if (row < p.results.rows && lane_index() % 4 == 0) {
        if (work.is_final()) p.results.lse[work.flat_row(p.results, row)] = ending.lse;
        if (!work.is_final()) p.results.totals[work.flat_row(p.results, row)] = totals;
      }
      sync_warp();
    }
  }
};

// Each row's largest sum goes to float16's highest binade but one.
DEVICE void write_narrow_partial(const Params& p, const Work& work, FragmentOrigin<false> origin, PvOutput& out,
                                 PvStaging staging) {
  float gains[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float largest = 0x1p-112f;
#pragma unroll
    for (int i = 0; i < PV_COLUMNS / 4; ++i) largest = fmaxf(largest, magnitude(out[i / 2 * 4 + 2 * r + i % 2]));
    const u32 scale = (bits_of(quad_max(largest)) & 0x7f800000) - (14 << 23);
    gains[r] = float_of((254 << 23) - scale);
    if (origin.row(2 * r) < p.results.rows && lane_index() % 4 == 0) {
      const i64 row = work.flat_row(p.results, origin.row(2 * r));
      p.results.partial_scales[2 * row + origin.warp_column / PV_COLUMNS] = float_of(scale);
    }
    sync_warp();
  }
  rescale(out, gains);
  staging.store<f16>(p.partial_map, origin.warp_row, 0, work.slot, out, {1.f, 1.f}, origin.warp_column);
}

DEVICE void write_output(const Params& p, const Work& work, int warp, PvOutput& out, const float (&factors)[2],
                         PvStaging staging) {
  const FragmentOrigin<false> origin = {first_row(p) + warp % 4 * WARP_ROWS, warp / 4 * PV_COLUMNS};
  rescale(out, factors);
  if (is_same<Out, Element> && work.is_final()) {
    return staging.store(p.out_map, origin.warp_row, 0, work.item, out, {1.f, 1.f}, origin.warp_column);
  }
  if constexpr (is_same<PartialSum, f16>) return write_narrow_partial(p, work, origin, out, staging);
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
  run_roles<Rule, Loader>(p, [&](auto&&... what) { write_output(p, what...); });
}
