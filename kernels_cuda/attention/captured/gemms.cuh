// The two GEMMs of gradient.cu, S = Q K^T and dP = dO V^T, with the loads that feed them.
//
// In each step every thread calls `entry`, `scores` and `d_probs`, in that order, with an index of the block list.
//
// Constants: HEAD_DIM, VALUE_DIM, and those of attention/sm80/kv_loader.cuh.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/sm80/kv_loader.cuh"

using ScoreAccumulator = Accumulator<WARP_ROWS, BLOCK_KV>;

struct Operands {
  const Element *query, *key, *value, *d_out;
};

// Keeps Q and dO in shared memory, and streams whole rows of K and V past them.
class ResidentGemms {
  using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
  using DOutTile = LoadedTile<BLOCK_Q, VALUE_DIM>;
  using Loader = KvLoader<HEAD_DIM, VALUE_DIM>;

 public:
  static constexpr int BYTES = QueryTile::BYTES + DOutTile::BYTES + Loader::BYTES;

  // Starts the first copies. The block list must not be empty.
  DEVICE ResidentGemms(const Operands& operands, const QueryBlock& own)
      : loader_(d_out().end(), own, operands.key, operands.value) {
    query().load(own.resident<HEAD_DIM>(operands.query));
    d_out().load(own.resident<VALUE_DIM>(operands.d_out));
  }
  DEVICE void await_resident() const { await_tiles(query(), d_out()); }

  DEVICE BlockEntry entry(int index) { return loader_.entry(index); }
  DEVICE void scores(ScoreAccumulator& s, int index, int warp_row) {
    mma_transposed(s, query().unhoisted(index), warp_row, loader_.await_first(index));
  }
  DEVICE void d_probs(ScoreAccumulator& dp, int index, int warp_row) {
    mma_transposed(dp, d_out().unhoisted(index), warp_row, loader_.await_second(index));
  }

 private:
  static DEVICE QueryTile query() { return {shared_base()}; }
  static DEVICE DOutTile d_out() { return {query().end()}; }

  Loader loader_;
};

// For rows that are too long to keep. Both operands of each GEMM pass through two slots, a panel of 128 bytes of each
// row at a time. One slot fills while the other is multiplied, with one barrier for each panel.
class PanelGemms {
  static constexpr int COLUMNS = LANES_PER_ROW * CHUNK_ELEMENTS;
  static constexpr int SCORE_PANELS = ceil_div(HEAD_DIM, COLUMNS), PANELS = SCORE_PANELS + ceil_div(VALUE_DIM, COLUMNS);
  using QueryPanel = LoadedTile<BLOCK_Q, COLUMNS>;
  using KeyPanel = LoadedTile<BLOCK_KV, COLUMNS>;
  static constexpr int SLOT_BYTES = QueryPanel::BYTES + KeyPanel::BYTES;

 public:
  static constexpr int BYTES = 2 * SLOT_BYTES;

  DEVICE PanelGemms(const Operands& operands, const QueryBlock& own)
      : operands_(operands), own_(own), block_list_(own.block_list()) {
    load(block_list_.indices.begin, 0);
  }
  DEVICE void await_resident() const {}

  DEVICE BlockEntry entry(int index) const { return block_list_.at(own_.p.block_lists, index).uniform(); }
  DEVICE void scores(ScoreAccumulator& s, int index, int warp_row) { multiply(s, index, warp_row, {0, SCORE_PANELS}); }
  DEVICE void d_probs(ScoreAccumulator& dp, int index, int warp_row) {
    multiply(dp, index, warp_row, {SCORE_PANELS, PANELS});
  }

 private:
  DEVICE QueryPanel queries() const { return {shared_base() + slot_ * SLOT_BYTES}; }

  DEVICE void multiply(ScoreAccumulator& sums, int index, int warp_row, Span panels) {
#pragma unroll 1
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      const QueryPanel by_query = queries();
      const KeyPanel by_key{by_query.end()};
      await_tiles(by_query, by_key);
      slot_ ^= 1;
      if (panel + 1 < PANELS) {
        load(index, panel + 1);
      } else if (index + 1 < block_list_.indices.end) {
        load(index + 1, 0);
      }
      mma_transposed(sums, by_query, warp_row, by_key);
    }
  }

  DEVICE void load(int index, int panel) const {
    const int first_key = block_list_.at(own_.p.block_lists, index).block * BLOCK_KV;
    if (panel < SCORE_PANELS) {
      load_columns<HEAD_DIM>(operands_.query, operands_.key, first_key, panel * COLUMNS);
    } else {
      load_columns<VALUE_DIM>(operands_.d_out, operands_.value, first_key, (panel - SCORE_PANELS) * COLUMNS);
    }
  }

  // A thread copies the same chunk of every row, so past the rows' end it has none to copy and fills in zeros.
  template <int DIM>
  DEVICE void load_columns(const Element* by_query, const Element* by_key, int first_key, int column) const {
    const bool has_chunk = column + own_chunk() * CHUNK_ELEMENTS < DIM;
    const auto queries_in = own_.resident<DIM>(by_query), keys_in = own_.streamed<DIM>(by_key).from(first_key);
    queries().load({queries_in.first + column, queries_in.stride, has_chunk ? queries_in.count : 0});
    KeyPanel{queries().end()}.load({keys_in.first + column, keys_in.stride, has_chunk ? keys_in.count : 0});
  }

  const Operands& operands_;
  const QueryBlock& own_;
  BlockList block_list_;
  u32 slot_ = 0;
};
