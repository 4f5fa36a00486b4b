// The score options of the materialized kernels. Each sequence may have its own causal offset and its own scale.
#pragma once

#include "attention/mask.cuh"

struct ScoreOptions {
  MaskParams mask;
  const Real* scales;  // [batch]; if it is null, `scale` applies to every sequence.
  double scale;
  int heads;
};

DEVICE Mask mask_of(const ScoreOptions& s, int flat_head) { return Mask::of(s.mask, floor_div(flat_head, s.heads)); }
DEVICE Real scale_of(const ScoreOptions& s, int flat_head) {
  return s.scales ? s.scales[floor_div(flat_head, s.heads)] : Real(s.scale);
}
