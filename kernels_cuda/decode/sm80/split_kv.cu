// Attention of a few queries to long caches, with mma.sync and cp.async.
//
// A block takes its worker's pieces (decode/split_kv_scheduler.cuh) for HEAD_WARPS key/value heads, and for 16
// ROW_WARPS of the rows that share each: those are the queries times the heads of a group. Each warp has one head, 16
// rows and one of COLUMN_WARPS slices of the columns, and keeps its queries and sums in registers. The warps of a row
// add up their products through shared memory, and then each does the same softmax. A block has KEY_WARPS such teams of
// warps. Each takes its share of a step's keys, and the first joins their sums at the end of a piece.
//
// All warps copy. A step has the CacheStream's barrier, and with several slices one more for their products.
#include "attention/scores.cuh"
#include "decode/epilogue.cuh"
#include "decode/sm80/warp_mma.cuh"

struct Params {
  BatchedArray query, query_pe;  // [q_len, heads, width]
  BatchedArray key_scales;       // float [kv_heads]
  Caches caches;
  Division division;
  Results results;
  ScoreParams scores;
  FastDivmod blocks_per_worker, row_tiles;
};

constexpr int LANE_PRODUCTS = LANE_ROWS * WARP_KV / 4;
constexpr int EXCHANGE_BYTES = COLUMN_WARPS > 1 ? THREADS * LANE_PRODUCTS * sizeof(float) : 0;
static_assert(THREADS == 32 * KEY_WARPS * HEAD_WARPS * ROW_WARPS * COLUMN_WARPS, "every warp has one role");
constexpr int TEAM_THREADS = THREADS / KEY_WARPS;         // Those that take the same keys.
constexpr int HANDED_PAIRS = OutSlice::ROW_SUMS / 2 + 1;  // Of floats, for each of a lane's rows.
constexpr int HANDED_BYTES = (THREADS - TEAM_THREADS) * LANE_ROWS * HANDED_PAIRS * 2 * sizeof(float);
constexpr int STREAMING_BYTES = CacheStream::BYTES + EXCHANGE_BYTES;
static_assert(SHARED_BYTES == (STREAMING_BYTES > HANDED_BYTES ? STREAMING_BYTES : HANDED_BYTES),
              "the planner counts shared memory differently");

// Where the lane's c-th key of a step lies, in the step and for row r in Products.
DEVICE int key_of(int c) { return c / 2 * 8 + lane_index() % 4 * 2 + c % 2; }
constexpr int index_of(int r, int c) { return c / 2 * 4 + 2 * r + c % 2; }

// Adds up the products of a row's slices. Each warp does so in the same order, so that all get the same bits.
DEVICE void sum_slices(Products& s, int warp) {
  if constexpr (COLUMN_WARPS > 1) {
    using Four = Vector<float, 4>;
    const auto at = [](int warp, int four) {
      return shared_base() + CacheStream::BYTES + ((four * (THREADS / 32) + warp) * 32 + lane_index()) * sizeof(Four);
    };
    const auto own = [&](int i) -> float& { return s[index_of(i % LANE_ROWS, i / LANE_ROWS)]; };
#pragma unroll
    for (int i = 0; i < LANE_PRODUCTS; i += 4)
      store_shared(at(warp, i / 4), Four{{own(i), own(i + 1), own(i + 2), own(i + 3)}});
    sync_block();
#pragma unroll
    for (int slice = 0; slice < COLUMN_WARPS; ++slice) {
#pragma unroll
      for (int i = 0; i < LANE_PRODUCTS; i += 4) {
        const Four x = load_shared<Four>(at(warp - warp % COLUMN_WARPS + slice, i / 4));
#pragma unroll
        for (int j = 0; j < 4; ++j) own(i + j) = slice ? own(i + j) + x.at[j] : x.at[j];
      }
    }
  }
}

// One of a lane's rows, and its running softmax over a piece.
class Row {
  static constexpr int KEYS = WARP_KV / 4;

 public:
  const bool exists;  // Otherwise it stands in for the last row that does, with a query of zeros.
  const int query, head;

  // `index` counts the rows that share the key/value head.
  DEVICE Row(const Params& p, const Piece& piece, int kv_head, int index)
      : exists(index < p.division.q_len * p.results.heads_per_kv.value),
        query(min(floor_div(index, p.results.heads_per_kv), p.division.q_len - 1)),
        head(kv_head * p.results.heads_per_kv.value + remainder_of(index, p.results.heads_per_kv)),
        scores_(p.scores, {piece.q_offset, 0, 0}, piece.item, head),
        seen_(scores_.mask.keys_seen_by({query, query + 1})) {
    seen_.end = exists ? min(seen_.end, piece.keys.end) : 0;
    if constexpr (HAS_BIAS) bias_plane_ = scores_.bias();
    if constexpr (HAS_MASK) keep_plane_ = head_matrix_of<u8>(p.scores.keep, piece.item, head);
  }

  // Starts the loads for the step that begins at `first_key`.
  DEVICE void prepare(int first_key) {
#pragma unroll
    for (int c = 0; c < KEYS; ++c) {
      if constexpr (HAS_BIAS) bias_[c] = bias_plane_.at(query, first_key + key_of(c));
      if constexpr (HAS_MASK) keep_[c] = keep_plane_.at(query, first_key + key_of(c));
    }
  }

  // Turns the products of the lane's row r into weights, and keeps its sums of values relative to the same reference.
  // Returns a bit for each product that the mask or the bias hides, by its place in Products.
  template <typename IsPresent>
  DEVICE u32 weigh(Products& s, int r, int first_key, IsPresent is_present, float key_scale, OutSlice& out) {
    u32 masked = 0;
    float largest = minus_infinity();
#pragma unroll
    for (int c = 0; c < KEYS; ++c) {
      const int key = first_key + key_of(c);
      const bool is_masked = (HAS_MASK && !keep_[c]) | (HAS_BIAS && to_float(bias_[c]) == minus_infinity());
      masked |= u32(is_masked) << index_of(r, c);
      const bool is_seen = (!HAS_LEFT_EDGE || key >= seen_.begin) & (key < seen_.end) & !is_masked & is_present(c);
      float& x = s[index_of(r, c)];
      const float value = scores_.value(x * key_scale, HAS_BIAS ? to_float(bias_[c]) : 0.f, query, key);
      x = is_seen ? value : minus_infinity();
      largest = fmaxf(largest, x);
    }
    if (any_in_warp(largest > reference_)) {
      const float raised = fmaxf(reference_, quad_max(largest)), decay = weight(reference_, raised);
      reference_ = raised;
      sum_ *= decay;
      out.scale_row(r, decay);
    }
#pragma unroll
    for (int c = 0; c < KEYS; ++c) {
      float& x = s[index_of(r, c)];
      x = weight(x, reference_);
      sum_ += x;
    }
    return masked;
  }

  // Leaves the lane's row r for the same lane of the first team.
  DEVICE void hand_over(int r, OutSlice& out) const {
    store_shared(handed_at(thread_index(), r, 0), Pair{{reference_, sum_}});
#pragma unroll
    for (int i = 0; i < OutSlice::ROW_SUMS; i += 2)
      store_shared(handed_at(thread_index(), r, 1 + i / 2), Pair{{out.sum(r, i), out.sum(r, i + 1)}});
  }

  DEVICE void take_over(int thread, int r, OutSlice& out) {
    const Pair other = load_shared<Pair>(handed_at(thread, r, 0));
    const float raised = fmaxf(reference_, other.at[0]);
    const float own_share = weight(reference_, raised), share = weight(other.at[0], raised);
    reference_ = raised;
    sum_ = fmaf(other.at[1], share, sum_ * own_share);
#pragma unroll
    for (int i = 0; i < OutSlice::ROW_SUMS; i += 2) {
      const Pair sums = load_shared<Pair>(handed_at(thread, r, 1 + i / 2));
#pragma unroll
      for (int j = 0; j < 2; ++j) out.sum(r, i + j) = fmaf(sums.at[j], share, out.sum(r, i + j) * own_share);
    }
  }

  DEVICE Totals totals() const {
    const float sum = quad_sum(sum_);
    return {sum == 0               ? minus_infinity()
            : HAS_UNBOUNDED_SCORES ? reference_
                                   : reference_ * (scores_.p.unit_log2 * LN_2),
            sum};
  }

 private:
  using Pair = Vector<float, 2>;

  // Subtracting first is right for values of any size, and costs little beside reading the caches.
  DEVICE float weight(float value, float reference) const {
    return fast_exp2((value - reference) * scores_.p.unit_log2);
  }

  static DEVICE u32 handed_at(int thread, int r, int pair) {
    return shared_base() +
           ((r * HANDED_PAIRS + pair) * (THREADS - TEAM_THREADS) + thread - TEAM_THREADS) * sizeof(Pair);
  }

  const Scores scores_;
  Span seen_;
  float reference_ = NO_MAX;  // The largest value so far.
  float sum_ = 0;             // Of the lane's own keys.
  HeadMatrix<Bias> bias_plane_;
  HeadMatrix<u8> keep_plane_;
  Bias bias_[KEYS];
  u8 keep_[KEYS];
};

// Gives the first team the sums over all keys, by way of the memory that the stream is done with.
DEVICE void join_teams(Row (&rows)[2], OutSlice& out, int team) {
  if constexpr (KEY_WARPS > 1) {
    sync_block();
    if (team > 0) {
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) rows[r].hand_over(r, out);
    }
    sync_block();
    if (team > 0) return;
#pragma unroll 1
    for (int thread = thread_index() + TEAM_THREADS; thread < THREADS; thread += TEAM_THREADS) {
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) rows[r].take_over(thread, r, out);
    }
  }
}

KERNEL(THREADS, 1) jaxattn_decode_sm80_split_kv(PARAMS(Params) p) {
  const int worker = floor_div(block_index(), p.blocks_per_worker),
            part = remainder_of(block_index(), p.blocks_per_worker);
  const int warp = warp_uniform(thread_index() / 32);
  const int slice = u32(warp) % COLUMN_WARPS, own_head = u32(warp) / (COLUMN_WARPS * ROW_WARPS) % HEAD_WARPS;
  const int team = KEY_WARPS > 1 ? floor_div(warp, TEAM_THREADS / 32) : 0, own_keys = team * WARP_KV;
  const int first_kv_head = floor_div(part, p.row_tiles) * HEAD_WARPS, kv_head = first_kv_head + own_head;
  const int band = remainder_of(part, p.row_tiles) * ROW_WARPS + u32(warp) / COLUMN_WARPS % ROW_WARPS;
  const u32 slot = own_head * COLUMN_WARPS + slice;  // Of the warp's slice, among those of a token.

  Pieces pieces(p.division, worker);
  bool owes_duty = part == 0 && thread_index() == 0;
  if (owes_duty && !pieces.remain()) write_duty(p.results, worker, {});
  sync_warp();

  while (pieces.remain()) {
    const Piece piece = pieces.next();
    const int first_row = 16 * band + lane_index() / 4;
    Row rows[2] = {{p, piece, kv_head, first_row}, {p, piece, kv_head, first_row + 8}};
    const float key_scale = p.key_scales.data ? batch_slice_of<float>(p.key_scales, piece.item)[kv_head] : 1.f;

    // The queries are asked for first, or they would arrive behind a whole ring of keys.
    QuerySlice<KeyTile, HEAD_DIM> query;
    QuerySlice<RotaryTile, ROTARY_DIM> query_pe;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const i64 row = rows[r].query * p.results.heads.value + rows[r].head;
      query.load(r, batch_slice_of<Element>(p.query, piece.item) + row * HEAD_DIM, slice * KeyTile::SLICE_COLUMNS,
                 rows[r].exists);
      query_pe.load(r, batch_slice_of<Element>(p.query_pe, piece.item) + row * ROTARY_DIM,
                    slice * RotaryTile::SLICE_COLUMNS, rows[r].exists);
    }
    const CacheStream stream(shared_base(), p.caches, piece.item, first_kv_head, piece.keys);
    if (owes_duty) write_duty(p.results, worker, piece);
    owes_duty = false;
    sync_warp();

    OutSlice out;
    for (int step = 0, key = piece.keys.begin; key < piece.keys.end; ++step, key += BLOCK_KV) {
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) rows[r].prepare(key + own_keys);
      const Stage stage = stream.await(step);
      Products s = {};
      query.multiply(s, stage.key().starting_at(own_keys), slot * KeyTile::SLICE_BYTES);
      query_pe.multiply(s, stage.key_pe().starting_at(own_keys), slot * RotaryTile::SLICE_BYTES);
      sum_slices(s, warp);
      const auto is_present = [&](int c) { return stream.is_present(step, own_keys + key_of(c & ~1), c % 2); };
      Products weights = {};
      u32 masked = 0;
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        masked |= rows[r].weigh(s, r, key + own_keys, is_present, key_scale, out);
#pragma unroll
        for (int c = 0; c < WARP_KV / 4; ++c) weights[index_of(r, c)] = s[index_of(r, c)];
      }
      // The tensor cores multiply a masked key's value by zero, which would let NaN and infinity through.
      const ValueTile values = stage.value().starting_at(own_keys);
      const u32 first_byte = slot * ValueTile::SLICE_BYTES;
      if ((HAS_MASK || HAS_BIAS) && any_in_warp(masked) && !OutSlice::is_finite(values, first_byte)) {
        out.add_unmasked(weights, masked, values, first_byte);
      } else {
        out.add(weights, values, first_byte);
      }
    }
    join_teams(rows, out, team);

#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const Totals totals = rows[r].totals();
      if (rows[r].exists && team == 0) {
        const RowWriter writer(p.results, piece, rows[r].query * p.results.heads.value + rows[r].head, totals);
        const int first = slice * ValueTile::SLICE_COLUMNS + lane_index() % 4 * OutSlice::RUN;
        if (first == 0) writer.write_totals();
        writer.write_columns<OutSlice::RUNS, OutSlice::RUN>(first, 4 * OutSlice::RUN,
                                                            [&](int run, auto& x) { out.get(r, run, x); });
      }
    }
    sync_block();
  }
}
