// The combine step of split-KV decoding. It merges the partial results of each sequence that has several splits.
//
// A sequence gets the CTAs of all the groups that had one of its splits after the first, so the work is even however
// the sequences were split.
//
// Constants: CTAS_PER_SM, and those of combine.cuh.
#include "decode/combine.cuh"

struct Params {
  Results results;
  FastDivmod ctas_per_group;
};

KERNEL(THREADS, CTAS_PER_SM) jaxattn_decode_combine(PARAMS(Params) p) {
  const int cta_group = floor_div(block_index(), p.ctas_per_group);
  const CombineTask task = p.results.combine_tasks[cta_group];
  if (task.split_index == 0) return;
  const int cta = block_index() - (cta_group - (task.split_index - 1)) * p.ctas_per_group.value;
  combine(p.results, {task.batch, task.batch, task.first_slot, task.split_count}, cta,
          i64(task.split_count - 1) * p.ctas_per_group.value);
}
