// The second kernel of FlashAttention's backward pass with mma.sync: dK and dV.
//
// A CTA takes BLOCK_KV keys of one KV head and iterates over the queries that see them, BLOCK_Q at a time, for each
// query head of its GQA split. Its score matrices are transposed: rows are keys. A dV warp and a dK warp share each
// WARP_ROWS keys. A single warp could keep both gradients for only half as many keys, and would read twice as much
// shared memory for each MMA.
//
// A barrier starts each half of a step. The dK warp lags, so that one warp's elementwise work overlaps the other's
// GEMM.
//
//                first half of step n                     second half
//   dV warp      S = K Q(n)^T                             P = exp(S - lse), handed over;  dV += P dO(n)
//   dK warp      dS = P dP;  dK += dS Q(n - 1)            dP = V dO(n)^T - delta
//   copied       dO(n), lse, delta                        Q(n + 1), over Q(n - 1)
//
// With score options, the dV warp hands over P before dropout, times the slopes of the soft cap and the score_mod.
#include "attention/sm80/saved_stats.cuh"
#include "attention/sm80/score_tile.cuh"

struct Params {
  const Element *query, *key, *value, *d_out;
  const SavedStats* stats;  // The row statistics that backward_dq.cu saved.
  Element *d_key, *d_value;
  float *d_key_partials, *d_value_partials;  // These are written instead if there are several GQA splits.
  WorkParams work;
};

constexpr int WARP_PAIRS = THREADS / 64;
constexpr int WARP_ROWS = BLOCK_KV / WARP_PAIRS;
// Recomputes the warp's first row for the epilogue, because the main loop has no register to keep it in.
DEVICE int first_warp_row() { return u32(opaque(thread_index())) / 32 % WARP_PAIRS * WARP_ROWS; }

using KeyTile = LoadedTile<BLOCK_KV, HEAD_DIM>;
using ValueTile = LoadedTile<BLOCK_KV, VALUE_DIM>;
using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
using DOutTile = LoadedTile<BLOCK_Q, VALUE_DIM>;
using ScoreAccumulator = Accumulator<WARP_ROWS, BLOCK_Q>;
using ProbOperand = OperandA<WARP_ROWS, BLOCK_Q>;
using WarpScoreTile = ScoreTile<WARP_ROWS, BLOCK_Q, true>;

// The layout of shared memory, and one warp's view of it.
struct Shared {
  static constexpr int KEYS = 0;
  static constexpr int VALUES = KEYS + KeyTile::BYTES;
  static constexpr int QUERIES = VALUES + ValueTile::BYTES;
  static constexpr int D_OUT = QUERIES + 2 * QueryTile::BYTES;
  static constexpr int PROBS = D_OUT + DOutTile::BYTES;
  static constexpr int STATS = PROBS + WARP_PAIRS * ProbOperand::BYTES;
  static_assert(STATS + StatsTile<BLOCK_Q>::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

  u32 base;
  int warp_row;

  DEVICE KeyTile keys() const { return {base + KEYS}; }
  DEVICE ValueTile values() const { return {base + VALUES}; }
  DEVICE QueryTile queries(u32 step) const { return {base + QUERIES + step % 2 * QueryTile::BYTES}; }
  DEVICE DOutTile d_out() const { return {base + D_OUT}; }
  DEVICE u32 probs() const { return base + warp_row * (ProbOperand::BYTES / WARP_ROWS) + PROBS; }
  DEVICE StatsTile<BLOCK_Q> stats() const { return {base + STATS}; }
};

struct DvWarp {
  Accumulator<WARP_ROWS, ValueTile::COLUMNS> gradient{};
  ScoreAccumulator s;

  DEVICE void first_half(const Shared& shared, WarpScoreTile& score_tile, u32 step) {
    score_tile.load_bias();
    s = {};
    mma_transposed(s, shared.keys().unhoisted(step), shared.warp_row, shared.queries(step));
  }

  DEVICE void second_half(const Shared& shared, WarpScoreTile& score_tile, u32 step) {
    const ProbOperand probs = ProbOperand::of(
        score_tile.recompute_probs(s, [&](int, int c) { return shared.stats().of_column(c).row_stats(); }));
    if (!DS_FACTOR_IS_P) ProbOperand::of(s).to_shared(shared.probs());
    mma(gradient, probs, shared.d_out().unhoisted(step));
    if (DS_FACTOR_IS_P) probs.to_shared(shared.probs());
  }

  DEVICE void finish(const Shared&, u32) {}
};

struct DkWarp {
  Accumulator<WARP_ROWS, KeyTile::COLUMNS> gradient{};
  ScoreAccumulator d_probs{};  // dP - delta

  DEVICE void first_half(const Shared& shared, WarpScoreTile&, u32 step) {
    if (step > 0) finish(shared, step);
  }

  DEVICE void second_half(const Shared& shared, WarpScoreTile& score_tile, u32 step) {
    const auto minus_delta = [&](int c) { return shared.stats().of_column(c).minus_delta; };
    d_probs.for_each([&](float& x, int, int c) { x = HAS_DROPOUT ? 0 : minus_delta(c); });
    mma_transposed(d_probs, shared.values().unhoisted(step), shared.warp_row, shared.d_out().unhoisted(step));
    if (HAS_DROPOUT)
      d_probs.for_each([&](float& x, int r, int c) { x = score_tile.dropped(x, r, c) + minus_delta(c); });
  }

  // Adds the previous step's dS Q to dK. It reads P one k-step at a time, because all of P at once would spill.
  DEVICE void finish(const Shared& shared, u32 step) {
    using Slice = OperandA<WARP_ROWS, MMA_K>;
    const u32 lane = operand_b_lane(shared.queries(step - 1));
#pragma unroll
    for (int i = 0; i < ProbOperand::K_STEPS; ++i) {
      const Slice probs = Slice::from_shared(shared.probs() + i * Slice::BYTES);
      Accumulator<WARP_ROWS, MMA_K> d_scores;
      d_scores.for_each([&](float& x, int r, int c) { x = d_probs(r, i * MMA_K / 4 + c) * probs(r, c); });
      const Slice operand = Slice::of(d_scores);
#pragma unroll
      for (int column = 0; column < KeyTile::COLUMNS; column += MMA_K)
        mma_square<QueryTile>(gradient, column, operand, 0, lane, i * MMA_K, column / CHUNK_ELEMENTS);
    }
  }
};

// A `Reader` in half the registers. The planner ensures that the array has fewer than 2^32 chunks.
template <int WIDTH>
struct ChunkReader {
  const Element* array;
  u32 next, stride;  // Both count chunks.

  DEVICE ChunkReader(const Element* array, Rows<const Element, WIDTH> rows)
      : array(array),
        next(u64(rows.row(own_row()) - array) / CHUNK_ELEMENTS + own_chunk()),
        stride(u64(rows.stride) / CHUNK_ELEMENTS) {}

  DEVICE const Element* pointer() const { return array + u64(next) * CHUNK_ELEMENTS; }
  DEVICE void skip(int rows, int heads = 0) { next = opaque(next + rows * stride + heads * (WIDTH / CHUNK_ELEMENTS)); }
};

// A thread's read positions in what the CTA streams: Q, dO and the row statistics.
struct QueryReaders {
  ChunkReader<HEAD_DIM> queries;
  ChunkReader<VALUE_DIM> d_out;
  u32 stats;  // The index of the one query whose statistics this thread copies.

  static DEVICE QueryReaders of(const Params& p, const KeyBlock& own, int head, int query) {
    return {{p.query, own.streamed<HEAD_DIM>(p.query, head).from(query)},
            {p.d_out, own.streamed<VALUE_DIM>(p.d_out, head).from(query)},
            u32(own.query_scalars(p.stats, head).row(query + thread_index()) - p.stats)};
  }

  DEVICE void skip(const Params& p, int rows, int heads) {
    queries.skip(rows, heads);
    d_out.skip(rows, heads);
    stats += rows + heads * p.work.scores.mask.q_len;
  }
};

// Runs one warp through all of the CTA's steps. Rows past the last query are zeros, and so add nothing to a gradient.
template <typename Warp>
DEVICE void main_loop(Warp& warp, const Params& p, const Shared& shared) {
  const KeyBlock own = KeyBlock::own(p.work);
  BlockIterator iter = own.iterator();
  if (iter.done()) return;

  const auto rows_from = [&](int block) { return own.mask.q_len() - block * BLOCK_Q; };
  BlockEntry entry = iter.entry(p.work);
  QueryReaders readers = QueryReaders::of(p, own, iter.head, entry.block * BLOCK_Q);
  shared.keys().load(own.resident<HEAD_DIM>(p.key));
  shared.values().load(own.resident<VALUE_DIM>(p.value));
  shared.queries(0).load_next(readers.queries, rows_from(entry.block));
  await_tiles(shared.keys(), shared.values(), shared.queries(0));

  u32 step = 0;
  while (!iter.done()) {
    if (HAS_PREPASS) entry = entry.uniform();
    const int block = HAS_PREPASS ? entry.block : iter.index;
    WarpScoreTile score_tile(own.scores(iter.head), own.first_row + shared.warp_row, block * BLOCK_Q, entry.kind);
    shared.d_out().unhoisted(step).load_next(readers.d_out, rows_from(block));
    shared.stats().load(p.stats + readers.stats, rows_from(block));
    readers.stats += BLOCK_Q;
    const bool next_head = iter.advance();
    entry = iter.entry(p.work);
    warp.first_half(shared, score_tile, step);
    await_tiles(shared.d_out());

    ++step;
    if (next_head || HAS_PREPASS) readers.skip(p, (entry.block - block - 1) * BLOCK_Q, next_head);
    if (!iter.done()) shared.queries(step).load_next(readers.queries, rows_from(entry.block));
    warp.second_half(shared, score_tile, step);
    await_tiles(shared.queries(step));
  }
  warp.finish(shared, step);
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_sm80_backward_dkv(PARAMS(Params) p) {
  const int warp_index = warp_uniform(thread_index() / 32);
  const Shared shared{shared_base(), warp_index % WARP_PAIRS * WARP_ROWS};

  if (warp_index < WARP_PAIRS) {
    DvWarp warp;
    main_loop(warp, p, shared);
    KeyBlock::own(p.work).store<VALUE_DIM>(warp.gradient, first_warp_row(), p.d_value, p.d_value_partials);
  } else {
    DkWarp warp;
    main_loop(warp, p, shared);
    const KeyBlock done = KeyBlock::own(p.work);
    const float scale = HeadTerms::scale_of(p.work.scores, done.batch);
    warp.gradient.for_each([&](float& x, int, int) { x *= scale; });
    done.store<HEAD_DIM>(warp.gradient, first_warp_row(), p.d_key, p.d_key_partials);
  }
}
