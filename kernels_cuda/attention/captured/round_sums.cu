// Rounds the exact sums that gradient.cu has added up to float32. A thread takes one sum.
#include "attention/captured/exact_sums.cuh"
#include "constants.cuh"

struct Params {
  ExactSums sums;
  float* gradients;
  i64 first;  // The element of `gradients` that the first sum belongs to.
};

KERNEL(THREADS, 1) jaxattn_attention_captured_round_sums(PARAMS(Params) p) {
  const i64 index = i64(block_index()) * THREADS + thread_index();
  if (index < p.sums.count) p.gradients[p.first + index] = rounded_sum(p.sums, index);
}
