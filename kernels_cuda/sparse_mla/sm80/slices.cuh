// What the portable sparse kernels share: a stream of slices, and the GEMMs on them.
//
// Rows of 576 elements leave no room to keep a tile of anything resident in 99 KB. So all arrays pass through a ring of
// stages in slices of 128 bytes a row: those of the key, then of its rotary part, then of the value. A stage has room
// for a slice of a block of keys, gathered by cp.async, and for a slice of the tile's heads: of Q or, beside the
// value's slices, of dO.
//
// Scores are computed transposed, with 16 keys to a warp. For the output GEMM (P V, or dS K) they pass through shared
// memory, and each warp then owns a warp tile of each slice of the result: 16 heads by some of the columns.
//
// Constants: those of sparse_mla/lists.cuh and arch/sm80/tile.cuh, STAGES and CTAS_PER_SM.
#pragma once

#include "arch/sm80/mma.cuh"
#include "sparse_mla/lists.cuh"

constexpr int WARPS = THREADS / 32, BLOCK_KV = 16 * WARPS;
constexpr int SLICE = LANES_PER_ROW * CHUNK_ELEMENTS;
constexpr int KEY_SLICES = ceil_div(HEAD_DIM, SLICE), SCORE_SLICES = KEY_SLICES + ceil_div(ROTARY_DIM, SLICE);
constexpr int VALUE_SLICES = ceil_div(VALUE_DIM, SLICE);
constexpr int ROW_TILES = BLOCK_HEADS / 16, WARP_TILE_COLUMNS = SLICE * ROW_TILES / WARPS;
static_assert(BLOCK_HEADS % ROWS_PER_PASS == 0 && WARP_TILE_COLUMNS % MMA_K == 0,
              "these warps cannot share such a tile");

using KeySlice = Tile<BLOCK_KV, SLICE, true>;
using HeadSlice = Tile<BLOCK_HEADS, SLICE, true>;
using SharedScores = Tile<BLOCK_KV, BLOCK_HEADS>;
using ScoreFragment = Accumulator<16, BLOCK_HEADS>;
using ScoreOperand = OperandA<16, BLOCK_HEADS>;
using WarpTile = Accumulator<16, WARP_TILE_COLUMNS>;

constexpr int STAGE_BYTES = KeySlice::BYTES + HeadSlice::BYTES;
constexpr int STATS_AT = STAGES * STAGE_BYTES + SharedScores::BYTES;
static_assert(STATS_AT + (WARPS + 2) * BLOCK_HEADS * sizeof(float) == SHARED_BYTES, "the planner counts differently");

DEVICE int warp_index() { return floor_div(thread_index(), 32); }
// Returns the head that a lane's column c of a ScoreFragment belongs to.
DEVICE int head_of(int c) { return c / 2 * 8 + c % 2 + lane_column(); }
DEVICE int warp_tile_row() { return u32(warp_index()) % ROW_TILES * 16; }
DEVICE int warp_tile_column() { return floor_div(warp_index(), ROW_TILES) * WARP_TILE_COLUMNS; }

struct Scale {
  const float* per_sequence;  // [batch], or null to use `value`.
  float value;
  u32 lists_per_sequence;
};
DEVICE float scale_of(const Scale& s, const HeadTile& tile) {
  return s.per_sequence ? load_constant(s.per_sequence + tile.list / s.lists_per_sequence) : s.value;
}

// What goes into one stage: a slice of the keys, of the heads, or of both.
struct Load {
  int slice;
  bool keys, heads;
};

struct Stage {
  KeySlice keys;
  HeadSlice heads;
};

// Streams the slices through the ring. For each block of keys, it loads LoadOrder::at(i) for each i below
// LoadOrder::LOADS.
template <typename LoadOrder>
class SliceStream {
 public:
  DEVICE SliceStream(const Operands& arrays, const Element* d_out, const HeadTile& tile)
      : arrays_(arrays), d_out_(d_out), tile_(tile) {
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) start(stage_at(i));
  }

  // Waits for the next stage, which must hold what KEYS and HEADS say. It also synchronises the CTA.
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
      const Load load = LoadOrder::at(load_);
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
      if (++load_ == LoadOrder::LOADS) {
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
  int first_key_ = 0, load_ = 0;  // These describe the next load to start.
};

// Computes S^T = K Q^T, or dP^T = V dO^T, for the warp's keys and the tile's heads, over the next `slices` stages.
template <typename Stream>
DEVICE ScoreFragment score_gemm(Stream& stream, int slices) {
  ScoreFragment s{};
#pragma unroll 1
  for (int i = 0; i < slices; ++i) {
    const Stage stage = stream.template next<true, true>();
    mma_transposed(s, stage.keys, 16 * warp_index(), stage.heads);
  }
  return s;
}

// Scales the raw scores, and sets those past the end of the list to minus infinity.
DEVICE void scale_and_mask(ScoreFragment& s, float scale, int keys_left) {
  const int own_left = keys_left - 16 * warp_index() - lane_row();
  s.for_each([&](float& x, int r, int) { x = 8 * r < own_left ? x * scale : minus_infinity(); });
}

DEVICE SharedScores shared_scores() { return {shared_base() + STAGES * STAGE_BYTES}; }

// Stores P^T or dS^T of the warp's keys in shared memory, for `output_gemm`.
DEVICE void store_scores(const ScoreOperand& operand) {
  const u32 own = shared_scores().at(16 * warp_index() + lane_row(), 0) + lane_column() * sizeof(Element);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int word = 0; word < 2 * ScoreOperand::K_STEPS; ++word) {
      const int bytes = IS_FLOAT32 ? word / 2 * 32 + word % 2 * 4 : word * 16;
      store_shared(own + 8 * r * SharedScores::ROW_BYTES + bytes, operand.at[0][word / 2][word % 2 * 2 + r]);
    }
  }
}

// Loads the stored P or dS of the warp tile's heads, for all keys of the block.
DEVICE OperandA<16, BLOCK_KV> load_scores() {
  OperandA<16, BLOCK_KV> operand;
  const u32 lane = lane_index();
  const u32 own = IS_FLOAT32 ? shared_scores().at(lane_column(), 0) + (warp_tile_row() + lane_row()) * 4
                             : shared_scores().at(lane / 16 * 8 + lane % 8, warp_tile_row() / 8 + lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < BLOCK_KV / MMA_K; ++step) {
    u32(&words)[4] = operand.at[0][step];
    if constexpr (IS_FLOAT32) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = load_shared<u32>(SharedScores::moved(own, step * MMA_K + i / 2, i % 2 * 2));
    } else {
      load_matrices_transposed(words, SharedScores::moved(own, step * MMA_K, 0));
    }
  }
  return operand;
}

// Accumulates the stored P or dS times the slices of V or K in the next stages.
template <typename Stream, int SLICES>
DEVICE void output_gemm(Stream& stream, WarpTile (&tiles)[SLICES]) {
  OperandA<16, BLOCK_KV> operand;
#pragma unroll
  for (int i = 0; i < SLICES; ++i) {
    const Stage stage = stream.template next<true, false>();
    if (i == 0) operand = load_scores();
    const u32 own = operand_b_lane(stage.keys, warp_tile_column() / CHUNK_ELEMENTS);
#pragma unroll
    for (int row = 0; row < BLOCK_KV; row += MMA_K) {
#pragma unroll
      for (int column = 0; column < WARP_TILE_COLUMNS; column += MMA_K) {
        mma_square<KeySlice>(tiles[i], column, operand, row / MMA_K, own, row, column / CHUNK_ELEMENTS);
      }
    }
  }
}
