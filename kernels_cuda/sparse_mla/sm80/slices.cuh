// What the portable sparse kernels share: a stream of slices, and the products on them.
//
// Rows of 576 values leave no room to keep a tile of anything in 99 KB. So all arrays pass through a ring of stages in
// slices of 128 bytes a row: those of the key, then of its rotary part, then of the value. A stage has room for a slice
// of a block of keys, gathered by cp.async, and for one of the tile's heads: of their queries or, beside the value's
// slices, of their cotangents.
//
// Scores are computed transposed, with 16 keys to a warp. To be mixed they pass through shared memory, and a warp then
// takes a patch of each slice of the result: 16 heads by a share of the columns.
//
// Constants: those of sparse_mla/lists.cuh and arch/sm80/tile.cuh, STAGES and BLOCKS_PER_SM.
#pragma once

#include "arch/sm80/mma.cuh"
#include "sparse_mla/lists.cuh"

constexpr int WARPS = THREADS / 32, BLOCK_KV = 16 * WARPS;
constexpr int SLICE = LANES_PER_ROW * CHUNK_ELEMENTS;
constexpr int KEY_SLICES = ceil_div(HEAD_DIM, SLICE), SCORE_SLICES = KEY_SLICES + ceil_div(ROTARY_DIM, SLICE);
constexpr int VALUE_SLICES = ceil_div(VALUE_DIM, SLICE);
constexpr int BANDS = BLOCK_HEADS / 16, PATCH_COLUMNS = SLICE * BANDS / WARPS;
static_assert(BLOCK_HEADS % ROWS_PER_PASS == 0 && PATCH_COLUMNS % STEP == 0, "these warps cannot share such a tile");

using KeySlice = Tile<BLOCK_KV, SLICE, true>;
using HeadSlice = Tile<BLOCK_HEADS, SLICE, true>;
using WeightTile = Tile<BLOCK_KV, BLOCK_HEADS>;
using Products = Accumulator<16, BLOCK_HEADS>;
using Weights = OperandA<16, BLOCK_HEADS>;
using Patch = Accumulator<16, PATCH_COLUMNS>;

constexpr int STAGE_BYTES = KeySlice::BYTES + HeadSlice::BYTES;
constexpr int NOTES_AT = STAGES * STAGE_BYTES + WeightTile::BYTES;
static_assert(NOTES_AT + (WARPS + 2) * BLOCK_HEADS * sizeof(float) == SHARED_BYTES, "the planner counts differently");

DEVICE int warp_index() { return floor_div(thread_index(), 32); }
// The head of a lane's column c of the products.
DEVICE int head_of(int c) { return c / 2 * 8 + c % 2 + lane_column(); }
DEVICE int patch_row() { return u32(warp_index()) % BANDS * 16; }
DEVICE int patch_column() { return floor_div(warp_index(), BANDS) * PATCH_COLUMNS; }

struct Scale {
  const float* per_item;  // If null, `value` serves.
  float value;
  u32 lists_per_item;
};
DEVICE float scale_of(const Scale& s, const HeadTile& tile) {
  return s.per_item ? load_constant(s.per_item + tile.list / s.lists_per_item) : s.value;
}

// What goes into one stage.
struct Load {
  int slice;
  bool keys, heads;
};

struct Stage {
  KeySlice keys;
  HeadSlice heads;
};

// For each block of keys, loads Order::at(0) to Order::at(Order::LOADS - 1).
template <typename Order>
class SliceStream {
 public:
  DEVICE SliceStream(const Operands& arrays, const Element* d_out, const HeadTile& tile)
      : arrays_(arrays), d_out_(d_out), tile_(tile) {
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) start(stage_at(i));
  }

  // Waits for the next stage, which holds what the arguments say. It is a barrier too.
  template <bool KEYS, bool HEADS>
  DEVICE Stage next() {
    const Stage stage = stage_at(current_);
    wait_copies<STAGES - 2>();
    if (KEYS) stage.keys.finish_load();
    if (HEADS) stage.heads.finish_load();
    sync_block();
    start(stage_at(current_ == 0 ? STAGES - 1 : current_ - 1));
    current_ = current_ == STAGES - 1 ? 0 : current_ + 1;
    return stage;
  }

 private:
  static DEVICE Stage stage_at(int i) {
    const u32 address = shared_base() + i * STAGE_BYTES;
    return {{address}, {address + KeySlice::BYTES}};
  }

  DEVICE void start(Stage stage) {
    if (first_key_ < tile_.count) {
      const Load load = Order::at(load_);
      const bool is_key = load.slice < KEY_SLICES, is_value = load.slice >= SCORE_SLICES;
      const int width = is_key ? HEAD_DIM : is_value ? VALUE_DIM : ROTARY_DIM;
      const int slice = load.slice - (is_key ? 0 : is_value ? SCORE_SLICES : KEY_SLICES);
      const int column = slice * SLICE + own_chunk() * CHUNK_ELEMENTS;
      const u32 own = opaque(stage.keys.at(own_row(), own_chunk()));
      if (load.keys) {
        const Element* from = (is_key ? arrays_.key : is_value ? arrays_.value : arrays_.key_pe) + column;
        const int* rows = tile_.rows + first_key_ + own_row();
#pragma unroll
        for (int i = 0; i < BLOCK_KV; i += ROWS_PER_PASS) {
          const int row = load_constant(rows + i);
          copy_async<CHUNK_BYTES>(KeySlice::moved(own, i, 0), from + i64(row) * width, row >= 0 && column < width);
        }
      }
      if (load.heads) {
        const Element* array = is_key ? arrays_.query : is_value ? d_out_ : arrays_.query_pe;
        const Element* from = array + u64(tile_.first_head + own_row()) * u32(width) + column;
#pragma unroll
        for (int i = 0; i < BLOCK_HEADS; i += ROWS_PER_PASS) {
          const bool valid = own_row() + i < tile_.heads && column < width;
          copy_async<CHUNK_BYTES>(HeadSlice::moved(own + KeySlice::BYTES, i, 0), from + i * width, valid);
        }
      }
      if (++load_ == Order::LOADS) {
        load_ = 0;
        first_key_ += BLOCK_KV;
      }
    }
    commit_copies();
  }

  const Operands& arrays_;
  const Element* d_out_;
  const HeadTile& tile_;
  int current_ = 0;
  int first_key_ = 0, load_ = 0;  // Of the next load.
};

// The products of the warp's keys with the tile's heads, over the next `slices` stages.
template <typename Stream>
DEVICE Products multiply(Stream& stream, int slices) {
  Products products{};
#pragma unroll 1
  for (int i = 0; i < slices; ++i) {
    const Stage stage = stream.template next<true, true>();
    mma_transposed(products, stage.keys, 16 * warp_index(), stage.heads);
  }
  return products;
}

// Makes scores, which are minus infinity past the end of the list.
DEVICE void to_scores(Products& products, float scale, int keys_left) {
  const int own_left = keys_left - 16 * warp_index() - lane_row();
  products.for_each([&](float& x, int r, int) { x = 8 * r < own_left ? x * scale : minus_infinity(); });
}

DEVICE WeightTile weight_tile() { return {shared_base() + STAGES * STAGE_BYTES}; }

// Hands the weights of the warp's keys to `mix`.
DEVICE void publish(const Weights& weights) {
  const u32 own = weight_tile().at(16 * warp_index() + lane_row(), 0) + lane_column() * sizeof(Element);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int word = 0; word < 2 * Weights::STEPS; ++word) {
      const int bytes = IS_FLOAT32 ? word / 2 * 32 + word % 2 * 4 : word * 16;
      store_shared(own + 8 * r * WeightTile::ROW_BYTES + bytes, weights.at[0][word / 2][word % 2 * 2 + r]);
    }
  }
}

// The published weights of the patch's heads, for all keys of the block.
DEVICE OperandA<16, BLOCK_KV> published() {
  OperandA<16, BLOCK_KV> weights;
  const u32 lane = lane_index();
  const u32 own = IS_FLOAT32 ? weight_tile().at(lane_column(), 0) + (patch_row() + lane_row()) * 4
                             : weight_tile().at(lane / 16 * 8 + lane % 8, patch_row() / 8 + lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < BLOCK_KV / STEP; ++step) {
    u32(&words)[4] = weights.at[0][step];
    if constexpr (IS_FLOAT32) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = load_shared<u32>(WeightTile::moved(own, step * STEP + i / 2, i % 2 * 2));
    } else {
      load_matrices_transposed(words, WeightTile::moved(own, step * STEP, 0));
    }
  }
  return weights;
}

// Adds the published weights times the keys of the next stages to the patches.
template <typename Stream, int SLICES>
DEVICE void mix(Stream& stream, Patch (&patches)[SLICES]) {
  OperandA<16, BLOCK_KV> weights;
#pragma unroll
  for (int i = 0; i < SLICES; ++i) {
    const Stage stage = stream.template next<true, false>();
    if (i == 0) weights = published();
    const u32 own = operand_b_lane(stage.keys, patch_column() / CHUNK_ELEMENTS);
#pragma unroll
    for (int row = 0; row < BLOCK_KV; row += STEP) {
#pragma unroll
      for (int column = 0; column < PATCH_COLUMNS; column += STEP) {
        add_square<KeySlice>(patches[i], column, weights, row / STEP, own, row, column / CHUNK_ELEMENTS);
      }
    }
  }
}
