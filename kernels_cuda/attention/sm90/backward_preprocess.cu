// Runs before the backward pass on Hopper. It zeroes the counters, and computes each query's row statistics: its
// log-sum-exp, and delta = dO.O - d_lse.
//
// A CTA takes BLOCK_Q queries of one head. A few neighbouring lanes share a query, 16 bytes at a time.
//
// Constants: Element, VALUE_DIM, BLOCK_Q.
#include "attention/sm90/packed_stats.cuh"
#include "common/math.cuh"
#include "constants.cuh"

struct Params {
  const Element *out, *d_out;         // [batch, q_len, heads, VALUE_DIM]
  const float *lse, *lse_lo, *d_lse;  // [batch, heads, q_len]; the last two may be null.
  const int* q_lengths;               // [batch]; may be null.
  PackedStats* statistics;            // [batch, heads, padded_q_len]; RowStats if `has_dropout`.
  float* deltas;                      // [batch, heads, q_len]; may be null.
  u32* counters;
  u32 counter_count;
  int q_len, padded_q_len, heads;
  int is_plain_softmax, has_dropout;
  float scale;
};

using Chunk = Vector<u32, 4>;
constexpr int CHUNKS = VALUE_DIM / 8;
constexpr int LANES = CHUNKS <= 4 ? 4 : CHUNKS <= 8 ? 8 : CHUNKS <= 16 ? 16 : 32;
constexpr int ROWS_PER_PASS = THREADS / LANES, PASSES = BLOCK_Q / ROWS_PER_PASS;
constexpr int CHUNKS_PER_LANE = ceil_div(CHUNKS, LANES);
using LaneChunks = Chunk[CHUNKS_PER_LANE];
static_assert(PASSES * ROWS_PER_PASS == BLOCK_Q);

DEVICE float dot_across_lanes(const LaneChunks& a, const LaneChunks& b) {
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 8 * CHUNKS_PER_LANE; ++i) {
    sum = fmaf(unpack<Element>(a[i / 8].at[i / 2 % 4], i % 2), unpack<Element>(b[i / 8].at[i / 2 % 4], i % 2), sum);
  }
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) sum += shuffle_xor(sum, distance);
  return sum;
}

KERNEL(THREADS, 2) jaxattn_attention_sm90_backward_preprocess(PARAMS(Params) p) {
  const u32 blocks = p.padded_q_len / BLOCK_Q;
  const u32 head = block_index() % p.heads, batch = block_index() / p.heads / blocks;
  const int first_row = block_index() / p.heads % blocks * BLOCK_Q + thread_index() / LANES;
  const int chunk = thread_index() % LANES;
  const u64 flat_head = u64(batch) * p.heads + head;

  const int length = p.q_lengths ? p.q_lengths[batch] : p.q_len;

  // All the loads are issued before any is used.
  LaneChunks out[PASSES] = {}, d_out[PASSES] = {};
  float lse[PASSES], lse_lo[PASSES] = {}, d_lse[PASSES] = {};
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const int row = first_row + i * ROWS_PER_PASS;
    lse[i] = minus_infinity();
    if (row >= length || chunk >= CHUNKS) continue;
    const u64 at = ((u64(batch) * p.q_len + row) * p.heads + head) * CHUNKS + chunk;
#pragma unroll
    for (int j = 0; j < CHUNKS_PER_LANE; ++j) {
      if (chunk + j * LANES >= CHUNKS) continue;
      out[i][j] = reinterpret_cast<const Chunk*>(p.out)[at + j * LANES];
      d_out[i][j] = reinterpret_cast<const Chunk*>(p.d_out)[at + j * LANES];
    }
    lse[i] = p.lse[flat_head * p.q_len + row];
    if (p.lse_lo) lse_lo[i] = p.lse_lo[flat_head * p.q_len + row];
    if (p.d_lse) d_lse[i] = p.d_lse[flat_head * p.q_len + row];
  }
  for (u64 i = u64(block_index()) * THREADS + thread_index(); i < p.counter_count; i += u64(block_count()) * THREADS) {
    p.counters[i] = 0;
  }

#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const float delta = dot_across_lanes(out[i], d_out[i]) - d_lse[i];
    const int row = first_row + i * ROWS_PER_PASS;
    if (chunk != 0) continue;
    PackedStats* to = p.statistics + flat_head * p.padded_q_len + row;
    if (p.is_plain_softmax) {
      *to = PackedStats::of(lse[i], delta, p.scale);
    } else {
      const RowStats stats = RowStats::of(lse[i], lse_lo[i], delta, p.lse_lo != nullptr);
      if (p.has_dropout) {
        *reinterpret_cast<RowStats*>(to) = stats;
      } else {
        *to = PackedStats::of(stats);
      }
    }
    if (p.deltas && row < p.q_len) p.deltas[flat_head * p.q_len + row] = lse[i] == minus_infinity() ? 0.f : delta;
  }
}
