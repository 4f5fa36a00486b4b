// The run-time side of a call's score options. jaxattn/_backends/common/score_options.py fills it in.
//
// Constants: Segment, and those of mask.cuh.
#pragma once

#include "attention/mask.cuh"
#include "common/broadcast.cuh"

// A pointer is null unless the call has that option.
struct ScoreParams {
  MaskParams mask;
  BroadcastTensor bias, keep;               // `keep` is the dense boolean mask.
  BroadcastTensor packed_bias[2];           // With queries as its rows, and with keys; see packed_bias.cuh.
  BroadcastTensor block_table;              // The caller's block_mask; see block_table.cuh.
  const Segment *q_segments, *kv_segments;  // [batch, q_len] and [batch, kv_len]
  const float* scales;                      // [batch]: a traced scale, in place of `scale`.
  const float* sinks;                       // [batch, heads]
  const u32* dropout_seeds;                 // [batch, 2]
  const int *batch_index, *head_index;      // [batch] and [batch, heads]: those that modifiers and dropout see.
  const int* kv_offsets;                    // [batch]: what modifiers and dropout see added to all positions.
  BatchedArray captured[16];                // The arrays that the modifiers capture.
  u32* repair_flag;                         // Set with a pre-pass; see repair/flag.cuh.
  float* max_logits;                        // [batch, heads, q_len]: a result, with WRITES_MAX_LOGIT.
  int heads;
  float scale, soft_cap, inverse_soft_cap;
  float unit, unit_log2;  // The scores' unit (see scores.cuh), and that times log2(e).
  u32 dropout_threshold;  // A pair is kept if its hash is at least this.
  float dropout_gain;     // 1 / (1 - rate)
};
