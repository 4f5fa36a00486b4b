// Computes the gradient of a bias or, with IS_SCALE_GRADIENT, of a traced scale. It runs after the backward pass of
// either family.
//
// A CTA owns BLOCK_Q by BLOCK_KV sums, and a warp 16 rows of them. Its addends are the blocks of scores to which those
// elements of the operand are broadcast: other sequences and heads, and other queries or keys where the operand has
// only one. For each addend it recomputes S and dP, and adds dS in a fixed order. A long run of addends is split over
// several CTAs. XLA does the remaining sums, across the splits and across a block's rows or columns.
//
// Q, K, dO and V pass through two stages, in SLICES slices of their head dims. One stage fills while the other is
// multiplied, and there is one CTA barrier for each slice.
//
// Constants: HEAD_DIM, VALUE_DIM, SLICES, HEAD_SLICE, VALUE_SLICE, BLOCK_Q, BLOCK_KV, IS_SCALE_GRADIENT, Sum, and those
// of scores.cuh and arch/sm80/tile.cuh.
#include "arch/sm80/mma.cuh"
#include "arch/sm80/narrow_tile.cuh"
#include "attention/scores.cuh"
#include "ptx/scatter.cuh"

// An axis of the scores: the result has `kept` indices along it, and each is the sum over `summed` of the scores'.
struct Axis {
  u32 kept, summed;
};

struct Params {
  const Element *query, *key, *value, *d_out;
  const float *lse, *lse_lo, *deltas;  // [batch, heads, q_len]
  const int* batch_order;              // [batch.kept, batch.summed]: batch indices. If null, they count up from 0.
  Sum* sums;                           // [splits, batch.kept, heads.kept, rows, columns]
  ScoreParams scores;
  BlockKindParams kinds;
  Axis batch, heads, q_blocks, kv_blocks;
  u32 splits;
  int rows, columns, kv_heads, heads_per_kv;
};

constexpr int SCORES = BLOCK_KV / 2;
using ScoreAccumulator = Accumulator<16, BLOCK_KV>;
static_assert(THREADS == 2 * BLOCK_Q);

// A block of scores, named by its first query and key.
struct Addend {
  int batch, head, kv_head, query, key;
  BlockKind kind;
};

// Takes a linear index apart into mixed-radix digits, lowest first.
struct Digits {
  u32 rest;

  DEVICE int next(u32 base) {
    const u32 digit = rest % base;
    rest /= base;
    return digit;
  }
};

// The operands of one GEMM in shared memory: a tile by query and a tile by key, SLICE of their DIM columns at a time.
template <int DIM, int SLICE>
struct GemmTiles {
  using QueryTile = NarrowTile<BLOCK_Q, SLICE>;
  using KeyTile = NarrowTile<BLOCK_KV, SLICE>;
  static constexpr int BYTES = QueryTile::BYTES + KeyTile::BYTES;

  QueryTile queries;
  KeyTile keys;

  DEVICE explicit GemmTiles(u32 address) : queries{address}, keys{queries.end()} {}

  DEVICE void load(const Params& p, const Element* by_query, const Element* by_key, Addend addend, int slice) const {
    const Mask mask = Mask::of(p.scores.mask, addend.batch);
    const auto query_rows = interleaved_rows<DIM>(by_query, addend.batch, mask.p.q_len, addend.head, p.scores.heads);
    const auto key_rows = interleaved_rows<DIM>(by_key, addend.batch, mask.p.kv_len, addend.kv_head, p.kv_heads);
    queries.load(query_rows.up_to(mask.q_len()).from(addend.query), slice * SLICE);
    keys.load(key_rows.up_to(mask.kv_len()).from(addend.key), slice * SLICE);
  }
  DEVICE void multiply(ScoreAccumulator& sum, int warp_row) const { mma_transposed(sum, queries, warp_row, keys); }
};

// One slice of Q, K, dO and V.
struct Stage {
  using QkTiles = GemmTiles<HEAD_DIM, HEAD_SLICE>;
  using DpTiles = GemmTiles<VALUE_DIM, VALUE_SLICE>;
  static constexpr int BYTES = QkTiles::BYTES + DpTiles::BYTES;
  static_assert(2 * BYTES == SHARED_BYTES, "the planner counts shared memory differently");

  QkTiles qk;
  DpTiles dp;

  DEVICE explicit Stage(u32 step) : qk(shared_base() + step % 2 * BYTES), dp(qk.keys.end()) {}

  DEVICE void load(const Params& p, Addend addend, int slice) const {
    qk.load(p, p.query, p.key, addend, slice);
    dp.load(p, p.d_out, p.value, addend, slice);
  }
  DEVICE void await() const { await_tiles(qk.queries, qk.keys, dp.queries, dp.keys); }
};

// The CTA's place in the result, with queries and keys counted in blocks.
struct Place {
  int batch, head, query, key, split;

  DEVICE explicit Place(const Params& p) {
    Digits place{opaque(block_index())};
    key = place.next(p.kv_blocks.kept);
    query = place.next(p.q_blocks.kept);
    head = place.next(p.heads.kept);
    batch = place.next(p.batch.kept);
    split = place.rest;
  }
};

// Iterates over the addends of this CTA's split, and skips the empty blocks. Each lane looks at one addend, so the
// divisions and the wait for a block's kind come once in 32 addends.
class Addends {
 public:
  DEVICE explicit Addends(const Params& p) : p_(p) {}

  // Returns the next addend, or one of no kind if there is none.
  DEVICE Addend next() {
    const u32 count = p_.batch.summed * p_.heads.summed * p_.q_blocks.summed * p_.kv_blocks.summed;
    while (!waiting_) {
      if (u64(looked_at_) * p_.splits >= count) return {};
      own_ = look_at(looked_at_ + lane_index(), count);
      looked_at_ += 32;
      waiting_ = warp_votes(own_.kind.bits);
    }
    const int distance = lane_index() ^ count_ones((waiting_ - 1) & ~waiting_);
    waiting_ &= waiting_ - 1;
    const auto fetch = [&](auto x) { return shuffle_xor(x, distance); };
    return {fetch(own_.batch), fetch(own_.head), fetch(own_.kv_head),
            fetch(own_.query), fetch(own_.key),  {fetch(own_.kind.bits)}};
  }

 private:
  DEVICE Addend look_at(u32 number, u32 count) const {
    const Place first(p_);
    const u32 index = number * p_.splits + first.split;
    if (index >= count) return {};
    Digits place{index};
    Addend addend = {};
    addend.key = (first.key + place.next(p_.kv_blocks.summed)) * BLOCK_KV;
    addend.query = (first.query + place.next(p_.q_blocks.summed)) * BLOCK_Q;
    addend.head = first.head + place.next(p_.heads.summed);
    addend.kv_head = floor_div(addend.head, p_.heads_per_kv);
    addend.batch = first.batch * p_.batch.summed + place.rest;
    if (p_.batch_order) addend.batch = load_constant(p_.batch_order + addend.batch);
    const Span keys = Mask::of(p_.scores.mask, addend.batch).keys_seen_by({addend.query, addend.query + BLOCK_Q});
    if (max(keys.begin, addend.key) < min(keys.end, addend.key + BLOCK_KV))
      addend.kind = block_kind_at(p_.kinds, addend.batch, addend.head, addend.query / BLOCK_Q, addend.key / BLOCK_KV);
    return addend;
  }

  const Params& p_;
  Addend own_;
  u32 looked_at_ = 0;
  u32 waiting_ = 0;  // One bit for each lane whose addend is not empty and has yet to be returned.
};

DEVICE RowStats load_row_stats(const Params& p, Addend addend, int query) {
  const int q_len = p.scores.mask.q_len;
  const i64 at = (i64(addend.batch) * p.scores.heads + addend.head) * q_len + min(query, q_len - 1);
  const float lse = query < q_len ? p.lse[at] : minus_infinity();
  return RowStats::of(lse, HAS_UNBOUNDED_SCORES ? p.lse_lo[at] : 0.f, p.deltas[at], HAS_UNBOUNDED_SCORES);
}

DEVICE void add_ds(float (&sums)[SCORES], const Scores& scores, const RowStats (&stats)[2], BlockKind kind,
                   FragmentOrigin<false> origin, BiasFragment<SCORES, false>& bias, const float (&qk)[SCORES],
                   const float (&dp)[SCORES]) {
  float factors[SCORES], unused[SCORES];
#pragma unroll
  for (int i = 0; i < SCORES; ++i) factors[i] = qk[i];
  scores.recompute_probs<IS_SCALE_GRADIENT>(factors, unused, bias, origin, kind,
                                            [&](int i) { return stats[i / 2 % 2]; });
#pragma unroll
  for (int i = 0; i < SCORES; ++i) {
    const float ds = factors[i] * (scores.dropped(dp[i], origin.query(i), origin.key(i)) - stats[i / 2 % 2].delta);
    const bool is_visible = factors[i] != 0.f && !(HAS_BIAS && bias.at(i) == minus_infinity());
    if (is_visible) sums[i] += IS_SCALE_GRADIENT ? ds * qk[i] : ds;  // Otherwise dS may be NaN.
  }
}

// Stores two neighbouring sums, or as many as the `room` columns left in the row take.
template <typename T>
DEVICE void store_pair(T* to, float first, float second, int room, bool aligned) {
  if constexpr (is_same<T, float>) {
    if (room > 0) to[0] = first;
    if (room > 1) to[1] = second;
  } else {
    const u32 pair = pack<T>(first, second);
    if (room > 0 && aligned) *reinterpret_cast<u32*>(to) = pair;
    if (room > 0 && !aligned) to[0] = {u16(pair)};
    if (room > 1 && !aligned) to[1] = {u16(pair >> 16)};
  }
}

DEVICE void store(const Params& p, int warp_row, const float (&sums)[SCORES]) {
  const Place first(p);
  const FragmentOrigin<false> origin{first.query * BLOCK_Q + warp_row, first.key * BLOCK_KV};
  Sum* matrix =
      p.sums + ((i64(first.split) * p.batch.kept + first.batch) * p.heads.kept + first.head) * p.rows * p.columns;
#pragma unroll
  for (int i = 0; i < SCORES; i += 2) {
    const int row = origin.row(i), column = origin.column(i), room = row < p.rows ? p.columns - column : 0;
    store_pair(matrix + i64(row) * p.columns + column, sums[i], sums[i + 1], room, p.columns % 2 == 0);
  }
}

KERNEL(THREADS, 1) jaxattn_attention_score_gradient(PARAMS(Params) p) {
  const int warp_row = warp_uniform(thread_index() / 32) * 16;
  float sums[SCORES] = {};
  Addends addends(p);
  Addend next = addends.next();
  if (next.kind.bits) Stage(0).load(p, next, 0);
  for (u32 step = 0; next.kind.bits;) {
    const Addend addend = next;
    const Scores scores(p.scores, addend.batch, addend.head);
    const FragmentOrigin<false> origin{addend.query + warp_row, addend.key};
    BiasFragment<SCORES, false> bias;
    scores.load_bias(bias, origin);
    const RowStats stats[2] = {load_row_stats(p, addend, origin.row(0)), load_row_stats(p, addend, origin.row(2))};
    next = addends.next();

    ScoreAccumulator qk{}, dp{};
#pragma unroll 1
    for (int slice = 0; slice < SLICES; ++slice) {
      const Stage stage(step++);
      stage.await();
      const bool is_last = slice + 1 == SLICES;
      if (!is_last || next.kind.bits) Stage(step).load(p, is_last ? next : addend, is_last ? 0 : slice + 1);
      stage.qk.multiply(qk, warp_row);
      stage.dp.multiply(dp, warp_row);
    }
    add_ds(sums, scores, stats, addend.kind, origin, bias, qk.at[0], dp.at[0]);
  }
  store(p, warp_row, sums);
}
