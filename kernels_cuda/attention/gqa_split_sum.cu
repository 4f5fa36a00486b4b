// Finishes dK and dV when a GQA group's query heads were split over several CTAs: sums the splits' float32 partials in
// a fixed order, and rounds. A thread takes four columns of one row of dK or dV.
//
// Constants: Element, HEAD_DIM, VALUE_DIM.
#include "constants.cuh"

struct Params {
  const float *d_key_partials, *d_value_partials;  // [rows, splits, HEAD_DIM or VALUE_DIM]
  Element *d_key, *d_value;                        // [rows, HEAD_DIM or VALUE_DIM]
  u64 rows;
  int splits;
};

template <int DIM>
DEVICE void sum_four_columns(const float* from, Element* to, int splits, u64 index) {
  using Four = Vector<float, 4>;
  const u64 row = index / (DIM / 4);
  const Four* first = reinterpret_cast<const Four*>(from + row * splits * DIM) + index % (DIM / 4);
  Four sum = {};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const Four x = first[split * (DIM / 4)];
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] += x.at[i];
  }
  if constexpr (is_same<Element, float>) {
    reinterpret_cast<Four*>(to)[index] = sum;
  } else {
    reinterpret_cast<Vector<u32, 2>*>(to)[index] = {
        {pack<Element>(sum.at[0], sum.at[1]), pack<Element>(sum.at[2], sum.at[3])}};
  }
}

KERNEL(THREADS, 1) jaxattn_attention_gqa_split_sum(PARAMS(Params) p) {
  const u64 index = u64(block_index()) * THREADS + thread_index();
  const u64 key_threads = p.rows * (HEAD_DIM / 4), value_threads = p.rows * (VALUE_DIM / 4);
  if (index < key_threads) {
    sum_four_columns<HEAD_DIM>(p.d_key_partials, p.d_key, p.splits, index);
  } else if (index - key_threads < value_threads) {
    sum_four_columns<VALUE_DIM>(p.d_value_partials, p.d_value, p.splits, index - key_threads);
  }
}
