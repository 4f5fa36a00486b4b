// Streams a split's keys and values from the KV cache through a ring of stages in shared memory, BLOCK_KV tokens at a
// time.
//
// The page table also comes by cp.async, a ring's length ahead of the keys that it locates. An ordinary load would
// return only after the copies that were started before it, and so would keep all but one stage empty.
//
// Constants: Key, Value, HEAD_DIM, ROTARY_DIM, VALUE_DIM, KEY_IS_VALUE, IS_PAGED, IS_FUSED, BLOCK_KV, STAGES,
// HEAD_WARPS, COLUMN_WARPS, SCALES_PER_TOKEN. A latent that has scales is float8 in the cache, and Key in the stages.
#pragma once

#include "attention/mask.cuh"
#include "decode/kv_cache.cuh"
#include "decode/sm80/scaled_latent.cuh"
#include "ptx/sm80.cuh"

// This many lanes copy one token together: a cache line's worth, or more where threads would be left over.
constexpr int LANES_PER_TOKEN = THREADS / BLOCK_KV > 8 ? THREADS / BLOCK_KV : 8;

// In a fused cache, each head's key is followed by its value, so a head takes two rows.
constexpr int ROWS_PER_HEAD = IS_FUSED ? 2 : 1;

// A shared-memory tile of BLOCK_KV tokens, each with HEAD_WARPS heads of WIDTH elements side by side. Each head is
// padded with zeros to COLUMN_WARPS slices, each a multiple of 32 bytes. The 16-byte chunk c of token t is swizzled to
// c ^ (t % 8), which keeps ldmatrix free of bank conflicts.
template <typename T, int WIDTH>
struct CacheTile {
  using Stored = T;
  static constexpr int WIDTH_BYTES = WIDTH * sizeof(T);
  static constexpr int SLICE_BYTES = round_up(ceil_div(WIDTH_BYTES, COLUMN_WARPS), 32);
  static constexpr int SLICE_COLUMNS = SLICE_BYTES / sizeof(T);
  static constexpr int HEAD_BYTES = COLUMN_WARPS * SLICE_BYTES;
  static constexpr int TOKEN_BYTES = round_up(HEAD_WARPS * HEAD_BYTES, 128);
  static constexpr int BYTES = BLOCK_KV * TOKEN_BYTES;

  u32 address;

  DEVICE u32 at(u32 token, u32 byte) const { return address + token * TOKEN_BYTES + (byte ^ token % 8 * 16); }
  // Returns a view of the tokens from `first` on, which must be a multiple of 8.
  DEVICE CacheTile starting_at(u32 first) const { return {address + first * TOKEN_BYTES}; }

  // LANES_PER_TOKEN threads start to copy one token, or zeros if it is not `valid`.
  DEVICE void load(int token, const T* source, bool valid) const {
    if constexpr (WIDTH > 0) {
      constexpr int BYTES_PER_PASS = LANES_PER_TOKEN * COPY_BYTES,
                    PASSES = ceil_div(HEAD_WARPS * HEAD_BYTES, BYTES_PER_PASS);
      [[maybe_unused]] constexpr int UNROLLED = COPY_BYTES == 16 ? PASSES : 4;
      const u32 own = u32(thread_index()) % LANES_PER_TOKEN * COPY_BYTES;
#pragma unroll UNROLLED
      for (int pass = 0; pass < PASSES; ++pass) {
        const u32 byte = own + pass * BYTES_PER_PASS;
        if (byte >= HEAD_WARPS * HEAD_BYTES) break;
        const u32 head = HEAD_BYTES == WIDTH_BYTES && !IS_FUSED ? 0 : byte / HEAD_BYTES,
                  within = byte - head * HEAD_BYTES;
        const u8* from = reinterpret_cast<const u8*>(source) + head * (ROWS_PER_HEAD * WIDTH_BYTES) + within;
        copy(at(token, byte), from, valid && (HEAD_BYTES == WIDTH_BYTES || within < WIDTH_BYTES));
      }
    }
  }

 private:
  // The largest copy that the alignment of the rows allows.
  static constexpr int COPY_BYTES = WIDTH_BYTES % 16 ? WIDTH_BYTES & -WIDTH_BYTES : 16;

  static DEVICE void copy(u32 to, const u8* from, bool valid) {
    if constexpr (COPY_BYTES >= 4) {
      copy_async<COPY_BYTES>(to, from, valid);
    } else if constexpr (COPY_BYTES == 2) {
      store_shared(to, valid ? load_constant(reinterpret_cast<const u16*>(from)) : u16{});
    } else {
      store_shared(to, valid ? load_constant(from) : u8{});
    }
  }
};

using KeyTile = CacheTile<Key, HEAD_DIM>;
using RotaryTile = CacheTile<Element, ROTARY_DIM>;
using ValueTile = CacheTile<Value, VALUE_DIM>;

struct Stage {
  static constexpr int BYTES = KeyTile::BYTES + RotaryTile::BYTES + (KEY_IS_VALUE ? 0 : ValueTile::BYTES);

  u32 address;

  DEVICE KeyTile key() const { return {address}; }
  DEVICE RotaryTile key_pe() const { return {address + KeyTile::BYTES}; }
  DEVICE ValueTile value() const { return {KEY_IS_VALUE ? address : address + KeyTile::BYTES + RotaryTile::BYTES}; }
};

// All threads of the CTA must call the constructor and `await` together.
class KvLoader {
  static constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1;
  static constexpr int TABLE_STAGES = 2 * AHEAD + 1, TABLE_STAGE_BYTES = BLOCK_KV * sizeof(int);
  static constexpr int TOKENS_PER_PASS = THREADS / LANES_PER_TOKEN, PASSES = BLOCK_KV / TOKENS_PER_PASS;
  using Latent = ScaledLatent<KeyTile, LANES_PER_TOKEN>;

 public:
  static constexpr int BYTES = STAGES * Stage::BYTES + TABLE_STAGES * TABLE_STAGE_BYTES;

  // Starts the first copies. No thread may still be reading an earlier loader's stages.
  DEVICE KvLoader(u32 address, const KvCache& cache, int batch, int first_kv_head, Span keys)
      : cache_(cache),
        address_(address),
        batch_(batch),
        keys_(keys),
        key_(batch_slice_of<Key>(cache.key, batch) + i64(first_kv_head) * ROWS_PER_HEAD * HEAD_DIM),
        key_pe_(batch_slice_of<Element>(cache.key_pe, batch) + i64(first_kv_head) * ROTARY_DIM),
        value_(batch_slice_of<Value>(cache.value, batch) + (i64(first_kv_head) * ROWS_PER_HEAD + IS_FUSED) * VALUE_DIM),
        table_(batch_slice_of<int>(cache.page_table, batch)) {
    if (IS_PAGED) {
#pragma unroll 1
      for (int step = 0; step < AHEAD; ++step) load_table(step);
      commit_copies();
      wait_copies<0>();
      sync_block();
    }
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) load(step);
  }

  // Waits for this step's stage, which stays valid until the next call. It also synchronises the CTA.
  DEVICE Stage await(int step) const {
    if constexpr (STAGES == 1) {
      sync_block();
      load(step);
    }
    wait_copies<AHEAD - 1>();
    if constexpr (SCALES_PER_TOKEN > 0) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass)
        Latent::dequantize(stage(step).key(), floor_div(thread_index(), LANES_PER_TOKEN) + pass * TOKENS_PER_PASS);
    }
    sync_block();
    if constexpr (STAGES > 1) load(step + AHEAD);
    return stage(step);
  }

  // Returns whether the page of token `even + odd` is in the pool. `step` must be the one that was awaited last.
  DEVICE bool is_present(int step, int even, int odd) const {
    return !IS_PAGED || is_in_pool(cache_, load_shared<Vector<int, 2>>(entry_at(step, even)).at[odd]);
  }

 private:
  DEVICE int key_at(int step, int token) const { return keys_.begin + step * BLOCK_KV + token; }
  DEVICE Stage stage(u32 step) const { return {address_ + step % STAGES * Stage::BYTES}; }
  DEVICE u32 entry_at(u32 step, int token) const {
    return address_ + STAGES * Stage::BYTES + step % TABLE_STAGES * TABLE_STAGE_BYTES + token * sizeof(int);
  }

  DEVICE void load_table(int step) const {
    static_assert(THREADS >= BLOCK_KV, "a thread copies one entry");
    const int token = thread_index(), key = key_at(step, token);
    if (token < BLOCK_KV) copy_async<4>(entry_at(step, token), table_ + table_index(cache_, key), key < keys_.end);
  }

  DEVICE void load(int step) const {
    if (key_at(step, 0) < keys_.end) {
      const int first = floor_div(thread_index(), LANES_PER_TOKEN);
      i64 rows[PASSES];
      bool is_valid[PASSES];
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const int key = key_at(step, first + pass * TOKENS_PER_PASS);
        rows[pass] = i64(key) * cache_.kv_heads;
        is_valid[pass] = key < keys_.end;
      }
      if (IS_PAGED) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          const int token = first + pass * TOKENS_PER_PASS, entry = load_shared<int>(entry_at(step, token));
          rows[pass] = paged_token(cache_, key_at(step, token), entry) * cache_.kv_heads;
          is_valid[pass] &= is_in_pool(cache_, entry);
        }
        load_table(step + AHEAD);
      }
      const Stage to = stage(step);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const int token = first + pass * TOKENS_PER_PASS;
        const bool valid = is_valid[pass];
        if constexpr (SCALES_PER_TOKEN > 0) {
          Latent::load(to.key(), token, cache_, batch_, rows[pass], valid);
        } else {
          to.key().load(token, key_ + rows[pass] * (ROWS_PER_HEAD * HEAD_DIM), valid);
        }
        to.key_pe().load(token, key_pe_ + rows[pass] * ROTARY_DIM, valid);
        if constexpr (!KEY_IS_VALUE) to.value().load(token, value_ + rows[pass] * (ROWS_PER_HEAD * VALUE_DIM), valid);
      }
    }
    commit_copies();
  }

  const KvCache& cache_;
  u32 address_;
  int batch_;
  Span keys_;
  const Key* key_;
  const Element* key_pe_;
  const Value* value_;
  const int* table_;
};
