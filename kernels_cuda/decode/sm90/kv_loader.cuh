// Brings blocks of a paged or contiguous KV cache to the rings of attention/sm90/forward_consumer.cuh, by TMA.
//
// A block comes in boxes of BOX_ROWS tokens, none of which crosses a page. One warp looks up the boxes' pages a few
// blocks ahead, and passes them through the place ring to two threads, which load K and V. A cache's tensor map is a
// RaggedMap, and each box is placed so that the tokens past the keys' end arrive as zeros. So does a box whose page is
// not in the pool, and K's stage metadata then tells the consumers to look for it.
//
// An 8-bit cache lands in a ring of its own, from which two warps convert it to Element, exactly.
//
// Constants: Key, Value, IS_PAGED, IS_FUSED, BOX_ROWS, KEY_STAGES, VALUE_STAGES, NARROW_STAGES, and those of
// forward_consumer.cuh.
#pragma once

#include "attention/sm90/forward_consumer.cuh"
#include "decode/kv_cache.cuh"
#include "decode/ragged/queues.cuh"
#include "ptx/narrow.cuh"

constexpr int BOXES = BLOCK_KV / BOX_ROWS;
constexpr int WIDENING_WARPS = 2;  // For each 8-bit cache.

// The stage metadata of K and V. Only the rings of 8-bit blocks see END.
enum class BlockNote : int { WHOLE, LACKS_A_PAGE, END };

// The stage metadata of the place ring. The stage holds each box's first token in the pool, or -1 for a box of zeros.
struct alignas(16) BlockPlace {
  BlockNote note;
  int kv_head;
  Span tokens;   // The block's tokens that may be read, counted from its first. They may reach past either end.
  int bases[2];  // Where the sequence's pool or contiguous cache starts in the tensor maps of K and of V.
};

// The rings of K or of V, which follow `Before` in shared memory. SIDE is 0 for K and 1 for V.
template <typename Before, int SIDE, typename T, int WIDTH>
struct CacheSide {
  using Stored = T;
  using Wide = Tile<BLOCK_KV, WIDTH>;
  static constexpr int INDEX = SIDE;
  static constexpr bool IS_NARROW = sizeof(T) == 1;
  // A panel has 128 bytes of each token, whatever the dtype.
  static constexpr int LOADED_COLUMNS = ROW_BYTES / sizeof(T), LOADED_PANELS = ceil_div(WIDTH, LOADED_COLUMNS);
  static constexpr int LOADED_BYTES = LOADED_PANELS * Wide::PANEL_BYTES;

  using WideRing = Ring<Before, SIDE == 0 ? KEY_STAGES : VALUE_STAGES, Wide::BYTES, BlockNote>;
  using NarrowRing = Ring<WideRing, NARROW_STAGES, IS_NARROW ? LOADED_BYTES : 0, BlockNote>;

  static DEVICE void init(int consumer_warps) {
    WideRing::init(IS_NARROW ? WIDENING_WARPS : 1, consumer_warps);
    if (IS_NARROW) NarrowRing::init(1, WIDENING_WARPS);
  }
  // Returns the ring that TMA fills.
  static DEVICE auto landing() {
    if constexpr (IS_NARROW) {
      return NarrowRing{};
    } else {
      return WideRing{};
    }
  }
};

using KeySide = CacheSide<SharedStart, 0, Key, HEAD_DIM>;
using ValueSide = CacheSide<KeySide::NarrowRing, 1, Value, VALUE_DIM>;
using PlaceRing = Ring<ValueSide::NarrowRing, 4, 128 * sizeof(int), BlockPlace>;
static_assert(BOXES <= 128, "a stage of the place ring is too small");

// Looks up the blocks of one tile after another. A whole warp calls it.
class BlockLocator {
 public:
  // `slice_tokens` is the tokens in one sequence's contiguous cache, or in the pool.
  DEVICE void open(const KvCache& cache, int slice_tokens, const RaggedTile& tile, int kv_head) {
    const auto base = [&](const BatchedArray& array) {
      return slice_tokens * (array.indices ? load_constant(array.indices + tile.batch) : array.stride ? tile.batch : 0);
    };
    table_ = batch_slice_of<int>(cache.page_table, tile.batch);
    keys_ = {HAS_LEFT_BOUND ? tile.first_key : 0, tile.keys.end};
    place_ = {BlockNote::WHOLE, kv_head, {}, {base(cache.key), base(cache.value)}};
  }

  DEVICE void locate(const KvCache& cache, int block) {
    constexpr int OWN_BOXES = ceil_div(BOXES, 32);
    int tokens[OWN_BOXES];
    bool lacks_a_page = false;
#pragma unroll
    for (int i = 0; i < OWN_BOXES; ++i) {
      const int key = block * BLOCK_KV + own_box(i) * BOX_ROWS;
      const bool is_read = key < keys_.end && key + BOX_ROWS > keys_.begin;
      const int entry = IS_PAGED ? load_constant(table_ + table_index(cache, is_read ? key : 0)) : 0;
      const bool is_there = !IS_PAGED || is_in_pool(cache, entry);
      tokens[i] = !is_read || !is_there ? -1 : IS_PAGED ? int(paged_token(cache, key, entry)) : key;
      lacks_a_page |= is_read && !is_there;
    }
    place_.note = any_in_warp(lacks_a_page) ? BlockNote::LACKS_A_PAGE : BlockNote::WHOLE;
    place_.tokens = {keys_.begin - block * BLOCK_KV, keys_.end - block * BLOCK_KV};
    places_.wait_empty();
#pragma unroll
    for (int i = 0; i < OWN_BOXES; ++i) store_shared(places_.data() + own_box(i) * sizeof(int), tokens[i]);
    publish();
  }

  DEVICE void end() {
    place_.note = BlockNote::END;
    places_.wait_empty();
    publish();
  }

 private:
  static DEVICE int own_box(int i) { return u32(32 * i + lane_index()) % BOXES; }

  DEVICE void publish() {
    sync_warp();
    if (lane_index() == 0) {
      places_.set_metadata(place_);
      places_.full().arrive();
    }
    sync_warp();
    places_.advance();
  }

  PlaceRing places_;
  BlockPlace place_ = {};
  const int* table_;
  Span keys_;
};

// Starts to load a box with the RAGGED_ROWS - row tokens that come before token `end`, and then zeros.
template <typename Side>
DEVICE void load_box(u32 to, const RaggedMap& map, int row, int end, int matrix, Barrier full) {
#pragma unroll
  for (int i = 0; i < Side::LOADED_PANELS; ++i)
    tma_load(to + i * Side::Wide::PANEL_BYTES, map, {i * Side::LOADED_COLUMNS, row, matrix, end}, full);
}

// Returns how many of a box's tokens are read, given its entry in the place ring.
DEVICE int used_tokens(const BlockPlace& place, int box, int entry) {
  return entry < 0 ? 0 : min(place.tokens.end - box * BOX_ROWS, BOX_ROWS);
}

// Loads a box token by token, with zeros before `place.tokens`. The box of `token_map` is a single token.
template <typename Side>
DEVICE void load_trimmed_box(u32 to, const RaggedMap& token_map, const BlockPlace& place, int box, int entry,
                             int matrix, Barrier full) {
  const int used = used_tokens(place, box, entry), first = place.bases[Side::INDEX] + max(entry, 0);
#pragma unroll 1
  for (int i = 0; i < BOX_ROWS; ++i) {
    const int row = box * BOX_ROWS + i, is_read = row >= place.tokens.begin && i < used;
    load_box<Side>(to + row * ROW_BYTES, token_map, RAGGED_ROWS - is_read, first + i + is_read, matrix, full);
  }
}

// One thread loads all the blocks of K or of V.
template <typename Side>
DEVICE void load_blocks(const RaggedMap& map, const RaggedMap& token_map) {
  // A probability of zero would let NaN through from a value before the sliding window, and a box cannot start with
  // zeros. So the one box that holds the window's first key is trimmed.
  constexpr bool TRIMS_START = HAS_LEFT_BOUND && Side::INDEX == 1 && BOX_ROWS > 1;
  constexpr int AT_ONCE = BOXES < 8 ? BOXES : 8;
  auto ring = Side::landing();
  for (PlaceRing places;; places.advance(), ring.advance()) {
    producer_wait(places.full(), places.parity);
    const BlockPlace place = places.metadata();
    if (place.note == BlockNote::END) break;
    const auto entry_of = [&](int box) { return load_shared<int>(places.data() + box * sizeof(int)); };
    const int matrix = IS_FUSED ? 2 * place.kv_head + Side::INDEX : place.kv_head;
    const bool trims = TRIMS_START && place.tokens.begin > 0 && place.tokens.begin < BLOCK_KV;
    const int trimmed = trims ? floor_div(place.tokens.begin, BOX_ROWS) : -1;
#pragma unroll 1
    for (int first = 0; first < BOXES; first += AT_ONCE) {
      // The coordinates are ready before the wait, so that the loads follow it without a pause.
      u32 rows[AT_ONCE], ends[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int entry = entry_of(first + i), used = used_tokens(place, first + i, entry);
        rows[i] = RAGGED_ROWS - used;
        ends[i] = place.bases[Side::INDEX] + max(entry, 0) + used;
      }
      pin(rows);
      pin(ends);
      if (first == 0) {
        ring.wait_empty();
        ring.set_metadata(place.note);
        ring.full().arrive_expecting(Side::LOADED_BYTES);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i != trimmed)
          load_box<Side>(ring.data() + (first + i) * BOX_ROWS * ROW_BYTES, map, rows[i], ends[i], matrix, ring.full());
      }
    }
    if (trims) load_trimmed_box<Side>(ring.data(), token_map, place, trimmed, entry_of(trimmed), matrix, ring.full());
    places.empty().arrive();
  }
  if constexpr (Side::IS_NARROW) {
    ring.wait_empty();
    ring.set_metadata(BlockNote::END);
    ring.full().arrive();
  } else if (WATCHDOG) {
    ring.drain();
  }
}

// Converts eight 8-bit values to Element.
template <typename Stored>
DEVICE Vector<u32, 4> widened(u32 low, u32 high) {
  Vector<u32, 4> pairs = {{widen_pair<Stored, 0, 1>(low), widen_pair<Stored, 2, 3>(low), widen_pair<Stored, 0, 1>(high),
                           widen_pair<Stored, 2, 3>(high)}};
  if constexpr (!is_same<Element, f16>) {
#pragma unroll
    for (u32& pair : pairs.at) pair = pack<Element>(unpack<f16>(pair, 0), unpack<f16>(pair, 1));
  }
  return pairs;
}

// One of the WIDENING_WARPS converts its share of the tokens of all the blocks of K or of V. It takes eight tokens of
// one panel at a time. Eight neighbouring lanes have the same columns, which the swizzle spreads over all the banks.
template <typename Side>
DEVICE void widen_blocks(int warp) {
  constexpr int TOKENS = BLOCK_KV / WIDENING_WARPS, PANELS = Side::Wide::PANELS, PANEL_BYTES = Side::Wide::PANEL_BYTES;
  constexpr int AT_ONCE = PANELS > 2 ? 1 : 4 / PANELS;  // Runs of eight tokens whose loads are in flight together.
  const int token = warp * TOKENS + lane_index() % 8, chunk = lane_index() / 8;
  typename Side::NarrowRing narrow;
  for (typename Side::WideRing wide;; wide.advance()) {
    narrow.wait_full();
    const BlockNote note = narrow.metadata();
    if (note == BlockNote::END) return;
    wide.wait_empty();
#pragma unroll 1
    for (int offset = 0; offset < TOKENS * ROW_BYTES; offset += AT_ONCE * 8 * ROW_BYTES) {
      Vector<u32, 4> bytes[AT_ONCE * PANELS];
#pragma unroll
      for (int i = 0; i < AT_ONCE * PANELS; ++i) {
        const int panel = i % PANELS, place = panel / 2 * PANEL_BYTES + i / PANELS * 8 * ROW_BYTES;
        bytes[i] = load_shared<Vector<u32, 4>>(narrow.data() + offset + swizzled(token, panel % 2 * 4 + chunk) + place);
      }
#pragma unroll
      for (int i = 0; i < 2 * AT_ONCE * PANELS; ++i) {
        const int place = i / 2 % PANELS * PANEL_BYTES + i / 2 / PANELS * 8 * ROW_BYTES;
        const u32* words = bytes[i / 2].at + i % 2 * 2;
        store_shared(wide.data() + offset + swizzled(token, 2 * chunk + i % 2) + place,
                     widened<typename Side::Stored>(words[0], words[1]));
      }
    }
    if (warp == 0 && lane_index() == 0) wide.set_metadata(note);
    fence_async_shared();
    sync_warp();
    wide.full().arrive(lane_index() == 0);
    narrow.release();
  }
}
