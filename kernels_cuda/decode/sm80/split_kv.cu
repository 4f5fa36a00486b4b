// Split-KV decoding (flash-decoding) with mma.sync and cp.async: a few queries attend to a long KV cache.
//
// A CTA runs its group's splits (decode/split_kv_scheduler.cuh) for HEAD_WARPS KV heads, and for 16 ROW_WARPS of the
// rows that share each. Those rows are the queries times the heads of a GQA group. Each warp has one KV head, 16 rows
// and one of COLUMN_WARPS slices of the head dim, and keeps Q and its output accumulator in registers. The warps of a
// row add up their partial QK^T through shared memory, and then each runs the same online softmax.
//
// With IS_RAGGED, a CTA instead claims tiles of a ragged batch (decode/ragged/queues.cuh), each with its own heads.
//
// The CTA has KEY_WARPS such sets of warps, called partitions. Each partition takes its own WARP_KV keys of every
// block, and the first merges the others' results at the end of a split.
//
// All warps copy. Barriers: a step has the KvLoader's, and with several slices one more for summing QK^T.
//
// Constants: IS_RAGGED, HAS_TREE_MASK, KEY_WARPS, HEAD_WARPS, ROW_WARPS, COLUMN_WARPS, LANE_ROWS, and those of
// kv_loader.cuh, decode/epilogue.cuh and attention/scores.cuh.
#include "attention/scores.cuh"
#include "decode/epilogue.cuh"
#include "decode/ragged/tree_mask.cuh"
#include "decode/sm80/warp_mma.cuh"

struct Params {
  BatchedArray query, query_pe;  // [q_len, heads, head_dim]
  BatchedArray key_scales;       // float [kv_heads]
  KvCache cache;
  SplitKvScheduler scheduler;
  Results results;
  ScoreParams scores;
  FastDivmod ctas_per_group, row_tiles;
  RaggedQueues queues;  // With IS_RAGGED, these take the place of `scheduler` and `ctas_per_group`.
  TreeMask tree_mask;
};

constexpr int LANE_SCORES = LANE_ROWS * WARP_KV / 4;
constexpr int EXCHANGE_BYTES = COLUMN_WARPS > 1 ? THREADS * LANE_SCORES * sizeof(float) : 0;
static_assert(THREADS == 32 * KEY_WARPS * HEAD_WARPS * ROW_WARPS * COLUMN_WARPS, "every warp has one role");
constexpr int PARTITION_THREADS = THREADS / KEY_WARPS;   // These threads take the same keys.
constexpr int MERGE_PAIRS = OutSlice::ROW_SUMS / 2 + 1;  // Pairs of floats for each of a lane's rows.
constexpr int MERGE_BYTES = (THREADS - PARTITION_THREADS) * LANE_ROWS * MERGE_PAIRS * 2 * sizeof(float);
constexpr int MAINLOOP_BYTES = KvLoader::BYTES + EXCHANGE_BYTES;
static_assert(SHARED_BYTES == (MAINLOOP_BYTES > MERGE_BYTES ? MAINLOOP_BYTES : MERGE_BYTES),
              "the planner counts shared memory differently");

// These locate the lane's c-th key of a step: among the warp's keys, and for row r in a ScoreFragment.
DEVICE int key_of(int c) { return c / 2 * 8 + lane_index() % 4 * 2 + c % 2; }
constexpr int index_of(int r, int c) { return c / 2 * 4 + 2 * r + c % 2; }

// Adds up the partial QK^T of a row's slices. Each warp does so in the same order, so that all get the same bits.
DEVICE void sum_slices(ScoreFragment& s, int warp) {
  if constexpr (COLUMN_WARPS > 1) {
    using Float4 = Vector<float, 4>;
    const auto at = [](int warp, int vector) {
      return shared_base() + KvLoader::BYTES + ((vector * (THREADS / 32) + warp) * 32 + lane_index()) * sizeof(Float4);
    };
    const auto own = [&](int i) -> float& { return s[index_of(i % LANE_ROWS, i / LANE_ROWS)]; };
#pragma unroll
    for (int i = 0; i < LANE_SCORES; i += 4)
      store_shared(at(warp, i / 4), Float4{{own(i), own(i + 1), own(i + 2), own(i + 3)}});
    sync_block();
#pragma unroll
    for (int slice = 0; slice < COLUMN_WARPS; ++slice) {
#pragma unroll
      for (int i = 0; i < LANE_SCORES; i += 4) {
        const Float4 x = load_shared<Float4>(at(warp - warp % COLUMN_WARPS + slice, i / 4));
#pragma unroll
        for (int j = 0; j < 4; ++j) own(i + j) = slice ? own(i + j) + x.at[j] : x.at[j];
      }
    }
  }
}

// The queries that a CTA attends with, and their keys. `tile` is used only with IS_RAGGED.
struct Work {
  Split split;
  RaggedTile tile;

  // Returns how many queries have a result to write.
  DEVICE int queries(const Params& p) const { return IS_RAGGED ? split.q_len : p.scheduler.q_len; }
  DEVICE int query_row(const Params& p, int query, int head) const {
    return ((IS_RAGGED ? tile.first_row : 0) + query) * p.results.heads.value + head;
  }
  DEVICE RowWriter writer(const Params& p, int query, int head, SoftmaxStats stats) const {
    if constexpr (IS_RAGGED) return {p.results, tile.destination(query), head, stats};
    const bool is_final = split.count == 1;
    return {p.results, {split.batch, is_final ? split.batch : split.slot, is_final}, query_row(p, query, head), stats};
  }
};

// One of a lane's rows, and its online softmax over a split.
class Row {
  static constexpr int KEYS = WARP_KV / 4;

 public:
  const bool exists;  // A padding row stands in for the last real one, with a query of zeros.
  const int query, head;

  // `index` counts the rows that share the KV head.
  DEVICE Row(const Params& p, const Work& work, int kv_head, int index)
      : exists(index < work.queries(p) * p.results.heads_per_kv.value),
        query(min(floor_div(index, p.results.heads_per_kv), work.queries(p) - 1)),
        head(kv_head * p.results.heads_per_kv.value + remainder_of(index, p.results.heads_per_kv)),
        scores_(p.scores, {work.split.q_offset, 0, 0}, work.split.batch, head),
        seen_(scores_.mask.keys_seen_by({query, query + 1})) {
    seen_.end = exists && query < work.split.q_len ? min(seen_.end, work.split.keys.end) : 0;
    if constexpr (HAS_BIAS) bias_matrix_ = scores_.bias();
    if constexpr (HAS_MASK) keep_matrix_ = head_matrix_of<u8>(p.scores.keep, work.split.batch, head);
  }

  // Starts to load the bias and the masks for the step that begins at `first_key`.
  DEVICE void prepare(const Params& p, const Work& work, int first_key) {
#pragma unroll
    for (int c = 0; c < KEYS; ++c) {
      if constexpr (HAS_BIAS) bias_[c] = bias_matrix_.at(query, first_key + key_of(c));
      if constexpr (HAS_MASK) keep_[c] = keep_matrix_.at(query, first_key + key_of(c));
    }
    if constexpr (HAS_TREE_MASK) off_branch_ = hidden_by_tree<WARP_KV>(p.tree_mask, work.tile, query, first_key);
  }

  // Returns whether the row's range or the tree mask hides any of the warp's keys of a step.
  DEVICE bool misses_keys(int first_key) const {
    return (HAS_LEFT_BOUND && first_key < seen_.begin) | (first_key + WARP_KV > seen_.end) |
           (HAS_TREE_MASK && off_branch_);
  }

  // Turns the raw scores of the lane's row r into probabilities, and rescales `out` if the row max rises. Returns a bit
  // for each score that the mask or the bias hides, by its index in the ScoreFragment.
  template <typename IsPresent>
  DEVICE u32 softmax_step(ScoreFragment& s, int r, int first_key, bool is_partial, IsPresent is_present,
                          float key_scale, OutSlice& out) {
#pragma unroll
    for (int c = 0; c < KEYS; ++c) {
      float& x = s[index_of(r, c)];
      x = scores_.transform(x * key_scale, HAS_BIAS ? to_float(bias_[c]) : 0.f, query, first_key + key_of(c));
    }
    u32 masked = 0;
    if (is_partial) {
#pragma unroll
      for (int c = 0; c < KEYS; ++c) {
        const int key = first_key + key_of(c);
        const bool is_masked = (HAS_MASK && !keep_[c]) | (HAS_BIAS && to_float(bias_[c]) == minus_infinity());
        masked |= u32(is_masked) << index_of(r, c);
        const bool is_seen = (!HAS_LEFT_BOUND || key >= seen_.begin) & (key < seen_.end) & !is_masked & is_present(c) &
                             !(HAS_TREE_MASK && off_branch_ >> c & 1);
        s[index_of(r, c)] = is_seen ? s[index_of(r, c)] : minus_infinity();
      }
    }
    float largest = minus_infinity();
#pragma unroll
    for (int c = 0; c < KEYS; ++c) largest = fmaxf(largest, s[index_of(r, c)]);
    if (any_in_warp(largest > row_max_)) {
      const float new_max = fmaxf(row_max_, quad_max(largest)), rescale = exp_diff(row_max_, new_max);
      row_max_ = new_max;
      sum_ *= rescale;
      out.scale_row(r, rescale);
    }
#pragma unroll
    for (int c = 0; c < KEYS; ++c) {
      float& x = s[index_of(r, c)];
      x = exp_diff(x, row_max_);
      sum_ += x;
    }
    return masked;
  }

  // Stores the lane's row r in shared memory, for the same lane of the first partition.
  DEVICE void store_for_merge(int r, OutSlice& out) const {
    store_shared(merge_address(thread_index(), r, 0), Pair{{row_max_, sum_}});
#pragma unroll
    for (int i = 0; i < OutSlice::ROW_SUMS; i += 2)
      store_shared(merge_address(thread_index(), r, 1 + i / 2), Pair{{out.sum(r, i), out.sum(r, i + 1)}});
  }

  // Merges in the row r that `thread` of another partition has stored.
  DEVICE void merge_from(int thread, int r, OutSlice& out) {
    const Pair other = load_shared<Pair>(merge_address(thread, r, 0));
    const float new_max = fmaxf(row_max_, other.at[0]);
    const float own_rescale = exp_diff(row_max_, new_max), other_rescale = exp_diff(other.at[0], new_max);
    row_max_ = new_max;
    sum_ = fmaf(other.at[1], other_rescale, sum_ * own_rescale);
#pragma unroll
    for (int i = 0; i < OutSlice::ROW_SUMS; i += 2) {
      const Pair sums = load_shared<Pair>(merge_address(thread, r, 1 + i / 2));
#pragma unroll
      for (int j = 0; j < 2; ++j) out.sum(r, i + j) = fmaf(sums.at[j], other_rescale, out.sum(r, i + j) * own_rescale);
    }
  }

  DEVICE SoftmaxStats stats() const {
    const float sum = quad_sum(sum_);
    return {sum == 0               ? minus_infinity()
            : HAS_UNBOUNDED_SCORES ? row_max_
                                   : row_max_ * (scores_.p.unit_log2 * LN_2),
            sum};
  }

 private:
  using Pair = Vector<float, 2>;

  // Subtracting before scaling is right for scores of any size, and costs little beside reading the KV cache.
  DEVICE float exp_diff(float value, float row_max) const { return fast_exp2((value - row_max) * scores_.p.unit_log2); }

  static DEVICE u32 merge_address(int thread, int r, int pair) {
    return shared_base() +
           ((r * MERGE_PAIRS + pair) * (THREADS - PARTITION_THREADS) + thread - PARTITION_THREADS) * sizeof(Pair);
  }

  const Scores scores_;
  Span seen_;
  float row_max_ = NO_MAX;
  float sum_ = 0;  // The sum covers only the lane's own keys.
  HeadMatrix<Bias> bias_matrix_;
  HeadMatrix<u8> keep_matrix_;
  Bias bias_[KEYS];
  u8 keep_[KEYS];
  u32 off_branch_;  // A bit for each of the lane's keys that the tree mask hides.
};

// Merges all partitions' results into the first, through the shared memory that the loader has finished with.
DEVICE void merge_partitions(Row (&rows)[2], OutSlice& out, int partition) {
  if constexpr (KEY_WARPS > 1) {
    sync_block();
    if (partition > 0) {
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) rows[r].store_for_merge(r, out);
    }
    sync_block();
    if (partition > 0) return;
#pragma unroll 1
    for (int thread = thread_index() + PARTITION_THREADS; thread < THREADS; thread += PARTITION_THREADS) {
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) rows[r].merge_from(thread, r, out);
    }
  }
}

// Runs one split for the heads and rows that `cta_in_group` stands for. `when_loading` is called once the first copies
// have started.
template <typename Callback>
DEVICE void attend(const Params& p, const Work& work, int warp, int cta_in_group, Callback when_loading) {
  const Split& split = work.split;
  const int slice = u32(warp) % COLUMN_WARPS, own_head = u32(warp) / (COLUMN_WARPS * ROW_WARPS) % HEAD_WARPS;
  const int partition = KEY_WARPS > 1 ? floor_div(warp, PARTITION_THREADS / 32) : 0, own_keys = partition * WARP_KV;
  const int first_kv_head = floor_div(cta_in_group, p.row_tiles) * HEAD_WARPS, kv_head = first_kv_head + own_head;
  const int warp_row_tile = remainder_of(cta_in_group, p.row_tiles) * ROW_WARPS + u32(warp) / COLUMN_WARPS % ROW_WARPS;
  const u32 token_slice = own_head * COLUMN_WARPS + slice;  // The index of the warp's slice among those of a token.
  const int first_row = 16 * warp_row_tile + lane_index() / 4;
  Row rows[2] = {{p, work, kv_head, first_row}, {p, work, kv_head, first_row + 8}};
  const float key_scale = p.key_scales.data ? batch_slice_of<float>(p.key_scales, split.batch)[kv_head] : 1.f;

  // The loads of Q are issued first, or they would arrive behind a whole ring of keys.
  QuerySlice<KeyTile, HEAD_DIM> query;
  QuerySlice<RotaryTile, ROTARY_DIM> query_pe;
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    const i64 row = work.query_row(p, rows[r].query, rows[r].head);
    query.load(r, batch_slice_of<Element>(p.query, split.batch) + row * HEAD_DIM, slice * KeyTile::SLICE_COLUMNS,
               rows[r].exists);
    query_pe.load(r, batch_slice_of<Element>(p.query_pe, split.batch) + row * ROTARY_DIM,
                  slice * RotaryTile::SLICE_COLUMNS, rows[r].exists);
  }
  const KvLoader loader(shared_base(), p.cache, split.batch, first_kv_head, split.keys);
  when_loading();
  // A ragged tile may leave whole warps without rows. They only copy, unless they must meet the others at a barrier.
  const bool only_copies = IS_RAGGED && ROW_WARPS > 1 && COLUMN_WARPS == 1 && !any_in_warp(rows[0].exists);

  OutSlice out;
  for (int step = 0, key = split.keys.begin; key < split.keys.end; ++step, key += BLOCK_KV) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) rows[r].prepare(p, work, key + own_keys);
    const Stage stage = loader.await(step);
    if (only_copies) continue;
    ScoreFragment s = {};
    query.multiply(s, stage.key().starting_at(own_keys), token_slice * KeyTile::SLICE_BYTES);
    query_pe.multiply(s, stage.key_pe().starting_at(own_keys), token_slice * RotaryTile::SLICE_BYTES);
    sum_slices(s, warp);
    const auto is_present = [&](int c) { return loader.is_present(step, own_keys + key_of(c & ~1), c % 2); };
    // Only tiles of many rows are bound by arithmetic, and gain from asking whether a step needs a mask at all.
    bool is_partial = true;
    if constexpr (IS_RAGGED && ROW_WARPS > 1) {
      const int pair = own_keys + 2 * lane_index() % WARP_KV;
      is_partial = any_in_warp(rows[0].misses_keys(key + own_keys) | rows[1].misses_keys(key + own_keys) |
                               !loader.is_present(step, pair, 0) | !loader.is_present(step, pair, 1));
    }
    ScoreFragment probs = {};
    u32 masked = 0;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      masked |= rows[r].softmax_step(s, r, key + own_keys, is_partial, is_present, key_scale, out);
#pragma unroll
      for (int c = 0; c < WARP_KV / 4; ++c) probs[index_of(r, c)] = s[index_of(r, c)];
    }
    // The tensor cores multiply a masked key's value by zero, which would let NaN and infinity through.
    const ValueTile values = stage.value().starting_at(own_keys);
    const u32 first_byte = token_slice * ValueTile::SLICE_BYTES;
    if ((HAS_MASK || HAS_BIAS) && any_in_warp(masked) && !OutSlice::is_finite(values, first_byte)) {
      out.add_unmasked(probs, masked, values, first_byte);
    } else {
      out.add(probs, values, first_byte);
    }
  }
  merge_partitions(rows, out, partition);

#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    const SoftmaxStats stats = rows[r].stats();
    if (rows[r].exists && partition == 0) {
      const RowWriter writer = work.writer(p, rows[r].query, rows[r].head, stats);
      const int first = slice * ValueTile::SLICE_COLUMNS + lane_index() % 4 * OutSlice::RUN;
      if (first == 0) writer.write_stats();
      writer.write_columns<OutSlice::RUNS, OutSlice::RUN>(first, 4 * OutSlice::RUN,
                                                          [&](int run, auto& x) { out.get(r, run, x); });
    }
  }
  sync_block();
}

DEVICE void run_splits(const Params& p, int warp) {
  const int cta_group = floor_div(block_index(), p.ctas_per_group),
            cta_in_group = remainder_of(block_index(), p.ctas_per_group);
  SplitIterator splits(p.scheduler, cta_group);
  bool must_write_task = cta_in_group == 0 && thread_index() == 0;
  if (must_write_task && !splits.has_next()) write_combine_task(p.results, cta_group, {});
  sync_warp();

  while (splits.has_next()) {
    const Work work = {splits.next()};
    attend(p, work, warp, cta_in_group, [&] {
      if (must_write_task) write_combine_task(p.results, cta_group, work.split);
      must_write_task = false;
      sync_warp();
    });
  }
}

DEVICE void run_ragged_tiles(const Params& p, int warp) {
  // The ticket passes through the loader's shared memory, which is free between tiles.
  const auto draw = [](u32* counter) {
    if (thread_index() == 0) store_shared(shared_base(), fetch_increment(counter));
    sync_block();
    const int ticket = load_shared<int>(shared_base());
    sync_block();
    return ticket;
  };
  for (TileClaims claims(p.queues); claims.has_tile(draw); claims.advance(draw)) {
    const RaggedTile tile = claims.tile();
    attend(p, {{tile.batch, tile.q_offset, tile.tokens, tile.keys}, tile}, warp, tile.head_tile, [] {});
  }
}

KERNEL(THREADS, 1) jaxattn_decode_sm80_split_kv(PARAMS(Params) p) {
  const int warp = warp_uniform(thread_index() / 32);
  if constexpr (IS_RAGGED) {
    run_ragged_tiles(p, warp);
  } else {
    run_splits(p, warp);
  }
}
