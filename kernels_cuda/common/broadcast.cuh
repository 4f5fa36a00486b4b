// Reads operands that may be broadcast over the batch or other axes, without ever materializing the broadcast.
#pragma once

#include "common/math.cuh"

template <typename T>
DEVICE float to_float(T x) {
  if constexpr (is_same<T, float>) {
    return x;
  } else {
    return unpack<T>(x.bits, 0);
  }
}

// An array with a leading batch axis. Several sequences may share one slice along it.
struct BatchedArray {
  const void* data;
  const int* indices;  // The slice of each sequence. If it is null, sequence i has slice i.
  i64 stride;          // Elements between slices, or 0 if there is only one.
};

template <typename T>
DEVICE const T* batch_slice_of(const BatchedArray& array, int batch) {
  return static_cast<const T*>(array.data) +
         (array.indices ? load_constant(array.indices + batch) : batch) * array.stride;
}

// The matrix of a bias or a mask for one head of one sequence.
template <typename T>
struct HeadMatrix {
  const T* first;
  int rows, columns;

  // Clamping both broadcasts an axis of size 1 and keeps a block's overhang in bounds.
  DEVICE const T* row(int query) const { return first + u64(min(query, rows - 1)) * u32(columns); }
  DEVICE T at(int query, int key) const { return load_constant(row(query) + min(key, columns - 1)); }
};

// A bias or a mask of shape [batch, heads, rows, columns]. An axis of size 1 is broadcast.
struct BroadcastTensor {
  BatchedArray array;
  int heads, rows, columns;
};

template <typename T>
DEVICE HeadMatrix<T> head_matrix_of(const BroadcastTensor& p, int batch, int head) {
  return {batch_slice_of<T>(p.array, batch) + i64(min(head, p.heads - 1)) * p.rows * p.columns, p.rows, p.columns};
}
