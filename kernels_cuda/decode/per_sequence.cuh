// The lengths of a decoding call, as its schedulers read them.
#pragma once

#include "common/math.cuh"

// An optional int for each sequence of the batch. `data` is null if the call has none.
struct PerSequence {
  const int* data;
  int stride;  // The stride is 0 if all sequences share one value.
};

DEVICE int value_or(const PerSequence& x, int batch, int otherwise) {
  return x.data ? load_constant(x.data + batch * x.stride) : otherwise;
}

// Reads a length that may hold any value. One that is past the end of its array still places the queries, and the upper
// clamp keeps sums of positions within an int.
DEVICE int length_or(const PerSequence& x, int batch, int otherwise) {
  return min(max(value_or(x, batch, otherwise), 0), 1 << 30);
}
