// The gradient of a bias or, with OF_SCALE, of a traced scale. It follows the backward pass of either family.
//
// A block owns BLOCK_Q by BLOCK_KV sums, and a warp 16 rows of them. Its terms are the blocks of scores that share
// those elements of the operand: other batch items and heads, and other queries or keys where the operand has only one.
// For each term it makes S and dP again, and adds dS in a fixed order. Sums across a block, and across the parts into
// which a long run of terms is cut, are left to the host.
//
// Q and K, then dO and V, pass through a pair of buffers each, a slice of their width at a time. One pair fills while
// the other is multiplied. There is one block barrier for each slice.
//
// Constants: HEAD_DIM, VALUE_DIM, HEAD_SLICE, VALUE_SLICE, BLOCK_Q, BLOCK_KV, OF_SCALE, Sum, and those of scores.cuh
// and arch/sm80/tile.cuh.
#include "arch/sm80/mma.cuh"
#include "attention/scores.cuh"

// How many places an axis has: `kept` of them in the result, each the sum of `summed`.
struct Axis {
  u32 kept, summed;
};

struct Params {
  const Element *query, *key, *value, *d_out;
  const float *lse, *lse_lo, *deltas;  // [batch, heads, q_len]
  const int* members;                  // [batch.kept, batch.summed]; if null, they count up from 0.
  Sum* sums;                           // [parts, batch.kept, heads.kept, rows, columns]
  ScoreParams scores;
  BlockKindParams kinds;
  Axis batch, heads, q_blocks, kv_blocks;
  u32 parts;
  int rows, columns, heads_per_kv;
};

constexpr int SCORES = BLOCK_KV / 2;
using Products = Accumulator<16, BLOCK_KV>;
static_assert(THREADS == 2 * BLOCK_Q);

struct Term {
  int batch, head, query, key;
};

// The digits of a number, lowest first.
struct Digits {
  u32 rest;

  DEVICE int next(u32 base) {
    const u32 digit = rest % base;
    rest /= base;
    return digit;
  }
};

// A pair of buffers: rows of queries and rows of keys, SLICE of their WIDTH columns at a time.
template <int WIDTH, int SLICE>
struct Pair {
  static constexpr int SLICES = ceil_div(WIDTH, SLICE);
  using QueryTile = LoadedTile<BLOCK_Q, SLICE>;
  using KeyTile = LoadedTile<BLOCK_KV, SLICE>;
  static constexpr int BYTES = QueryTile::BYTES + KeyTile::BYTES;

  const Params& p;
  const Element *by_query, *by_key;
  u32 address;

  DEVICE void load(Term term, const Mask& mask, int slice) const {
    const MaskParams& sizes = p.scores.mask;
    const int kv_heads = floor_div(p.scores.heads, p.heads_per_kv), kv_head = floor_div(term.head, p.heads_per_kv);
    const auto queries = head_rows<WIDTH>(by_query, term.batch, sizes.q_len, term.head, p.scores.heads);
    const auto keys = head_rows<WIDTH>(by_key, term.batch, sizes.kv_len, kv_head, kv_heads);
    load_slice<BLOCK_Q>(query_tile(), queries.from(term.query), mask.q_len() - term.query, slice);
    load_slice<BLOCK_KV>(key_tile(), keys.from(term.key), mask.kv_len() - term.key, slice);
  }
  DEVICE void await() const { await_tiles(query_tile(), key_tile()); }
  DEVICE void multiply(Products& sum, int warp_row) const { mma_transposed(sum, query_tile(), warp_row, key_tile()); }

 private:
  DEVICE QueryTile query_tile() const { return {address}; }
  DEVICE KeyTile key_tile() const { return {query_tile().end()}; }

  // Zeros follow the last row and the last column.
  template <int ROWS, typename TileType>
  static DEVICE void load_slice(TileType tile, Rows<const Element, WIDTH> source, int rows, int slice) {
#pragma unroll
    for (int row = own_row(), pass = 0; pass < ROWS / ROWS_PER_PASS; ++pass, row += ROWS_PER_PASS) {
#pragma unroll
      for (int first = 0; first < TileType::CHUNKS; first += LANES_PER_ROW) {
        const int chunk = first + own_chunk(), column = slice * SLICE + chunk * CHUNK_ELEMENTS;
        if (chunk >= TileType::CHUNKS) continue;
        copy_async<CHUNK_BYTES>(tile.at(row, chunk), source.row(row) + column, row < rows && column < WIDTH);
      }
    }
  }
};

using ScorePair = Pair<HEAD_DIM, HEAD_SLICE>;
using ValuePair = Pair<VALUE_DIM, VALUE_SLICE>;
static_assert(ScorePair::BYTES + ValuePair::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

// Walks the terms of this block's part, passing over those that are empty.
class Terms {
 public:
  Term first;  // The block's place in the result, in whole blocks of queries and keys.
  int part;
  Term term;
  BlockKind kind;

  DEVICE explicit Terms(const Params& p) : p_(p) {
    Digits place{block_index()};
    first.key = place.next(p.kv_blocks.kept);
    first.query = place.next(p.q_blocks.kept);
    first.head = place.next(p.heads.kept);
    first.batch = place.next(p.batch.kept);
    part = place.rest;
    index_ = part;
  }

  DEVICE bool advance() {
    const u32 count = p_.batch.summed * p_.heads.summed * p_.q_blocks.summed * p_.kv_blocks.summed;
    while (index_ < count) {
      Digits place{index_};
      index_ += p_.parts;
      term.key = (first.key + place.next(p_.kv_blocks.summed)) * BLOCK_KV;
      term.query = (first.query + place.next(p_.q_blocks.summed)) * BLOCK_Q;
      term.head = first.head + place.next(p_.heads.summed);
      term.batch = first.batch * p_.batch.summed + place.rest;
      if (p_.members) term.batch = load_constant(p_.members + term.batch);
      const Span keys = mask().keys_seen_by({term.query, term.query + BLOCK_Q});
      if (max(keys.begin, term.key) >= min(keys.end, term.key + BLOCK_KV)) continue;
      kind = block_kind_at(p_.kinds, term.batch, term.head, term.query / BLOCK_Q, term.key / BLOCK_KV);
      if (kind.bits) return true;
    }
    return false;
  }
  DEVICE Mask mask() const { return Mask::of(p_.scores.mask, term.batch); }

 private:
  const Params& p_;
  u32 index_;
};

DEVICE RowStats row_terms(const Params& p, Term term, int query) {
  const int q_len = p.scores.mask.q_len;
  const i64 at = (i64(term.batch) * p.scores.heads + term.head) * q_len + min(query, q_len - 1);
  const float lse = query < q_len ? p.lse[at] : minus_infinity();
  return RowStats::of(lse, HAS_UNBOUNDED_SCORES ? p.lse_lo[at] : 0.f, p.deltas[at], HAS_UNBOUNDED_SCORES);
}

DEVICE void add_term(float (&sums)[SCORES], const Scores& scores, const RowStats (&rows)[2], BlockKind kind,
                     FragmentOrigin<false> origin, BiasFragment<SCORES, false>& bias, const float (&products)[SCORES],
                     const float (&dp)[SCORES]) {
  float factors[SCORES], unused[SCORES];
#pragma unroll
  for (int i = 0; i < SCORES; ++i) factors[i] = products[i];
  scores.weigh<OF_SCALE>(factors, unused, bias, origin, kind, [&](int i) { return rows[i / 2 % 2]; });
#pragma unroll
  for (int i = 0; i < SCORES; ++i) {
    const float ds = factors[i] * (scores.dropped(dp[i], origin.query(i), origin.key(i)) - rows[i / 2 % 2].delta);
    const bool has_weight = factors[i] != 0.f && !(HAS_BIAS && bias.at(i) == minus_infinity());
    if (has_weight) sums[i] += OF_SCALE ? ds * products[i] : ds;  // Otherwise the term may be NaN.
  }
}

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

DEVICE void store(const Params& p, const Terms& terms, int warp_row, const float (&sums)[SCORES]) {
  const Term first = terms.first;
  const FragmentOrigin<false> origin{first.query * BLOCK_Q + warp_row, first.key * BLOCK_KV};
  Sum* plane =
      p.sums + ((i64(terms.part) * p.batch.kept + first.batch) * p.heads.kept + first.head) * p.rows * p.columns;
#pragma unroll
  for (int i = 0; i < SCORES; i += 2) {
    const int row = origin.row(i), column = origin.column(i), room = row < p.rows ? p.columns - column : 0;
    store_pair(plane + i64(row) * p.columns + column, sums[i], sums[i + 1], room, p.columns % 2 == 0);
  }
}

KERNEL(THREADS, 1) jaxattn_attention_score_gradient(PARAMS(Params) p) {
  const int warp_row = warp_uniform(thread_index() / 32) * 16;
  const ScorePair for_scores{p, p.query, p.key, shared_base()};
  const ValuePair for_dp{p, p.d_out, p.value, shared_base() + ScorePair::BYTES};
  constexpr int SLICES = ScorePair::SLICES > ValuePair::SLICES ? ScorePair::SLICES : ValuePair::SLICES;

  float sums[SCORES] = {};
  Terms terms(p);
  bool more = terms.advance();
  if (more) for_scores.load(terms.term, terms.mask(), 0);
  while (more) {
    const Term term = terms.term;
    const BlockKind kind = terms.kind;
    const Scores scores(p.scores, term.batch, term.head);
    const FragmentOrigin<false> origin{term.query + warp_row, term.key};
    BiasFragment<SCORES, false> bias;
    scores.load_bias(bias, origin);
    const RowStats rows[2] = {row_terms(p, term, origin.row(0)), row_terms(p, term, origin.row(2))};
    more = terms.advance();

    Products products{}, dp{};
#pragma unroll 1
    for (int slice = 0; slice < SLICES; ++slice) {  // The narrower pair's last slices are zeros.
      for_scores.await();
      for_dp.load(term, scores.mask, slice);
      for_scores.multiply(products, warp_row);
      for_dp.await();
      if (slice + 1 < SLICES) {
        for_scores.load(term, scores.mask, slice + 1);
      } else if (more) {
        for_scores.load(terms.term, terms.mask(), 0);
      }
      for_dp.multiply(dp, warp_row);
    }
    add_term(sums, scores, rows, kind, origin, bias, products.at[0], dp.at[0]);
  }
  store(p, terms, warp_row, sums);
}
