// Adds a warp's tile of dS to the gradients of the elements that the score_mod has read.
//
// The generated constants.cuh describes each read; see `captured_gradient_code` in jaxattn/_mods/emit.py. A pair adds
// dS times the read's slope to the element at the read's index. Atomics are too slow to take every pair, so where the
// index is the same along a row, a column or a diagonal of the scores, the warp first sums along those lines in a fixed
// order.
//
// Lanes exchange addends through a strip of shared memory that is the warp's own. It has a row for each quad.
//
// Constants: READS, INDEXES_BY_SCORE, and those of attention/scores.cuh.
#pragma once

#include "attention/captured/exact_sums.cuh"
#include "attention/scores.cuh"

// The generated constants.cuh defines this unless READS is 0.
template <typename Fn>
void for_each_read(Fn fn);

// One step of a warp that keeps its rows of the scores and walks along the columns.
struct SumStep {
  const CapturedSums& p;
  const Scores& scores;
  int batch, row, column;  // The tile's first row and column.
  u32 strip;
  bool goes_right;  // Whether the walk is towards later columns.
  bool continues;   // Whether the next step is the neighbouring tile of the same head. If not, nothing is held back.
};

// The tile is ROWS by COLUMNS, in fragments of 16 rows (fragment.cuh). Its rows are queries, or keys if TRANSPOSED. A
// lane's element (r, c) lies 8 r rows below its first, and in the c-th of its columns.
template <int ROWS, int COLUMNS, bool TRANSPOSED>
class ReadSums {
  static constexpr int LANE_ROWS = ROWS / 8, LANE_COLUMNS = COLUMNS / 4;
  static_assert(ROWS <= 32 && COLUMNS % 32 == 0, "a lane holds one row's or one diagonal's sum between steps");
  // An odd multiple of 8 floats between the strip's rows avoids bank conflicts.
  static constexpr int STRIP_STRIDE = (COLUMNS + ROWS - 8) | 8;
  // Loads may reach this many floats before the first row and after the last.
  static constexpr int MARGIN = 32, STRIP_BYTES = (8 * STRIP_STRIDE + 2 * MARGIN) * sizeof(float);

 public:
  // A warp's shared memory. With INDEXES_BY_SCORE, a second strip holds the scores.
  static constexpr int BYTES = (1 + INDEXES_BY_SCORE) * STRIP_BYTES;

  // `ds(r, c)` is the gradient by a final score, and must be 0 for a hidden pair. `score(r, c)` is what the score_mod
  // was given.
  template <typename Ds, typename Score>
  DEVICE void add(const SumStep& step, Ds ds, Score score) {
    if constexpr (READS > 0) {
      for_each_read([&](auto read) {
        using Read = decltype(read);
        const auto addend = [&](int r, int c) {
          const int row = step.row + quad() + 8 * r, column = step.column + quad_column() + (c / 2 * 8 + c % 2);
          const float slope = read.slope(step.scores, score(r, c), step.scores.batch_index(), step.scores.head_index(),
                                         q_pos(step, row, column), kv_pos(step, row, column));
          return Read::HAS_CONSTANT_SLOPE || ds(r, c) != 0.f ? ds(r, c) * slope : 0.f;  // A hidden slope may be NaN.
        };
        if constexpr (TRANSPOSED ? Read::SAME_IN_COLUMN : Read::SAME_IN_ROW) {
          add_rows(step, read, addend);
        } else if constexpr (TRANSPOSED ? Read::SAME_IN_ROW : Read::SAME_IN_COLUMN) {
          add_lines<false>(step, read, addend);
        } else if constexpr (Read::SAME_ON_DIAGONAL) {
          add_lines<true>(step, read, addend);
        } else {
          add_pairs(step, read, addend, score);
        }
      });
    }
  }

 private:
  // The sum along a line of the scores, and one pair on that line.
  struct Line {
    float sum;
    int row, column;
    float score = 0.f;
  };

  // Lane t of a quad keeps the sum of the quad's row t.
  template <typename Read, typename Addend>
  DEVICE void add_rows(const SumStep& step, Read read, Addend addend) {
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
    if (step.continues) return;
    scatter(step, read, {Line{held, step.row + quad() + 8 * own, 0}});
    held = 0.f;
  }

  // Sums along columns, or along diagonals. Line u is the one through column u of the tile's last row.
  //
  // A lane first adds up its own elements that share a line: those 8 rows apart, and for diagonals 8 columns too. Then
  // it gathers every 32nd line from the strip's 8 rows. A tile shares its first 32 diagonals with the tile to its left
  // and its last 32 with the one to its right, so one of those sets is held back for the next step.
  template <bool IS_DIAGONAL, typename Read, typename Addend>
  DEVICE void add_lines(const SumStep& step, Read read, Addend addend) {
    constexpr int WIDTH = COLUMNS + (IS_DIAGONAL ? ROWS - 8 : 0), SETS = COLUMNS / 32;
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
      store_shared(strip_at(step, quad(), quad_column() + x), sums);
    }
    sync_warp();
    const auto gather = [&](int set) {
      float sum = -0.f;
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        const int x = 32 * set + lane_index() - (IS_DIAGONAL ? 7 - row : 0);
        const float addend = load_shared<float>(strip_at(step, row, x));  // Loads under a condition would not overlap.
        if ((set > 0 || x >= 0) && (set < SETS || x < WIDTH)) sum += addend;
      }
      return Line{sum, step.row + ROWS - 1, step.column + 32 * set + lane_index()};
    };
    Line lines[SETS];
#pragma unroll
    for (int set = 0; set < SETS; ++set) lines[set] = gather(set);
    if constexpr (IS_DIAGONAL) {
      float& held = held_[Read::NUMBER];
      const Line first = lines[0], last = gather(SETS), ahead = step.goes_right ? last : first;
      lines[0] = step.goes_right ? first : last;
      lines[0].sum += held;
      held = step.continues ? ahead.sum : 0.f;
      if (!step.continues) scatter(step, read, {ahead});
    }
    scatter(step, read, lines);
  }

  // Scatters every pair by itself. Going through the strip allows a loop, and gives neighbouring columns to the lanes.
  template <typename Read, typename Addend, typename Score>
  static DEVICE void add_pairs(const SumStep& step, Read read, Addend addend, Score score) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      sync_warp();
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; c += 2) {
        const u32 to = strip_at(step, quad(), quad_column() + 4 * c);
        store_shared(to, Vector<float, 2>{{addend(r, c), addend(r, c + 1)}});
        if (INDEXES_BY_SCORE) store_shared(to + STRIP_BYTES, Vector<float, 2>{{score(r, c), score(r, c + 1)}});
      }
      sync_warp();
#pragma unroll 1
      for (int first = 0; first < 8 * COLUMNS; first += 32) {
        const int row = first / COLUMNS, column = first % COLUMNS + lane_index();
        const u32 from = strip_at(step, row, column);
        const float given = INDEXES_BY_SCORE ? load_shared<float>(from + STRIP_BYTES) : 0.f;
        scatter(step, read, {Line{load_shared<float>(from), step.row + 8 * r + row, step.column + column, given}});
      }
    }
  }

  // Adds each of a lane's sums to the element that is read on its line. All lanes take part.
  template <typename Read, int N>
  static DEVICE void scatter(const SumStep& step, Read read, const Line (&lines)[N]) {
    const auto index_of = [&](Line line) {
      return read.index(step.scores, line.score, step.scores.batch_index(), step.scores.head_index(),
                        q_pos(step, line.row, line.column), kv_pos(step, line.row, line.column));
    };
    decltype(index_of({})) indices[N];
    float x[N];
    bool is_shared = false;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      indices[n] = index_of(lines[n]);
      x[n] = lines[n].sum;
      is_shared |= shuffle_xor(indices[n], 1) == indices[n];
    }
    // Atomics on one address run one after another, so where neighbours share an element, lanes first pool their sums.
    if (any_in_warp(is_shared)) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
          const float other = shuffle_xor(x[n], distance);
          if (shuffle_xor(indices[n], distance) == indices[n]) x[n] = lane_index() & distance ? 0.f : x[n] + other;
        }
      }
    }
    const BatchedArray& array = step.scores.p.captured[Read::SLOT];
    const bool is_batched = CAPTURED_PER_BATCH >> Read::SLOT & 1;
    const i64 slice = is_batched ? batch_slice_of<u8>(array, step.batch) - static_cast<const u8*>(array.data) : 0;
    ExactAddend addends[N];
#pragma unroll
    for (int n = 0; n < N; ++n)
      addends[n] = ExactAddend::of(step.p.sums, step.p.firsts[Read::SLOT] + slice + indices[n], x[n]);
#pragma unroll
    for (int n = 0; n < N; ++n) addends[n].add_to(step.p.sums);
    sync_warp();  // The lanes have diverged, and barriers and MMAs need them together.
  }

  static DEVICE int quad() { return floor_div(lane_index(), 4); }
  static DEVICE int quad_column() { return u32(lane_index()) % 4 * 2; }
  static DEVICE u32 strip_at(const SumStep& step, int row, int x) {
    return step.strip + 4 * (MARGIN + row * STRIP_STRIDE + x);
  }
  static DEVICE int q_pos(const SumStep& step, int row, int column) {
    return step.scores.q_pos(TRANSPOSED ? column : row);
  }
  static DEVICE int kv_pos(const SumStep& step, int row, int column) {
    return step.scores.kv_pos(TRANSPOSED ? row : column);
  }

  float held_[READS > 0 ? READS : 1] = {};
};
