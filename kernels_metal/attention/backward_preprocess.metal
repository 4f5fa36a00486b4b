// The first step of the backward pass: each query's d_out.out - d_lse, which the softmax's derivative subtracts from
// the cotangent of each of its weights. It is 0 for padding and for a row that sees nothing.
//
// A SIMD group takes a row. No barriers.
//
// Constants: Element, VALUE_DIM.
#include "common/base.h"

struct Params {
  const device Element* out;    // [batch, q_len, heads, VALUE_DIM]
  const device Element* d_out;  // Likewise.
  const device float* lse;      // [batch, heads, q_len]
  const device float* d_lse;    // Likewise, or null.
  const device int* q_lengths;  // [batch], or null.
  device float* deltas;         // As lse.
  u32 rows;
  int q_len, heads;
};

DEVICE void run(const thread Params& p, Place place) {
  const u32 row = place.group * u32(THREADS / LANES) + u32(place.simd_group);
  if (row >= p.rows) return;
  u32 index = row;
  const int query = take(index, p.q_len);
  const int head = take(index, p.heads);
  const i64 first = ((i64(index) * p.q_len + query) * p.heads + head) * VALUE_DIM;

  float sum = 0.0f;
  for (int column = 4 * place.lane; column < VALUE_DIM; column += 4 * LANES) {
    sum += metal::dot(load_columns<VALUE_DIM>(p.out + first, column), load_columns<VALUE_DIM>(p.d_out + first, column));
  }
  sum = metal::simd_sum(sum);
  if (p.d_lse != nullptr) sum -= p.d_lse[row];
  const bool counts = p.lse[row] != minus_infinity() && (p.q_lengths == nullptr || query < p.q_lengths[index]);
  if (place.lane == 0) p.deltas[row] = counts ? sum : 0.0f;
}
