// Rounds the exact sums of read_sums.cuh to float32. A thread takes one sum.
#include "attention/captured/exact_sums.cuh"
#include "constants.cuh"

struct Params {
  ExactSums sums;
  float* gradients;
  i64 first;  // The element of `gradients` that the first sum belongs to.
};

KERNEL(THREADS, 1) jaxattn_attention_captured_round_sums(PARAMS(Params) p) {
  const u32 index = block_index() * THREADS + thread_index();
  if (index < p.sums.count) p.gradients[p.first + index] = rounded_sum(p.sums, index);
}
