// The products of the wide kernels, whose rows are too long to keep in shared memory.
//
// A block owns RESIDENT_ROWS queries, or keys if KV_IS_RESIDENT, and takes STREAMED_ROWS of the others a step. A step
// has one or two products of held and streamed rows, for the scores and their cotangent. What the kernel makes of those
// is the left factor of a last product, which mixes streamed rows into the result.
//
// Eight warps form two teams of TEAM_ROWS held rows. A team's four members each have a quarter of the columns, both of
// the scores and of the result, and pass the factor to each other through shared memory. So no score is computed twice.
//
// Every operand comes through one ring of STAGES slots, with one barrier for each panel. A slot is a tile of 128-byte
// rows. It holds 128 bytes of each held and streamed row or, for the last product, STEP whole rows in such pieces.
//
// Constants: KV_IS_RESIDENT, BLOCK_Q, BLOCK_KV, STAGES, and MIXED_DIM, the width of the result.
#pragma once

#include "attention/sm80/saved_stats.cuh"
#include "attention/sm80/score_tile.cuh"

constexpr int RESIDENT_ROWS = KV_IS_RESIDENT ? BLOCK_KV : BLOCK_Q, STREAMED_ROWS = KV_IS_RESIDENT ? BLOCK_Q : BLOCK_KV;
constexpr int TEAMS = 2, MEMBERS = 4, TEAM_ROWS = RESIDENT_ROWS / TEAMS, MEMBER_COLUMNS = STREAMED_ROWS / MEMBERS;
constexpr int PANEL_COLUMNS = LANES_PER_ROW * CHUNK_ELEMENTS;
static_assert(THREADS == 32 * TEAMS * MEMBERS && PANEL_COLUMNS == MEMBERS * STEP);

template <int ROWS>
using Panel = Tile<ROWS, PANEL_COLUMNS, true>;
using Products = Accumulator<TEAM_ROWS, MEMBER_COLUMNS>;
using Patch = ScorePatch<TEAM_ROWS, MEMBER_COLUMNS, KV_IS_RESIDENT>;

struct Warp {
  int team, member;

  static DEVICE Warp own() {
    const u32 index = warp_uniform(thread_index() / 32);
    return {int(index / MEMBERS), int(index % MEMBERS)};
  }
  DEVICE int row() const { return team * TEAM_ROWS; }
  DEVICE int column() const { return member * MEMBER_COLUMNS; }
};

// A warp's share of the result: STEP columns out of each PANEL_COLUMNS.
struct Result {
  static constexpr int PIECES = ceil_div(MIXED_DIM, PANEL_COLUMNS);

  int member;
  Accumulator<TEAM_ROWS, STEP> pieces[PIECES] = {};

  template <typename Fn>
  DEVICE void for_each(Fn fn) {
#pragma unroll
    for (int i = 0; i < PIECES; ++i) pieces[i].for_each(fn);
  }

  template <typename T>
  DEVICE void store(Rows<T, MIXED_DIM> to) const {
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const int column = i * PANEL_COLUMNS + member * STEP;
      if ((i + 1) * PANEL_COLUMNS <= MIXED_DIM || column + STEP <= MIXED_DIM) {
        pieces[i].store(Rows<T, STEP>{to.first + column, to.stride, to.count});
      } else if (MIXED_DIM % STEP != 0 && column < MIXED_DIM) {
        pieces[i].store(Rows<T, STEP / 2>{to.first + column, to.stride, to.count});
      }
    }
  }
};

struct Operands {
  const Element *resident_score, *streamed_score;  // HEAD_DIM wide.
  const Element *resident_value, *streamed_value;  // VALUE_DIM wide; null where a step has one product before the last.
  const Element* mixed;                            // Streamed, and MIXED_DIM wide.
  const SavedTerms* terms;                         // Null unless KV_IS_RESIDENT.
};

// All threads call `multiply` once, or twice if WITH_VALUES, and then `mix`, for each step of the block's walk.
template <typename Own, bool WITH_VALUES>
class Panels {
  static constexpr int SCORE_PANELS = ceil_div(HEAD_DIM, PANEL_COLUMNS);
  static constexpr int VALUE_PANELS = WITH_VALUES ? ceil_div(VALUE_DIM, PANEL_COLUMNS) : 0;
  static constexpr int MIXED_PANELS = STREAMED_ROWS / STEP;
  static_assert(MIXED_PANELS >= STAGES - 1, "the next step's terms must not arrive while this step's are in use");

  using PairPanel = Panel<RESIDENT_ROWS + STREAMED_ROWS>;
  using MixedPanel = Panel<round_up(Result::PIECES* STEP, ROWS_PER_PASS)>;
  static constexpr int SLOT_BYTES = PairPanel::BYTES > MixedPanel::BYTES ? PairPanel::BYTES : MixedPanel::BYTES;
  using Share = OperandA<TEAM_ROWS, MEMBER_COLUMNS>;
  using Slice = OperandA<TEAM_ROWS, STEP>;
  static constexpr int FACTORS = STAGES * SLOT_BYTES;

 public:
  // What follows in shared memory is the kernel's. If it KV_IS_RESIDENT, each step's terms arrive there.
  static constexpr int BYTES = FACTORS + TEAMS * MEMBERS * Share::BYTES;

  // Starts the first copies.
  DEVICE Panels(const Operands& operands, const Own& own, Walk walk, Warp warp)
      : operands_(operands), own_(own), warp_(warp), ahead_(walk), block_(walk.entry(own.p).block) {
#pragma unroll 1
    for (int slot = 0; slot < STAGES - 1; ++slot) load_next(shared_base() + slot * SLOT_BYTES);
  }

  template <bool OF_VALUES>
  DEVICE Products multiply() {
    Products products{};
#pragma unroll 1
    for (int i = 0; i < (OF_VALUES ? VALUE_PANELS : SCORE_PANELS); ++i) {
      const Panel<RESIDENT_ROWS> held{await<PairPanel>().address};
      const Panel<MEMBER_COLUMNS> streamed{held.end() + warp_.member * Panel<MEMBER_COLUMNS>::BYTES};
      mma_transposed(products, held, warp_.row(), streamed);
    }
    return products;
  }

  DEVICE void mix(Result& result, const Products& weights) {
    const u32 factor = shared_base() + FACTORS + warp_.team * MEMBERS * Share::BYTES;
    Share::of(weights).put(factor + warp_.member * Share::BYTES);
#pragma unroll 1
    for (int i = 0; i < MIXED_PANELS; ++i) {
      const u32 lane = operand_b_lane(await<MixedPanel>(), 2 * warp_.member);
      const Slice slice = Slice::take(factor + i * Slice::BYTES);
#pragma unroll
      for (int piece = 0; piece < Result::PIECES; ++piece)
        add_square<MixedPanel>(result.pieces[piece], 0, slice, 0, lane, piece * STEP, 0);
    }
  }

 private:
  // Past the barrier, all warps have finished with the slot before, so that one is filled next.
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
        if (KV_IS_RESIDENT && panel_ == 0) load_terms();
      } else if (WITH_VALUES && panel_ < SCORE_PANELS + VALUE_PANELS) {
        load_pair<VALUE_DIM>(slot, operands_.resident_value, operands_.streamed_value, panel_ - SCORE_PANELS);
      } else {
        load_mixed({slot}, panel_ - (SCORE_PANELS + VALUE_PANELS));
      }
      if (++panel_ == SCORE_PANELS + VALUE_PANELS + MIXED_PANELS) {
        panel_ = 0;
        ahead_.advance();
        block_ = ahead_.entry(own_.p).block;
      }
    }
    commit_copies();
  }

  template <int WIDTH>
  DEVICE Rows<const Element, WIDTH> streamed(const Element* array) const {
    return own_.template streamed<WIDTH>(array, ahead_.head).from(block_ * STREAMED_ROWS);
  }

  template <int WIDTH>
  DEVICE void load_pair(u32 slot, const Element* held, const Element* other, int index) const {
    const int column = index * PANEL_COLUMNS;
    const bool in_row = WIDTH % PANEL_COLUMNS == 0 || column + own_chunk() * CHUNK_ELEMENTS < WIDTH;
    const auto cut = [&](Rows<const Element, WIDTH> rows) {
      return Rows<const Element, PANEL_COLUMNS>{rows.first + column, rows.stride, in_row ? rows.count : 0};
    };
    const Panel<RESIDENT_ROWS> first{slot};
    first.load(cut(own_.template held<WIDTH>(held)));
    Panel<STREAMED_ROWS>{first.end()}.load(cut(streamed<WIDTH>(other)));
  }

  DEVICE void load_mixed(MixedPanel panel, int index) const {
    constexpr int PASS_COLUMNS = ROWS_PER_PASS / STEP * PANEL_COLUMNS;
    const auto rows = streamed<MIXED_DIM>(operands_.mixed);
    const int row = index * STEP + u32(own_row()) % STEP;
    const int column = floor_div(own_row(), STEP) * PANEL_COLUMNS + own_chunk() * CHUNK_ELEMENTS;
    const u32 to = panel.at(own_row(), own_chunk());
#pragma unroll
    for (int pass = 0; pass * PASS_COLUMNS < MIXED_DIM; ++pass) {
      const bool in_row = (pass + 1) * PASS_COLUMNS <= MIXED_DIM || column < MIXED_DIM - pass * PASS_COLUMNS;
      copy_async<CHUNK_BYTES>(panel.moved(to, pass * ROWS_PER_PASS, 0), rows.row(row) + column + pass * PASS_COLUMNS,
                              in_row && row < rows.count);
    }
  }

  DEVICE void load_terms() const {
    const auto terms = own_.query_scalars(operands_.terms, ahead_.head).from(block_ * BLOCK_Q);
    TermsTile<BLOCK_Q>{shared_base() + BYTES}.load(terms.row(thread_index()), terms.count);
  }

  const Operands& operands_;
  const Own& own_;
  Warp warp_;
  int slot_ = 0;  // Of the panel that is awaited next.
  Walk ahead_;    // These three name the panel that is copied next.
  int block_, panel_ = 0;
};

// The warp's scores in the step at which `walk` stands.
DEVICE Patch patch_at(const Block& own, const Walk& walk, Warp warp) {
  const BlockEntry entry = HAS_BLOCK_MASK ? walk.entry(own.p).uniform() : walk.entry(own.p);
  return {own.scores(walk.head), own.first_row + warp.row(), entry.block * STREAMED_ROWS + warp.column(), entry.kind};
}
