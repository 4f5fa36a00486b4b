// Finishes dK and dV when a group of query heads was split over several blocks: sums their float32 parts, in order,
// and rounds. A thread takes four columns of one row of one of the two.
//
// Constants: Element, HEAD_DIM, VALUE_DIM.
#include "constants.cuh"

struct Params {
  const float *key_parts, *value_parts;  // [rows, parts, width]
  Element *d_key, *d_value;              // [rows, width]
  u64 rows;
  int parts;
};

template <int WIDTH>
DEVICE void sum_four_columns(const float* from, Element* to, int parts, u64 index) {
  using Four = Vector<float, 4>;
  const u64 row = index / (WIDTH / 4);
  const Four* first = reinterpret_cast<const Four*>(from + row * parts * WIDTH) + index % (WIDTH / 4);
  Four sum = {};
#pragma unroll 4
  for (int part = 0; part < parts; ++part) {
    const Four x = first[part * (WIDTH / 4)];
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
  const u64 in_key = p.rows * (HEAD_DIM / 4), in_value = p.rows * (VALUE_DIM / 4);
  if (index < in_key) {
    sum_four_columns<HEAD_DIM>(p.key_parts, p.d_key, p.parts, index);
  } else if (index - in_key < in_value) {
    sum_four_columns<VALUE_DIM>(p.value_parts, p.d_value, p.parts, index - in_key);
  }
}
