// Attention of a ragged batch to a KV cache on Hopper: FlashAttention's forward pass, fed with the tiles of
// decode/ragged/queues.cuh. CTAs are persistent. A tile's rows are its tokens times TILE_HEADS heads of one GQA group,
// with the heads innermost, so that a single token too reads its keys once for the whole group.
//
//   warp 0        claims tiles, looks up their pages and loads Q
//   warps 1, 2    one thread of each loads K and V (kv_loader.cuh)
//   warps 4..11   the consumer warpgroups of attention/sm90/forward_consumer.cuh
//   warps 12..15  only with an 8-bit cache: two convert K and two V
//
// Element is the type of the GEMMs, and Query that of Q in memory. They differ where both caches have 8 bits and Query
// is bf16, because 8 bits convert to f16 in a quarter of the instructions. The consumers then convert Q, once a tile.
//
// Barriers: those of forward_consumer.cuh, and `full` and `empty` for the rings of kv_loader.cuh.
//
// Constants: Query, TILE_HEADS, HAS_KEY_SCALE, HAS_TREE_MASK, CONSUMER_REGISTERS; those of kv_loader.cuh and
// decode/epilogue.cuh; and those of attention/scores.cuh, with HAS_LENGTHS.
#include "decode/epilogue.cuh"
#include "decode/ragged/tree_mask.cuh"
#include "decode/sm90/kv_loader.cuh"

struct Params {
  RaggedMap query;  // Its rows are the heads, and its matrices the tokens.
  RaggedMap key, value, value_token;
  KvCache cache;
  int slice_tokens;
  RaggedQueues queues;
  TreeMask tree_mask;
  BatchedArray key_scales;  // float [kv_heads]
  Results results;
  ScoreParams scores;
};

constexpr int TILE_TOKENS = BLOCK_Q / TILE_HEADS, TILE_ROWS = TILE_TOKENS * TILE_HEADS;
constexpr bool CONVERTS_QUERIES = !is_same<Query, Element>;
constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;

// A tile without tokens means that none is left.
using QueryRing = Ring<PlaceRing, Q_STAGES, QueryTile::BYTES, RaggedTile>;

DEVICE int first_head(const RaggedTile& tile) { return tile.head_tile * TILE_HEADS; }
DEVICE int kv_head(const Params& p, const RaggedTile& tile) {
  return floor_div(first_head(tile), p.results.heads_per_kv);
}
// A tile that sees no key still has zeros to write. It visits one block, all of which is masked.
DEVICE Span blocks_of(Span keys) { return {floor_div(keys.begin, BLOCK_KV), max(ceil_div(keys.end, BLOCK_KV), 1)}; }

// ---------------------------------------------------------------- producer

DEVICE void produce(const Params& p) {
  const auto draw = [](u32* counter) {
    const int ticket = lane_index() == 0 ? fetch_increment(counter) : 0;
    return warp_uniform(ticket);
  };
  QueryRing queries;
  BlockLocator locator;
  for (TileClaims claims(p.queues); claims.has_tile(draw); claims.advance(draw)) {
    const RaggedTile tile = claims.tile();
    const Span blocks = blocks_of(tile.keys);
    // The rows past the tile's tokens arrive as zeros, so no other sequence can change a bit of its results.
    const Coordinates at = {0, first_head(tile), RAGGED_ROWS - tile.tokens, tile.first_row + tile.tokens};
    if (elect_one()) QueryTile::prefetch(p.query, at.row, at.matrix, at.batch);
    sync_warp();
    locator.open(p.cache, p.slice_tokens, tile, kv_head(p, tile));
    locator.locate(p.cache, blocks.end - 1);
    queries.wait_empty();
    if (elect_one()) {
      queries.set_metadata(tile);
      queries.full().arrive_expecting(QueryTile::PANELS * TILE_ROWS * ROW_BYTES);
      QueryTile{queries.data()}.load(p.query, at.row, at.matrix, at.batch, queries.full());
    }
    sync_warp();
    queries.advance();
#pragma unroll 1
    for (int block = blocks.end - 2; block >= blocks.begin; --block) locator.locate(p.cache, block);
  }
  locator.end();
  queries.wait_empty();
  if (elect_one()) {
    queries.set_metadata({});
    queries.full().arrive();
  }
}

// Clears the rows of Q that TMA never writes. What they held could otherwise make a warp redo a block.
DEVICE void clear_spare_rows() {
  constexpr int CHUNKS = (BLOCK_Q - TILE_ROWS) * ROW_BYTES / 16;
  if constexpr (CHUNKS > 0) {
    for (int panel = 0; panel < Q_STAGES * QueryTile::PANELS; ++panel) {
      const u32 first = QueryRing{}.data() + panel * QueryTile::PANEL_BYTES + TILE_ROWS * ROW_BYTES;
      for (int chunk = thread_index(); chunk < CHUNKS; chunk += THREADS)
        store_shared(first + 16 * chunk, Vector<u32, 4>{});
    }
    fence_async_shared();
  }
}

// ---------------------------------------------------------------- consumers

// A quad converts one row of Q to Element in place, and returns the factor that its scores then need. The row is scaled
// by the power of two that puts its largest element in f16's second highest binade, so that nothing overflows and all
// but negligible elements stay exact.
DEVICE float convert_query(QueryTile tile, int row) {
  using Chunk = Vector<u32, 4>;
  constexpr int CHUNKS = 2 * QueryTile::PANELS;
  const auto at = [&](int i) {
    return tile.address + i / 2 * QueryTile::PANEL_BYTES + swizzled(row, lane_index() % 4 * 2 + i % 2);
  };
  float largest = 0x1p-112f;
#pragma unroll
  for (int i = 0; i < CHUNKS; ++i) {
    const Chunk chunk = load_shared<Chunk>(at(i));
#pragma unroll
    for (int j = 0; j < 8; ++j) largest = fmaxf(largest, magnitude(unpack<Query>(chunk.at[j / 2], j % 2)));
  }
  const u32 factor = (bits_of(quad_max(largest)) & 0x7f800000) - (14 << 23);
  const float scale = float_of((254 << 23) - factor);
#pragma unroll
  for (int i = 0; i < CHUNKS; ++i) {
    Chunk chunk = load_shared<Chunk>(at(i));
#pragma unroll
    for (u32& pair : chunk.at) pair = pack<Element>(unpack<Query>(pair, 0) * scale, unpack<Query>(pair, 1) * scale);
    store_shared(at(i), chunk);
  }
  return float_of(factor);
}

// The Policy of forward_consumer.cuh for a tile of tokens times heads.
struct RaggedPolicy {
  using Queries = QueryRing;
  using Keys = KeySide::WideRing;
  using Values = ValueSide::WideRing;
  static constexpr bool ALWAYS_HAS_TILE = false, KNOWS_FULL_BLOCKS = false, MAY_SKIP = false;

  const Params& p;
  const int warp;
  RaggedTile work;
  float factors[2] = {1.f, 1.f};  // What multiplies the raw scores of each of the lane's rows.

  DEVICE RaggedPolicy(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE int warpgroups() const { return WARPGROUPS; }
  DEVICE Span indices() const { return blocks_of(work.keys); }

  // These describe the lane's row r, which is 0 or 1.
  DEVICE int row_of(int r) const { return WARP_ROWS * warp + lane_index() / 4 + 8 * r; }
  DEVICE int token_of(int r) const { return floor_div(row_of(r), TILE_HEADS); }
  DEVICE int head_of(const RaggedTile& tile, int r) const { return first_head(tile) + u32(row_of(r)) % TILE_HEADS; }
  // The rows past the tile's tokens count as further queries, which needs no mask.
  DEVICE Scores scores_of(const RaggedTile& tile, int r = 0) const {
    return {p.scores, {tile.q_offset, BLOCK_Q, tile.keys.end}, tile.batch, head_of(tile, r)};
  }

  DEVICE bool open(const Queries& queries) {
    const RaggedTile next = queries.metadata();
    work = {warp_uniform(next.batch),
            warp_uniform(next.first_row),
            warp_uniform(next.tokens),
            warp_uniform(next.q_offset),
            {warp_uniform(next.keys.begin), warp_uniform(next.keys.end)},
            warp_uniform(next.slot),
            warp_uniform(next.splits),
            0,
            HAS_TREE_MASK ? warp_uniform(next.tree_start) : 0,
            warp_uniform(next.head_tile)};
    if (work.tokens == 0) return false;
    const float key_scale =
        HAS_KEY_SCALE ? load_constant(batch_slice_of<float>(p.key_scales, work.batch) + kv_head(p, work)) : 1.f;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      factors[r] = CONVERTS_QUERIES ? convert_query({queries.data()}, row_of(r)) * key_scale : key_scale;
    if (CONVERTS_QUERIES) fence_async_shared();  // The wait for the first turn is the barrier that follows.
    return true;
  }

  DEVICE bool is_full(const Scores&, int) const { return false; }
  DEVICE BlockNote begin_block(int) const { return BlockNote::WHOLE; }
  DEVICE void note_keys(BlockNote& note, const Keys& keys) const {
    if (IS_PAGED) note = BlockNote(warp_uniform(int(keys.metadata())));
  }

  // Sets the scores of row r to minus infinity where `is_hidden(c)`, for the lane's c-th key.
  template <typename IsHidden>
  static DEVICE void hide(ScoreBlock& s, int r, IsHidden is_hidden) {
#pragma unroll
    for (int c = 0; c < BLOCK_KV / 4; ++c) {
      if (is_hidden(c)) s[c / 2 * 4 + 2 * r + c % 2] = minus_infinity();
    }
  }

  // Returns a bit for each of the lane's keys whose page is not in the pool.
  DEVICE u32 absent_keys(int first_key) const {
    const int* table = batch_slice_of<int>(p.cache.page_table, work.batch);
    u32 absent = 0;
#pragma unroll 1
    for (int c = 0; c < BLOCK_KV / 4; ++c) {
      const int key = min(first_key + c / 2 * 8 + c % 2, work.keys.end - 1);
      absent |= u32(!is_in_pool(p.cache, load_constant(table + table_index(p.cache, key)))) << c;
    }
    return absent;
  }

  DEVICE FragmentOrigin<false> evaluate(ScoreBlock& s, const Scores& scores, int index, BlockNote note) const {
    const FragmentOrigin<false> origin = {WARP_ROWS * warp, index * BLOCK_KV};
    const Span keys = {origin.warp_column, origin.warp_column + BLOCK_KV};
    if constexpr (TRANSFORMS_QK || HAS_KEY_SCALE || CONVERTS_QUERIES) {
      const Scores second = scores_of(work, 1);
#pragma unroll
      for (int i = 0; i < BLOCK_KV / 2; ++i)
        s[i] = (i & 2 ? second : scores).transform(s[i] * factors[i / 2 % 2], 0.f, token_of(i / 2 % 2), origin.key(i));
    }
    const Span tokens = {floor_div(origin.warp_row, TILE_HEADS), ceil_div(origin.warp_row + WARP_ROWS, TILE_HEADS)};
    if (scores.mask.is_partial<false>(tokens, keys)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Span seen = scores.mask.keys_seen_by({token_of(r), token_of(r) + 1});
        const int begin = seen.begin - origin.column(), end = seen.end - origin.column();
        hide(s, r, [&](int c) { return (HAS_LEFT_BOUND && c / 2 * 8 + c % 2 < begin) || c / 2 * 8 + c % 2 >= end; });
      }
    }
    const bool meets_tree = HAS_TREE_MASK && keys.end > work.tree_start && tokens.begin < work.tokens;
    if (note == BlockNote::LACKS_A_PAGE || meets_tree) {
      const u32 absent = note == BlockNote::LACKS_A_PAGE ? absent_keys(origin.column()) : 0;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const u32 hidden =
            absent | (meets_tree ? hidden_by_tree<BLOCK_KV>(p.tree_mask, work, token_of(r), keys.begin) : 0);
        hide(s, r, [&](int c) { return hidden >> c & 1; });
      }
    }
    return origin;
  }

  // Stores the lane's row r. A quad transposes each 32 columns, so that every lane has 16 bytes to store.
  static DEVICE void store_final(const RowWriter& writer, bool exists, const Output& out, int r) {
    constexpr int CHUNKS = VALUE_DIM / 8;
    const float factor = writer.final_factor();
    auto* to = reinterpret_cast<Vector<u32, 4>*>(writer.final_row()) + lane_index() % 4;
#pragma unroll
    for (int first = 0; first < CHUNKS; first += 4) {
      Vector<u32, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* x = out + 4 * min(first + i, CHUNKS - 1) + 2 * r;
        pairs.at[i] = pack<Out>(x[0] * factor, x[1] * factor);
      }
      const auto trade = [&](int low, int distance) {
        u32 &a = pairs.at[low], &b = pairs.at[low + distance];
        const bool is_upper = lane_index() & distance;
        const u32 traded = shuffle_xor(is_upper ? a : b, distance);
        a = is_upper ? traded : a, b = is_upper ? b : traded;
      };
      trade(0, 1), trade(2, 1), trade(0, 2), trade(1, 2);
      if (exists && (first + 4 <= CHUNKS || first + lane_index() % 4 < CHUNKS)) to[first] = pairs;
    }
  }

  DEVICE void epilogue(const RaggedTile& tile, const Softmax& softmax, const Output& out) const {
    if (WARP_ROWS * warp >= tile.tokens * TILE_HEADS) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool exists = token_of(r) < tile.tokens;
      const float sum = quad_sum(softmax.sum[r]);
      const SoftmaxStats stats = {sum == 0 ? minus_infinity() : softmax.row_max[r].score(p.scores), sum};
      const RowWriter writer(p.results, tile.destination(exists ? token_of(r) : 0), head_of(tile, r), stats);
      if (tile.splits == 1) {
        store_final(writer, exists, out, r);
      } else if (exists) {
        writer.write_columns<VALUE_DIM / 8, 2>(lane_index() % 4 * 2, 8, [&](int k, float (&x)[2]) {
          x[0] = out[4 * k + 2 * r];
          x[1] = out[4 * k + 2 * r + 1];
        });
      }
      if (exists && lane_index() % 4 == 0) writer.write_stats();
      sync_warp();
    }
  }
};

KERNEL(THREADS, 1) jaxattn_decode_sm90_ragged(PARAMS(Params) p) {
  constexpr int HELPERS = KeySide::IS_NARROW || ValueSide::IS_NARROW ? 2 : 1;  // The warpgroups that only load.
  constexpr int HELPER_REGISTERS =
      (65536 / THREADS / 8 * 8 * (HELPERS + WARPGROUPS) - WARPGROUPS * CONSUMER_REGISTERS) / HELPERS;
  static_assert(THREADS == WARPGROUP_THREADS * (HELPERS + WARPGROUPS));
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    prefetch_map(p.query);
    prefetch_map(p.key);
    prefetch_map(p.value);
    QueryRing::init(1, CONSUMER_WARPS);
    KeySide::init(CONSUMER_WARPS);
    ValueSide::init(CONSUMER_WARPS);
    PlaceRing::init(1, 2);
    fence_barrier_init();
  }
  clear_spare_rows();
  sync_block();

  if (warp < 4) {
    shrink_registers<HELPER_REGISTERS>();
    if (warp == 0) {
      produce(p);
    } else if (warp == 1) {
      if (elect_one()) load_blocks<KeySide>(p.key, p.key);
    } else if (warp == 2) {
      if (elect_one()) load_blocks<ValueSide>(p.value, p.value_token);
    }
  } else if (HELPERS == 1 || warp < 4 + CONSUMER_WARPS) {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer<RaggedPolicy>(p, warp - 4).run();
  } else {
    shrink_registers<HELPER_REGISTERS>();
    if (warp % 4 < WIDENING_WARPS) {
      if constexpr (KeySide::IS_NARROW) widen_blocks<KeySide>(warp % WIDENING_WARPS);
    } else {
      if constexpr (ValueSide::IS_NARROW) widen_blocks<ValueSide>(warp % WIDENING_WARPS);
    }
  }
}
