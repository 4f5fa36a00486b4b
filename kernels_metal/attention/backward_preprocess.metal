// The first step of the backward pass. It computes each query's delta = d_out.out - d_lse, for dS = P (dP - delta).
// Delta is 0 for padding and for a query that sees no key.
//
// Each SIMD group takes one row. There are no barriers.
//
// Constants: Element, VALUE_DIM.
#include "common/base.h"

struct Params {
  const device Element* out;    // [batch, q_len, heads, VALUE_DIM]
  const device Element* d_out;  // [batch, q_len, heads, VALUE_DIM]
  const device float* lse;      // [batch, heads, q_len]
  const device float* d_lse;    // [batch, heads, q_len], or null.
  const device int* q_lengths;  // [batch], or null.
  device float* deltas;         // [batch, heads, q_len]
  u32 rows;                     // batch * heads * q_len
  int q_len, heads;
};

DEVICE void run(const thread Params& p, ThreadContext context) {
  const u32 row = context.threadgroup_index * u32(THREADS / LANES) + u32(context.simd_group);
  if (row >= p.rows) return;
  u32 index = row;
  const int query = pop_coordinate(index, p.q_len);
  const int head = pop_coordinate(index, p.heads);
  const i64 first = ((i64(index) * p.q_len + query) * p.heads + head) * VALUE_DIM;

  float sum = 0.0f;
  for (int column = 4 * context.lane; column < VALUE_DIM; column += 4 * LANES) {
    sum += metal::dot(load_columns<VALUE_DIM>(p.out + first, column), load_columns<VALUE_DIM>(p.d_out + first, column));
  }
  sum = metal::simd_sum(sum);
  if (p.d_lse != nullptr) sum -= p.d_lse[row];
  const bool is_valid = p.lse[row] != minus_infinity() && (p.q_lengths == nullptr || query < p.q_lengths[index]);
  if (context.lane == 0) p.deltas[row] = is_valid ? sum : 0.0f;
}
