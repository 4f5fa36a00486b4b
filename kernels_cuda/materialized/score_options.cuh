// The options that each batch item may have for itself: its causal offset and its scale.
#pragma once

#include "attention/mask.cuh"

struct ScoreOptions {
  MaskParams mask;
  const Real* scales;  // One for each batch item; if null, `scale` serves all.
  double scale;
  int heads;
};

DEVICE Mask mask_of(const ScoreOptions& s, int pair) { return Mask::of(s.mask, floor_div(pair, s.heads)); }
DEVICE Real scale_of(const ScoreOptions& s, int pair) {
  return s.scales ? s.scales[floor_div(pair, s.heads)] : Real(s.scale);
}
