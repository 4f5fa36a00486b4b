// Adds a warp's tile of dS to the gradients of the elements that the score_mod has read.
//
// The generated constants.cuh describes each read; see `captured_gradient_code` in jaxattn/_mods/emit.py. A pair adds
// dS times the read's slope to the element at the read's index. Atomics are too slow to take every pair, so where the
// index is the same along a row, a column or a diagonal of the scores, the warp first sums along those lines in a fixed
// order.
//
// Lanes exchange addends through a strip of shared memory that is the warp's own. It has a row for each lane_row().
//
// Constants: READS, for_each_read, INDEXES_BY_SCORE, and those of gemms.cuh.
#pragma once

#include "attention/captured/exact_sums.cuh"
#include "attention/captured/gemms.cuh"

struct GradientParams {
  ExactSums sums;
  i64 firsts[16];  // For each captured array, the index among the sums of its first element. It may lie outside them.
};

class ReadSums {
  static constexpr int LANE_ROWS = ScoreAccumulator::LANE_ROWS, LANE_COLUMNS = ScoreAccumulator::LANE_COLUMNS;
  static_assert(WARP_ROWS <= 32 && BLOCK_KV % 32 == 0, "a lane holds one row's or one diagonal's sum between steps");
  // An odd multiple of 8 floats between the strip's rows avoids bank conflicts.
  static constexpr int STRIP_STRIDE = (BLOCK_KV + WARP_ROWS - 8) | 8, STRIP_FLOATS = 8 * STRIP_STRIDE;

 public:
  // A warp's shared memory. With INDEXES_BY_SCORE, a second strip holds the scores.
  static constexpr int BYTES = (1 + INDEXES_BY_SCORE) * STRIP_FLOATS * sizeof(float);

  DEVICE ReadSums(const GradientParams& p, const Scores& scores, int batch, int first_query, u32 strip)
      : p_(p), scores_(scores), batch_(batch), first_query_(first_query), strip_(strip) {}

  // `ds` is the gradient by the final scores, and must be 0 for hidden pairs. `qk` holds the raw scores. `continues`
  // says that the next call will be for the keys that follow these; if not, nothing is held back.
  DEVICE void add(const ScoreAccumulator& ds, const ScoreAccumulator& qk, int first_key, bool continues) {
    const auto score = [&](int r, int c) {
      float unused;
      return scores_.capped(qk(r, c), unused);
    };
    for_each_read([&](auto read) {
      using Read = decltype(read);
      const auto addend = [&](int r, int c) {
        const int query = first_query_ + lane_row() + 8 * r, key = first_key + lane_column() + (c / 2 * 8 + c % 2);
        const float slope = read.slope(scores_, score(r, c), scores_.batch_index(), scores_.head_index(),
                                       scores_.q_pos(query), scores_.kv_pos(key));
        return Read::HAS_CONSTANT_SLOPE || ds(r, c) != 0.f ? ds(r, c) * slope : 0.f;  // A hidden slope may be NaN.
      };
      if constexpr (Read::SAME_IN_ROW) {
        add_rows(read, addend, continues);
      } else if constexpr (Read::SAME_IN_COLUMN) {
        add_lines<false>(read, addend, first_key, continues);
      } else if constexpr (Read::SAME_ON_DIAGONAL) {
        add_lines<true>(read, addend, first_key, continues);
      } else {
        add_pairs(read, addend, score, first_key);
      }
    });
  }

 private:
  // Lane t of a quad keeps the sum of the quad's row t.
  template <typename Read, typename Addend>
  DEVICE void add_rows(Read read, Addend addend, bool continues) {
    float& held = held_[Read::NUMBER];
    const int own = lane_index() % 4;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      float sum = addend(r, 0);
#pragma unroll
      for (int c = 1; c < LANE_COLUMNS; ++c) sum += addend(r, c);
      sum = quad_sum(sum);
      if (r == own) held += sum;
    }
    if (continues) return;
    scatter(read, held, first_query_ + lane_row() + 8 * own, 0);
    held = 0.f;
  }

  // Sums along columns, or along diagonals. Line u is the one through column u of the tile's last row.
  //
  // A lane first adds up its own elements that share a line: those 8 rows apart, and for diagonals 8 columns too. Then
  // each lane gathers a line from the strip's 8 rows. The diagonals that leave the tile through its right side go on in
  // the next step, so their sums are held back.
  template <bool IS_DIAGONAL, typename Read, typename Addend>
  DEVICE void add_lines(Read read, Addend addend, int first_key, bool continues) {
    constexpr int WIDTH = BLOCK_KV + (IS_DIAGONAL ? WARP_ROWS - 8 : 0);
    sync_warp();
#pragma unroll
    for (int x = 0; x < WIDTH; x += 8) {
      Vector<float, 2> sums = {{-0.f, -0.f}};  // Adding to minus zero changes nothing, so the compiler leaves it out.
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        const int c = (x - (IS_DIAGONAL ? 8 * (LANE_ROWS - 1 - r) : 0)) / 4;
        if (c < 0 || c >= LANE_COLUMNS) continue;
        sums.at[0] += addend(r, c);
        sums.at[1] += addend(r, c + 1);
      }
      store_shared(strip_at(lane_row(), lane_column() + x), sums);
    }
    sync_warp();
    float& held = held_[Read::NUMBER];
#pragma unroll
    for (int first = 0; first < WIDTH; first += 32) {
      const int line = first + lane_index();
      float sum = IS_DIAGONAL && first == 0 ? held : -0.f;
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        const int x = line - (IS_DIAGONAL ? 7 - row : 0);
        if ((first > 0 || x >= 0) && (first + 32 <= WIDTH || x < WIDTH)) sum += load_shared<float>(strip_at(row, x));
      }
      if (first == BLOCK_KV) held = continues ? sum : 0.f;
      if (first < BLOCK_KV || !continues) scatter(read, sum, first_query_ + WARP_ROWS - 1, first_key + line);
    }
  }

  // Scatters every pair by itself. Going through the strip allows a loop, and gives neighbouring keys to the lanes.
  template <typename Read, typename Addend, typename Score>
  DEVICE void add_pairs(Read read, Addend addend, Score score, int first_key) const {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      sync_warp();
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; c += 2) {
        const u32 to = strip_at(lane_row(), lane_column() + 4 * c);
        store_shared(to, Vector<float, 2>{{addend(r, c), addend(r, c + 1)}});
        if (INDEXES_BY_SCORE) store_shared(to + 4 * STRIP_FLOATS, Vector<float, 2>{{score(r, c), score(r, c + 1)}});
      }
      sync_warp();
#pragma unroll 1
      for (int first = 0; first < 8 * BLOCK_KV; first += 32) {
        const int row = first / BLOCK_KV, column = first % BLOCK_KV + lane_index();
        const u32 from = strip_at(row, column);
        scatter(read, load_shared<float>(from), first_query_ + 8 * r + row, first_key + column,
                INDEXES_BY_SCORE ? load_shared<float>(from + 4 * STRIP_FLOATS) : 0.f);
      }
    }
  }

  // Adds each lane's `x` to the element that is read for its pair. All lanes take part.
  template <typename Read>
  DEVICE void scatter(Read read, float x, int query, int key, float score = 0.f) const {
    const auto index = read.index(scores_, score, scores_.batch_index(), scores_.head_index(), scores_.q_pos(query),
                                  scores_.kv_pos(key));
    // Atomics on one address run one after another, so where neighbours share an element, lanes first pool their sums.
    if (any_in_warp(shuffle_xor(index, 1) == index)) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const float other = shuffle_xor(x, distance);
        if (shuffle_xor(index, distance) == index) x = lane_index() & distance ? 0.f : x + other;
      }
    }
    const BatchedArray& array = scores_.p.captured[Read::SLOT];
    const bool is_batched = CAPTURED_PER_BATCH >> Read::SLOT & 1;
    const i64 slice = is_batched ? batch_slice_of<u8>(array, batch_) - static_cast<const u8*>(array.data) : 0;
    add_exactly(p_.sums, p_.firsts[Read::SLOT] + slice + index, x);
  }

  DEVICE u32 strip_at(int row, int column) const { return strip_ + 4 * (row * STRIP_STRIDE + column); }

  const GradientParams& p_;
  const Scores& scores_;
  int batch_, first_query_;
  u32 strip_;
  float held_[READS] = {};
};
