// The GEMMs of the large-head kernels, whose rows are too long for whole tiles to fit in shared memory.
//
// A CTA owns RESIDENT_ROWS queries, or keys if KV_IS_RESIDENT, and streams STREAMED_ROWS rows of the other kind in each
// step. A step multiplies resident rows by streamed rows to get S and, for dQ and dK, dP. From those the kernel makes P
// or dS, which is the A operand of the result GEMM: P V, dS K, dS^T Q or P^T dO.
//
// The eight warps form a WARPS_M x WARPS_N grid. The WARPS_N warps with the same m share WARP_ROWS resident rows. Each
// has a quarter of the columns, both of the scores and of the result, and they exchange their parts of the A operand
// through shared memory. So no score is computed twice.
//
// Every operand, even a resident one, passes through one ring of STAGES slots, a panel at a time, with one barrier for
// each panel. A slot is a tile of 128-byte rows. It holds 128 bytes of every resident and streamed row or, for the
// result GEMM, MMA_K whole rows cut into lengths of 128 bytes.
//
// Constants: KV_IS_RESIDENT, BLOCK_Q, BLOCK_KV, STAGES, RESULT_DIM (the result's head dim).
#pragma once

#include "attention/sm80/saved_stats.cuh"
#include "attention/sm80/score_tile.cuh"

constexpr int RESIDENT_ROWS = KV_IS_RESIDENT ? BLOCK_KV : BLOCK_Q, STREAMED_ROWS = KV_IS_RESIDENT ? BLOCK_Q : BLOCK_KV;
constexpr int WARPS_M = 2, WARPS_N = 4, WARP_ROWS = RESIDENT_ROWS / WARPS_M, WARP_COLUMNS = STREAMED_ROWS / WARPS_N;
constexpr int PANEL_COLUMNS = LANES_PER_ROW * CHUNK_ELEMENTS;
static_assert(THREADS == 32 * WARPS_M * WARPS_N && PANEL_COLUMNS == WARPS_N * MMA_K);

template <int ROWS>
using Panel = Tile<ROWS, PANEL_COLUMNS, true>;
using ScoreAccumulator = Accumulator<WARP_ROWS, WARP_COLUMNS>;
using WarpScoreTile = ScoreTile<WARP_ROWS, WARP_COLUMNS, KV_IS_RESIDENT>;

// A warp's coordinates in the grid, and the origin of its tile of scores.
struct Warp {
  int m, n;

  static DEVICE Warp own() {
    const u32 index = warp_uniform(thread_index() / 32);
    return {int(index / WARPS_N), int(index % WARPS_N)};
  }
  DEVICE int row() const { return m * WARP_ROWS; }
  DEVICE int column() const { return n * WARP_COLUMNS; }
};

// A warp's part of the result: MMA_K columns out of every PANEL_COLUMNS.
struct Result {
  static constexpr int FRAGMENTS = ceil_div(RESULT_DIM, PANEL_COLUMNS);

  int n;
  Accumulator<WARP_ROWS, MMA_K> fragments[FRAGMENTS] = {};

  template <typename Fn>
  DEVICE void for_each(Fn fn) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) fragments[i].for_each(fn);
  }

  template <typename T>
  DEVICE void store(Rows<T, RESULT_DIM> to) const {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      const int column = i * PANEL_COLUMNS + n * MMA_K;
      if ((i + 1) * PANEL_COLUMNS <= RESULT_DIM || column + MMA_K <= RESULT_DIM) {
        fragments[i].store(Rows<T, MMA_K>{to.first + column, to.stride, to.count});
      } else if (RESULT_DIM % MMA_K != 0 && column < RESULT_DIM) {
        fragments[i].store(Rows<T, MMA_K / 2>{to.first + column, to.stride, to.count});
      }
    }
  }
};

struct Operands {
  const Element *resident_score, *streamed_score;  // The operands of S, with HEAD_DIM columns.
  const Element *resident_dp, *streamed_dp;        // The operands of dP, with DP_DIM columns; null without dP.
  const Element* result_operand;  // The streamed B operand of the result GEMM, with RESULT_DIM columns.
  const SavedStats* stats;        // The saved row statistics; null unless KV_IS_RESIDENT.
};

// Loads the panels and multiplies them. In each step, every thread calls `multiply` for S, again for any dP, and
// then `accumulate` for each result GEMM. dP is the sum of DP_GEMMS products. Where there are two of those, or two
// result GEMMs, the second takes its arrays from `second`.
template <typename Own, int DP_GEMMS, int DP_DIM = VALUE_DIM, int RESULT_GEMMS = 1>
class PanelPipeline {
  static constexpr int SCORE_PANELS = ceil_div(HEAD_DIM, PANEL_COLUMNS);
  static constexpr int DP_GEMM_PANELS = ceil_div(DP_DIM, PANEL_COLUMNS), DP_PANELS = DP_GEMMS * DP_GEMM_PANELS;
  static constexpr int RESULT_PANELS = STREAMED_ROWS / MMA_K;
  static_assert(RESULT_PANELS >= STAGES - 1, "the next step's statistics must not arrive while this step's are in use");

  using PairPanel = Panel<RESIDENT_ROWS + STREAMED_ROWS>;
  using ResultPanel = Panel<round_up(Result::FRAGMENTS* MMA_K, ROWS_PER_PASS)>;
  static constexpr int SLOT_BYTES = PairPanel::BYTES > ResultPanel::BYTES ? PairPanel::BYTES : ResultPanel::BYTES;
  using WarpOperand = OperandA<WARP_ROWS, WARP_COLUMNS>;
  using Slice = OperandA<WARP_ROWS, MMA_K>;
  static constexpr int A_OPERANDS = STAGES * SLOT_BYTES;

 public:
  // The shared memory after these bytes belongs to the kernel. If KV_IS_RESIDENT, the row statistics are copied there.
  static constexpr int BYTES = A_OPERANDS + RESULT_GEMMS * WARPS_M * WARPS_N * WarpOperand::BYTES;

  // Starts the first copies.
  DEVICE PanelPipeline(const Operands& operands, const Own& own, BlockIterator iter, Warp warp,
                       const Operands* second = nullptr)
      : operands_(operands), second_(second), own_(own), warp_(warp), ahead_(iter), block_(iter.entry(own.p).block) {
#pragma unroll 1
    for (int slot = 0; slot < STAGES - 1; ++slot) load_next(shared_base() + slot * SLOT_BYTES);
  }

  // Returns the warp's tile of raw scores, or of dP if IS_DP.
  template <bool IS_DP>
  DEVICE ScoreAccumulator multiply() {
    ScoreAccumulator sums{};
#pragma unroll 1
    for (int i = 0; i < (IS_DP ? DP_PANELS : SCORE_PANELS); ++i) {
      const Panel<RESIDENT_ROWS> resident{await<PairPanel>().address};
      const Panel<WARP_COLUMNS> streamed{resident.end() + warp_.n * Panel<WARP_COLUMNS>::BYTES};
      mma_transposed(sums, resident, warp_.row(), streamed);
    }
    return sums;
  }

  // Runs a result GEMM. `a` is this warp's tile of P or dS.
  DEVICE void accumulate(Result& result, const ScoreAccumulator& a, int gemm = 0) {
    const u32 exchange = shared_base() + A_OPERANDS + (gemm * WARPS_M + warp_.m) * WARPS_N * WarpOperand::BYTES;
    WarpOperand::of(a).to_shared(exchange + warp_.n * WarpOperand::BYTES);
#pragma unroll 1
    for (int i = 0; i < RESULT_PANELS; ++i) {
      const u32 lane = operand_b_lane(await<ResultPanel>(), 2 * warp_.n);
      const Slice slice = Slice::from_shared(exchange + i * Slice::BYTES);
#pragma unroll
      for (int fragment = 0; fragment < Result::FRAGMENTS; ++fragment)
        mma_square<ResultPanel>(result.fragments[fragment], 0, slice, 0, lane, fragment * MMA_K, 0);
    }
  }

 private:
  // Waits for the next panel. After the barrier all warps have finished with the previous slot, so it is refilled.
  template <typename PanelType>
  DEVICE PanelType await() {
    const PanelType panel{shared_base() + slot_ * SLOT_BYTES};
    wait_copies<STAGES - 2>();
    panel.finish_load();
    sync_block();
    load_next(shared_base() + (slot_ == 0 ? STAGES - 1 : slot_ - 1) * SLOT_BYTES);
    slot_ = slot_ == STAGES - 1 ? 0 : slot_ + 1;
    return panel;
  }

  DEVICE void load_next(u32 slot) {
    if (!ahead_.done()) {
      if (panel_ < SCORE_PANELS) {
        load_pair<HEAD_DIM>(slot, operands_.resident_score, operands_.streamed_score, panel_);
        if (KV_IS_RESIDENT && panel_ == 0) load_stats();
      } else if (DP_GEMMS > 0 && panel_ < SCORE_PANELS + DP_PANELS) {
        int index = panel_ - SCORE_PANELS;
        const Operands& from = operands_at<DP_GEMMS, DP_GEMM_PANELS>(index);
        load_pair<DP_DIM>(slot, from.resident_dp, from.streamed_dp, index);
      } else {
        int index = panel_ - (SCORE_PANELS + DP_PANELS);
        const Operands& from = operands_at<RESULT_GEMMS, RESULT_PANELS>(index);
        load_result_operand({slot}, from.result_operand, index);
      }
      if (++panel_ == SCORE_PANELS + DP_PANELS + RESULT_GEMMS * RESULT_PANELS) {
        panel_ = 0;
        ahead_.advance();
        block_ = ahead_.entry(own_.p).block;
      }
    }
    commit_copies();
  }

  // Returns the arrays of the GEMM that has panel `index`, and makes `index` count from that GEMM's first panel.
  template <int GEMMS, int PANELS>
  DEVICE const Operands& operands_at(int& index) const {
    if (GEMMS == 1 || index < PANELS) return operands_;
    index -= PANELS;
    return *second_;
  }

  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> streamed(const Element* array) const {
    return own_.template streamed<WIDTH>(array, ahead_.head).from(block_ * STREAMED_ROWS);
  }

  template <int WIDTH>
  DEVICE void load_pair(u32 slot, const Element* resident_array, const Element* streamed_array, int index) const {
    const int column = index * PANEL_COLUMNS;
    const bool in_row = WIDTH % PANEL_COLUMNS == 0 || column + own_chunk() * CHUNK_ELEMENTS < WIDTH;
    const auto cut = [&](Rows<const Element, WIDTH> rows) {
      return Rows<const Element, PANEL_COLUMNS>{rows.first + column, rows.stride, in_row ? rows.count : 0};
    };
    const Panel<RESIDENT_ROWS> first{slot};
    first.load(cut(own_.template resident<WIDTH>(resident_array)));
    Panel<STREAMED_ROWS>{first.end()}.load(cut(streamed<WIDTH>(streamed_array)));
  }

  DEVICE void load_result_operand(ResultPanel panel, const Element* array, int index) const {
    constexpr int PASS_COLUMNS = ROWS_PER_PASS / MMA_K * PANEL_COLUMNS;
    const auto rows = streamed<RESULT_DIM>(array);
    const int row = index * MMA_K + u32(own_row()) % MMA_K;
    const int column = floor_div(own_row(), MMA_K) * PANEL_COLUMNS + own_chunk() * CHUNK_ELEMENTS;
    const u32 to = panel.at(own_row(), own_chunk());
#pragma unroll
    for (int pass = 0; pass * PASS_COLUMNS < RESULT_DIM; ++pass) {
      const bool in_row = (pass + 1) * PASS_COLUMNS <= RESULT_DIM || column < RESULT_DIM - pass * PASS_COLUMNS;
      copy_async<CHUNK_BYTES>(panel.moved(to, pass * ROWS_PER_PASS, 0), rows.row(row) + column + pass * PASS_COLUMNS,
                              in_row && row < rows.count);
    }
  }

  DEVICE void load_stats() const {
    const auto stats = own_.query_scalars(operands_.stats, ahead_.head).from(block_ * BLOCK_Q);
    StatsTile<BLOCK_Q>{shared_base() + BYTES}.load(stats.row(thread_index()), stats.count);
  }

  const Operands& operands_;
  const Operands* second_;
  const Own& own_;
  Warp warp_;
  int slot_ = 0;         // The slot of the panel that is awaited next.
  BlockIterator ahead_;  // This, `block_` and `panel_` identify the panel that is copied next.
  int block_, panel_ = 0;
};

// Combines a value for each row across the warps that share the rows, in the shared memory from OFFSET on. A barrier
// must lie between two calls, to separate the reads of one from the writes of the next.
template <int OFFSET>
struct RowReducer {
  using Floats = Vector<float, ScoreAccumulator::LANE_ROWS>;
  static constexpr int WARP_BYTES = 32 * sizeof(Floats), BYTES = WARPS_M * WARPS_N * WARP_BYTES;

  Warp warp;

  template <typename Combine>
  DEVICE void operator()(float (&x)[ScoreAccumulator::LANE_ROWS], Combine combine) const {
    const u32 first = shared_base() + OFFSET + warp.m * WARPS_N * WARP_BYTES + lane_index() * sizeof(Floats);
    store_shared(first + warp.n * WARP_BYTES, Floats{{x[0], x[1], x[2], x[3]}});
    sync_named(1 + warp.m, 32 * WARPS_N);
#pragma unroll
    for (int n = 0; n < WARPS_N; ++n) {
      const Floats theirs = load_shared<Floats>(first + n * WARP_BYTES);
#pragma unroll
      for (int r = 0; r < ScoreAccumulator::LANE_ROWS; ++r) x[r] = n == 0 ? theirs.at[r] : combine(x[r], theirs.at[r]);
    }
  }
};

// Returns the warp's score tile for the iterator's current step.
DEVICE WarpScoreTile score_tile_at(const ResidentBlock& own, const BlockIterator& iter, Warp warp) {
  const BlockEntry entry = HAS_PREPASS ? iter.entry(own.p).uniform() : iter.entry(own.p);
  return {own.scores(iter.head), own.first_row + warp.row(), entry.block * STREAMED_ROWS + warp.column(), entry.kind};
}
