// Computes the gradient of a bias or, with IS_SCALE_GRADIENT, of a traced scale. It runs after the backward pass of
// either family.
//
// A CTA owns BLOCK_Q by BLOCK_KV sums, and a warp 16 rows of them. Its addends are the blocks of scores to which those
// elements of the operand are broadcast: other sequences and heads, and other queries or keys where the operand has
// only one. For each addend it recomputes S and dP, and adds dS in a fixed order. A long run of addends is split over
// several CTAs. XLA does the remaining sums, across the splits and across a block's rows or columns.
//
// Q and K pass through one pair of buffers, and dO and V through another, a slice of the head dim at a time. One pair
// fills while the other is multiplied. There is one CTA barrier for each slice of each pair.
//
// Constants: HEAD_DIM, VALUE_DIM, HEAD_SLICE, VALUE_SLICE, BLOCK_Q, BLOCK_KV, IS_SCALE_GRADIENT, Sum, and those of
// scores.cuh and arch/sm80/tile.cuh.
#include "arch/sm80/mma.cuh"
#include "attention/scores.cuh"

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
  int rows, columns, heads_per_kv;
};

constexpr int SCORES = BLOCK_KV / 2;
using ScoreAccumulator = Accumulator<16, BLOCK_KV>;
static_assert(THREADS == 2 * BLOCK_Q);

// A block of scores, named by its first query and key.
struct Addend {
  int batch, head, query, key;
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
struct GemmBuffers {
  static constexpr int SLICES = ceil_div(DIM, SLICE);
  using QueryTile = LoadedTile<BLOCK_Q, SLICE>;
  using KeyTile = LoadedTile<BLOCK_KV, SLICE>;
  static constexpr int BYTES = QueryTile::BYTES + KeyTile::BYTES;

  const Params& p;
  const Element *by_query, *by_key;
  u32 address;

  DEVICE void load(Addend addend, const Mask& mask, int slice) const {
    const MaskParams& sizes = p.scores.mask;
    const int kv_heads = floor_div(p.scores.heads, p.heads_per_kv), kv_head = floor_div(addend.head, p.heads_per_kv);
    const auto queries = interleaved_rows<DIM>(by_query, addend.batch, sizes.q_len, addend.head, p.scores.heads);
    const auto keys = interleaved_rows<DIM>(by_key, addend.batch, sizes.kv_len, kv_head, kv_heads);
    load_slice<BLOCK_Q>(query_tile(), queries.from(addend.query), mask.q_len() - addend.query, slice);
    load_slice<BLOCK_KV>(key_tile(), keys.from(addend.key), mask.kv_len() - addend.key, slice);
  }
  DEVICE void await() const { await_tiles(query_tile(), key_tile()); }
  DEVICE void multiply(ScoreAccumulator& sum, int warp_row) const {
    mma_transposed(sum, query_tile(), warp_row, key_tile());
  }

 private:
  DEVICE QueryTile query_tile() const { return {address}; }
  DEVICE KeyTile key_tile() const { return {query_tile().end()}; }

  // Rows and columns past the end are filled with zeros.
  template <int ROWS, typename TileType>
  static DEVICE void load_slice(TileType tile, Rows<const Element, DIM> source, int rows, int slice) {
#pragma unroll
    for (int row = own_row(), pass = 0; pass < ROWS / ROWS_PER_PASS; ++pass, row += ROWS_PER_PASS) {
#pragma unroll
      for (int first = 0; first < TileType::CHUNKS; first += LANES_PER_ROW) {
        const int chunk = first + own_chunk(), column = slice * SLICE + chunk * CHUNK_ELEMENTS;
        if (chunk >= TileType::CHUNKS) continue;
        copy_async<CHUNK_BYTES>(tile.at(row, chunk), source.row(row) + column, row < rows && column < DIM);
      }
    }
  }
};

using QkBuffers = GemmBuffers<HEAD_DIM, HEAD_SLICE>;
using DpBuffers = GemmBuffers<VALUE_DIM, VALUE_SLICE>;
static_assert(QkBuffers::BYTES + DpBuffers::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

// Iterates over the addends of this CTA's split, and skips the empty blocks.
class Addends {
 public:
  Addend first;  // The CTA's place in the result, with queries and keys counted in blocks.
  int split;
  Addend addend;
  BlockKind kind;

  DEVICE explicit Addends(const Params& p) : p_(p) {
    Digits place{block_index()};
    first.key = place.next(p.kv_blocks.kept);
    first.query = place.next(p.q_blocks.kept);
    first.head = place.next(p.heads.kept);
    first.batch = place.next(p.batch.kept);
    split = place.rest;
    index_ = split;
  }

  DEVICE bool advance() {
    const u32 count = p_.batch.summed * p_.heads.summed * p_.q_blocks.summed * p_.kv_blocks.summed;
    while (index_ < count) {
      Digits place{index_};
      index_ += p_.splits;
      addend.key = (first.key + place.next(p_.kv_blocks.summed)) * BLOCK_KV;
      addend.query = (first.query + place.next(p_.q_blocks.summed)) * BLOCK_Q;
      addend.head = first.head + place.next(p_.heads.summed);
      addend.batch = first.batch * p_.batch.summed + place.rest;
      if (p_.batch_order) addend.batch = load_constant(p_.batch_order + addend.batch);
      const Span keys = mask().keys_seen_by({addend.query, addend.query + BLOCK_Q});
      if (max(keys.begin, addend.key) >= min(keys.end, addend.key + BLOCK_KV)) continue;
      kind = block_kind_at(p_.kinds, addend.batch, addend.head, addend.query / BLOCK_Q, addend.key / BLOCK_KV);
      if (kind.bits) return true;
    }
    return false;
  }
  DEVICE Mask mask() const { return Mask::of(p_.scores.mask, addend.batch); }

 private:
  const Params& p_;
  u32 index_;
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

DEVICE void store(const Params& p, const Addends& addends, int warp_row, const float (&sums)[SCORES]) {
  const Addend first = addends.first;
  const FragmentOrigin<false> origin{first.query * BLOCK_Q + warp_row, first.key * BLOCK_KV};
  Sum* matrix =
      p.sums + ((i64(addends.split) * p.batch.kept + first.batch) * p.heads.kept + first.head) * p.rows * p.columns;
#pragma unroll
  for (int i = 0; i < SCORES; i += 2) {
    const int row = origin.row(i), column = origin.column(i), room = row < p.rows ? p.columns - column : 0;
    store_pair(matrix + i64(row) * p.columns + column, sums[i], sums[i + 1], room, p.columns % 2 == 0);
  }
}

KERNEL(THREADS, 1) jaxattn_attention_score_gradient(PARAMS(Params) p) {
  const int warp_row = warp_uniform(thread_index() / 32) * 16;
  const QkBuffers qk_buffers{p, p.query, p.key, shared_base()};
  const DpBuffers dp_buffers{p, p.d_out, p.value, shared_base() + QkBuffers::BYTES};
  constexpr int SLICES = QkBuffers::SLICES > DpBuffers::SLICES ? QkBuffers::SLICES : DpBuffers::SLICES;

  float sums[SCORES] = {};
  Addends addends(p);
  bool more = addends.advance();
  if (more) qk_buffers.load(addends.addend, addends.mask(), 0);
  while (more) {
    const Addend addend = addends.addend;
    const BlockKind kind = addends.kind;
    const Scores scores(p.scores, addend.batch, addend.head);
    const FragmentOrigin<false> origin{addend.query + warp_row, addend.key};
    BiasFragment<SCORES, false> bias;
    scores.load_bias(bias, origin);
    const RowStats stats[2] = {load_row_stats(p, addend, origin.row(0)), load_row_stats(p, addend, origin.row(2))};
    more = addends.advance();

    ScoreAccumulator qk{}, dp{};
#pragma unroll 1
    for (int slice = 0; slice < SLICES; ++slice) {  // The smaller head dim's last slices are zeros.
      qk_buffers.await();
      dp_buffers.load(addend, scores.mask, slice);
      qk_buffers.multiply(qk, warp_row);
      dp_buffers.await();
      if (slice + 1 < SLICES) {
        qk_buffers.load(addend, scores.mask, slice + 1);
      } else if (more) {
        qk_buffers.load(addends.addend, addends.mask(), 0);
      }
      dp_buffers.multiply(dp, warp_row);
    }
    add_ds(sums, scores, stats, kind, origin, bias, qk.at[0], dp.at[0]);
  }
  store(p, addends, warp_row, sums);
}
