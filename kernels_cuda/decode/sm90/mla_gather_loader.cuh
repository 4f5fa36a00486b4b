// The loader of mla.cu for a float8 latent, and for tokens that are scattered, as those of top-k indices are.
//
// Four threads gather each of a block's tokens by cp.async. Float8 values land in the first half of the row that they
// will fill as 16-bit values, and their scales in the second, so the quad dequantises in place and needs no other
// shared memory. It does so one PV later, when the copies have landed, and only then tells the QK warpgroup.
//
// Neighbouring threads must copy to neighbouring chunks: where each took every other chunk, the kernel was 30% slower.
// Prefetching the next block into L2 costs the PV warps more time than it saves (H200, 128 heads).
//
// Constants: Latent, and those of decode/latent_scales.cuh.
#pragma once

#include "decode/latent_scales.cuh"
#include "decode/sm90/mla_stream.cuh"
#include "ptx/fields.cuh"
#include "ptx/scatter.cuh"

class GatherLoader : public SplitStream {
  static constexpr bool IS_FLOAT8 = sizeof(Latent) == 1;
  static constexpr int HALF_PANELS = LATENT_PANELS / 2, HALF_COLUMNS = VALUE_DIM / 2;
  static constexpr int HALF_SCALES = SCALES_PER_TOKEN > 2 ? SCALES_PER_TOKEN / 2 : 1;
  static_assert(HALF_PANELS == FIRST_HALF_PANELS && HALF_PANELS % HALF_SCALES == 0);
  using Chunk = Vector<u32, 4>;
  using Scales = Vector<float, HALF_SCALES>;

 public:
  static constexpr int ARRIVALS = PV_WARPS;

  DEVICE GatherLoader(const Params& p, int warp) : SplitStream(p, warp, false) {}

  DEVICE void refill(const Slot& slot) {
    if (ended) return;
    deliver();
    keys.empty() ? open_tile(slot) : load_block(slot);
  }

  DEVICE void after_keys(const Slot&) { deliver(); }
  DEVICE void wait_values(const Slot&) const {}

 private:
  // Swaps rows so that the two of a quarter warp differ in the swizzle's lowest and highest bit. Their threads then
  // share no bank, whether each takes every other chunk or four neighbouring ones. It is its own inverse.
  static DEVICE u32 spread(u32 row) { return row ^ (row & 1) << 2; }
  static DEVICE int own_row() { return spread(u32(thread_index()) / 4 - 8 * QK_WARPS); }
  static DEVICE int in_quad() { return u32(thread_index()) % 4; }

  // Returns the address of a chunk of the thread's row, in a half's first panel.
  static DEVICE u32 own_chunk(const Slot& slot, int half, int chunk) {
    return opaque(slot.panel(half * HALF_PANELS) + swizzled(own_row(), chunk));
  }

  // The scales of both halves lie where only the second half will overwrite them. The address derives from the
  // thread's own chunk, because a separate one would be spilled.
  static DEVICE u32 scales_at(const Slot& slot, int half) {
    return own_chunk(slot, 1, in_quad()) ^ (4 ^ opaque(in_quad())) * 16 ^ half * sizeof(Scales);
  }

  DEVICE void open_tile(const Slot& slot) {
    const Split split = next_split();
    load_page_entry(keys.begin + own_row());
    first_latent_ = warp_uniform(slice_index(p.cache.key, batch)) * p.tokens;
    first_rotary_ = warp_uniform(slice_index(p.cache.key_pe, batch)) * p.tokens;
    if (SCALES_PER_TOKEN)
      first_scales_ = warp_uniform(slice_index(p.cache.latent_scales, batch)) * (p.cache.scale_stride ? p.tokens : 1);
    if (warp == 0) {
      load_queries(slot, split);
    } else {
      slot.wait_empty();
      slot.keys_full(0).arrive(lane_index() == 0);
      slot.keys_full(1).arrive(lane_index() == 0);
    }
    locate_block();
  }

  // Finds the thread's token of the next block.
  DEVICE void locate_block() {
    const int key = keys.begin + own_row();
    const bool exists = key < keys.end && (!IS_PAGED || is_in_pool(p.cache, entry));
    token_ = !exists ? -1 : IS_PAGED ? int(paged_token(p.cache, key, entry)) : key;
    load_page_entry(key + BLOCK);
  }

  template <typename T, int WIDTH>
  static DEVICE const T* row_of(const BatchedArray& cache, u32 token) {
    return static_cast<const T*>(cache.data) + u64(token) * WIDTH;
  }
  DEVICE const Latent* latent_row() const { return row_of<Latent, VALUE_DIM>(p.cache.key, first_latent_ + token_); }
  DEVICE const Element* rotary_row() const {
    return row_of<Element, PANEL_COLUMNS>(p.cache.key_pe, first_rotary_ + token_);
  }
  DEVICE const float* scale_row() const {
    return row_of<float, SCALES_PER_TOKEN>(p.cache.latent_scales, first_scales_ + (p.cache.scale_stride ? token_ : 0));
  }

  // Starts to copy the thread's share of 16-bit panels.
  template <int PANELS>
  DEVICE void copy_panels(u32 first_panel, const void* row) const {
    const u32 to = opaque(first_panel + swizzled(own_row(), in_quad()));
    const Chunk* from = opaque(static_cast<const Chunk*>(row) + in_quad());
#pragma unroll
    for (int i = 0; i < 2 * PANELS; ++i)
      copy_async<16>((to ^ i % 2 * 64) + i / 2 * PANEL_BYTES, from + 4 * i, token_ >= 0);
  }

  DEVICE void copy_half(const Slot& slot, int half, const Latent* row) const {
    if constexpr (!IS_FLOAT8) return copy_panels<HALF_PANELS>(slot.panel(half * HALF_PANELS), row);
    const u32 to = own_chunk(slot, half, in_quad());
    const Chunk* from = opaque(reinterpret_cast<const Chunk*>(row) + in_quad());
#pragma unroll
    for (int i = 0; i < HALF_PANELS; ++i) copy_async<16>(to + i * PANEL_BYTES, from + 4 * i, token_ >= 0);
  }

  DEVICE void load_block(const Slot& slot) {
    const Latent* row = latent_row();
    slot.wait_empty();
    copy_half(slot, 0, row);
    if (const int half = opaque(in_quad()); SCALES_PER_TOKEN && half < 2)
      copy_async<sizeof(Scales)>(scales_at(slot, half), scale_row() + half * (SCALES_PER_TOKEN / 2), token_ >= 0);
    commit_copies();
    copy_half(slot, 1, row + HALF_COLUMNS);
    copy_panels<1>(slot.panel(LATENT_PANELS), rotary_row());
    commit_copies();
    const u8 absent = IS_PAGED ? warp_votes(shuffle_within<32>(token_ < 0, 4 * spread(lane_index() % 8))) : 0;
    if (elect_one()) {
      if (warp == 0) slot.set_metadata(SlotKind::KEYS, keys.begin);
      if (IS_PAGED) store_shared(slot.metadata_at() + offsetof(KeyBlock, absent) + warp, absent);
    }
    sync_warp();
    filling_ = slot.index;
    halves_due_ = 2;
    keys.begin += BLOCK;
    locate_block();
  }

  static DEVICE void dequantize_half(const Slot& slot, int half) {
    const u32 from = own_chunk(slot, half, in_quad()), to = own_chunk(slot, half, 2 * in_quad());
    sync_warp();  // Another thread copied the scales.
    const Scales scales = SCALES_PER_TOKEN ? load_shared<Scales>(scales_at(slot, half)) : Scales{{1.f}};
    Chunk next = load_shared<Chunk>(from);
#pragma unroll
    for (int i = 0; i < HALF_PANELS; ++i) {
      const Chunk bytes = next;
      if (i + 1 < HALF_PANELS) next = load_shared<Chunk>(from + (i + 1) * PANEL_BYTES);
      if (i % 2 == 0) sync_warp();  // The quad must have read a panel before any of its threads overwrites it.
      const float scale = scales.at[i * HALF_SCALES / HALF_PANELS];
      store_shared(to + i * PANEL_BYTES, dequantize_chunk(bytes.at[0], bytes.at[1], scale));
      store_shared((to ^ 16) + i * PANEL_BYTES, dequantize_chunk(bytes.at[2], bytes.at[3], scale));
    }
  }

  // Completes the block that was started last, if that is still due, and hands it to the QK warpgroup half by half.
  DEVICE void deliver() {
#pragma unroll 1
    for (; halves_due_ > 0; --halves_due_) {
      const Slot slot = {filling_};
      const int half = 2 - halves_due_;
      half == 0 ? wait_copies<1>() : wait_copies<0>();
      if constexpr (IS_FLOAT8) dequantize_half(slot, half);
      fence_async_shared();
      sync_warp();
      slot.keys_full(half).arrive(lane_index() == 0);
    }
  }

  int first_latent_ = 0, first_rotary_ = 0, first_scales_ = 0;  // The row of token 0 in each array.
  int token_ = -1;   // The thread's token of the next block, within the sequence's cache or the pool; or -1 for zeros.
  u32 filling_ = 0;  // The slot of the block that was started last.
  int halves_due_ = 0;
};
