// Where a split's result goes, and which partial results the combine step merges. Indices count the first axis of the
// arrays in epilogue.cuh's Results.
#pragma once

struct Destination {
  int batch;  // The sequence, for its sinks and value scales.
  int index;  // The result if the split is the only one, and otherwise a slot.
  bool is_final;
};

// The partial results in `split_count` consecutive slots, which together make one result.
struct alignas(16) Combination {
  int batch, result;
  int first_slot, split_count;
};
