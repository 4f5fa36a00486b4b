// The whole backward pass for many short sequences; run.cuh says how the work is divided.
//
// A barrier starts each half of a sequence. Nothing is computed twice, and no sum but dBias's leaves the CTA.
//
//   first half    a warp has 16 queries    delta;  S, P, dP and dS;  dQ = dS K;  P and dS go to shared memory
//   second half   a warp has 16 keys       dV = P^T dO;  dK = dS^T Q;  the next sequence is copied
//
// The second half does not read K and V, so only Q and dO have two stages. With SUMS_BIAS_GRADIENT, each thread adds
// up its elements of dS over the run, in registers. XLA then sums the runs.
#include "attention/sm80/saved_stats.cuh"
#include "attention/sm80_short/run.cuh"

struct Params {
  const Element *query, *key, *value, *d_out;
  Element *d_query, *d_key, *d_value;
  float *d_key_partials, *d_value_partials;  // With GQA these are written instead, by each query head.
  float* d_bias_partials;                    // [runs, groups, heads, q_len, kv_len]
  StatsParams stats;
  WorkParams work;
  RunParams run;
};

using DOutTile = NarrowTile<BLOCK_Q, VALUE_DIM>;
using PairTile = Tile<BLOCK_Q, BLOCK_KV>;

// The layout of shared memory, with the stage of Q and dO that one sequence uses.
struct Shared {
  static constexpr int STAGE_BYTES = QueryTile::BYTES + DOutTile::BYTES;
  static_assert(2 * STAGE_BYTES + KeyTile::BYTES + ValueTile::BYTES + 2 * PairTile::BYTES == SHARED_BYTES,
                "the planner counts shared memory differently");

  QueryTile q;
  DOutTile d_out;
  KeyTile k;
  ValueTile v;
  PairTile probs, d_scores;

  DEVICE explicit Shared(u32 step)
      : q{shared_base() + step % 2 * STAGE_BYTES},
        d_out{q.end()},
        k{shared_base() + 2 * STAGE_BYTES},
        v{k.end()},
        probs{v.end()},
        d_scores{probs.end()} {}
};

// What the statistics of a lane's row need from global memory. It is loaded into registers half a sequence ahead.
class SavedRow {
  static constexpr int CHUNKS = VALUE_DIM / CHUNK_ELEMENTS, LANE_CHUNKS = ceil_div(CHUNKS, 4);

 public:
  DEVICE void load(const StatsParams& p, const QueryBlock& own, int row) {
    const auto out = own.rows<VALUE_DIM>(p.out);
    row = min(row, out.count - 1);
    lse_ = load_constant(own.scalars(p.lse).row(row));
    lse_lo_ = HAS_UNBOUNDED_SCORES ? load_constant(own.scalars(p.lse_lo).row(row)) : 0;
    d_lse_ = p.d_lse ? load_constant(own.scalars(p.d_lse).row(row)) : 0;
    for_own_chunks(
        [&](int i, int chunk) { out_[i] = load_constant(reinterpret_cast<const Chunk*>(out.row(row)) + chunk); });
  }

  // The four lanes of a quad call this together.
  DEVICE RowStats stats(const StatsParams& p, const QueryBlock& own, DOutTile d_out, int row) const {
    float sum = 0;
    for_own_chunks([&](int i, int chunk) {
      const Chunk own_d_out = load_shared<Chunk>(d_out.at(row, chunk));
#pragma unroll
      for (int e = 0; e < CHUNK_ELEMENTS; ++e) sum = fmaf(element_of(own_d_out.at, e), element_of(out_[i].at, e), sum);
    });
    const float lse = row < own.mask.q_len() ? lse_ : minus_infinity();
    const RowStats stats = RowStats::of(lse, lse_lo_, quad_sum(sum) - d_lse_, HAS_UNBOUNDED_SCORES);
    const auto deltas = own.scalars(p.deltas);
    if (p.deltas && lane_column() == 0 && row < deltas.count) *deltas.row(row) = stats.delta;
    return stats;
  }

 private:
  template <typename Fn>
  static DEVICE void for_own_chunks(Fn fn) {
#pragma unroll
    for (int i = 0; i < LANE_CHUNKS; ++i) {
      if (const int chunk = 4 * i + lane_column() / 2; CHUNKS % 4 == 0 || chunk < CHUNKS) fn(i, chunk);
    }
  }

  Chunk out_[LANE_CHUNKS];
  float lse_, lse_lo_, d_lse_;
};

class Warp {
 public:
  DEVICE explicit Warp(const Params& p) : p_(p), row_(warp_uniform(thread_index() / 32) * 16) {}

  DEVICE void load(const Shared& shared, const QueryBlock& own) {
    shared.q.load(own.resident<HEAD_DIM>(p_.query));
    shared.k.load(own.streamed<HEAD_DIM>(p_.key));
    shared.v.load(own.streamed<VALUE_DIM>(p_.value));
    shared.d_out.load(own.resident<VALUE_DIM>(p_.d_out));
#pragma unroll
    for (int r = 0; r < 2; ++r) saved_[r].load(p_.stats, own, row_ + lane_row() + 8 * r);
  }

  DEVICE void first_half(const Shared& shared, const QueryBlock& own, const Scores& scores) {
    if (!has_rows<BLOCK_Q>()) return;
    RowStats stats[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) stats[r] = saved_[r].stats(p_.stats, own, shared.d_out, row_ + lane_row() + 8 * r);

    Accumulator<16, QueryTile::COLUMNS> d_query{};
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) {
      StepScoreTile score_tile = score_tile_of(scores, row_, step);
      StepScores factors{}, d_scores{};
      mma_transposed(factors, shared.q, row_, shared.k.rows<KEY_STEP>(step * KEY_STEP));
      const StepScores probs = score_tile.recompute_probs(factors, [&](int r, int) { return stats[r]; });
      OperandA<16, KEY_STEP>::of(probs).store(shared.probs, row_, step * KEY_STEP);
      mma_transposed(d_scores, shared.d_out, row_, shared.v.rows<KEY_STEP>(step * KEY_STEP));
      d_scores.for_each([&](float& x, int r, int c) {
        x = score_tile.dropped(x, r, c) - stats[r].delta;
        // dBias needs P without the slope and before dropout. At a hidden pair, x may be NaN.
        static_assert(!(SUMS_BIAS_GRADIENT && HAS_SLOPE && HAS_DROPOUT), "neither array would hold P");
        const float prob = HAS_SLOPE ? probs(r, c) : factors(r, c);
        if (SUMS_BIAS_GRADIENT && prob != 0.f) d_bias_[step](r, c) = fmaf(prob, x, d_bias_[step](r, c));
        x *= factors(r, c);
      });
      const auto operand = OperandA<16, KEY_STEP>::of(d_scores);
      operand.store(shared.d_scores, row_, step * KEY_STEP);
      mma(d_query, operand, shared.k.rows<KEY_STEP>(step * KEY_STEP));
    }
    scale(d_query, own);
    check_each_for_repair(p_.work.scores.repair_flag, d_query);
    d_query.store(own.rows<HEAD_DIM>(p_.d_query).from(row_));
  }

  DEVICE void second_half(const Shared& shared, const QueryBlock& own) const {
    if (!has_rows<BLOCK_KV>()) return;
    const KeyBlock keys = {own, own.head};
    Accumulator<16, ValueTile::COLUMNS> d_value{};
    transposed_mma(d_value, shared.probs, row_, shared.d_out);
    keys.store<VALUE_DIM>(d_value, row_, p_.d_value, p_.d_value_partials);
    Accumulator<16, KeyTile::COLUMNS> d_key{};
    transposed_mma(d_key, shared.d_scores, row_, shared.q);
    scale(d_key, own);
    keys.store<HEAD_DIM>(d_key, row_, p_.d_key, p_.d_key_partials);
  }

  DEVICE void store_bias_gradient() {
    if (!SUMS_BIAS_GRADIENT || !has_rows<BLOCK_Q>()) return;
    // These are computed anew, because the main loop has no registers to keep them in.
    const int row = floor_div(opaque(thread_index()), 32) * 16;
    const Run run(p_.work, p_.run);
    const QueryBlock first = run.sequence();
    const int q_len = p_.work.scores.mask.q_len, kv_len = p_.work.scores.mask.kv_len;
    float* const matrix = p_.d_bias_partials + run.index() * q_len * kv_len;
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) {
      const FragmentOrigin<false> origin = {row, step * KEY_STEP};
      BiasFragment<KEY_STEP / 2, false> bias;
      first.scores(first.head).load_bias(bias, origin);
      bias.arrange();
      d_bias_[step].for_each([&](float sum, int r, int c) {
        const int i = StepScores::index(r, c), query = origin.query(i), key = origin.key(i);
        // A bias of minus infinity hides its pair, even from a score that is NaN.
        if (query < q_len && key < kv_len) matrix[query * kv_len + key] = bias.at(i) == minus_infinity() ? 0.f : sum;
      });
    }
  }

 private:
  // There are as many warps as the queries or the keys need, whichever are more.
  template <int ROWS>
  DEVICE bool has_rows() const {
    return 2 * ROWS == THREADS || row_ < ROWS;
  }

  template <typename Gradient>
  DEVICE void scale(Gradient& gradient, const QueryBlock& own) const {
    const float scale = HeadTerms::scale_of(p_.work.scores, own.batch);
    gradient.for_each([&](float& x, int, int) { x *= scale; });
  }

  const Params& p_;
  const int row_;  // The warp's first query in the first half, and its first key in the second.
  SavedRow saved_[2];
  StepScores d_bias_[KEY_STEPS] = {};
};

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_sm80_short_backward(PARAMS(Params) p) {
  Run run(p.work, p.run);
  Warp warp(p);
  warp.load(Shared(0), run.sequence());
  for (u32 done = 0; !run.done(); ++done) {
    const QueryBlock own = run.sequence();
    const Scores scores = own.scores(own.head);
    const Shared shared(done);
    await_tiles(shared.q, shared.k, shared.v, shared.d_out);
    warp.first_half(shared, own, scores);
    sync_block();
    run.advance();
    if (!run.done()) warp.load(Shared(done + 1), run.sequence());
    warp.second_half(shared, own);
  }
  warp.store_bias_gradient();
}
