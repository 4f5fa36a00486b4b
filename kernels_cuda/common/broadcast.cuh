// Reads operands that batch items may share, without their ever being expanded.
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

// An array of items, of which each batch item uses one.
struct BatchedArray {
  const void* data;
  const int* indices;  // Of each batch item's; if null, they count up from 0.
  i64 stride;          // In elements; 0 if there is only one item.
};

template <typename T>
DEVICE const T* batch_slice_of(const BatchedArray& array, int batch) {
  return static_cast<const T*>(array.data) +
         (array.indices ? load_constant(array.indices + batch) : batch) * array.stride;
}

// One head's part of a bias or a mask.
template <typename T>
struct HeadMatrix {
  const T* first;
  int rows, columns;

  // Clamping both broadcasts an axis of size 1 and keeps a block's overhang in bounds.
  DEVICE const T* row(int query) const { return first + u64(min(query, rows - 1)) * u32(columns); }
  DEVICE T at(int query, int key) const { return load_constant(row(query) + min(key, columns - 1)); }
};

// [items, heads, rows, columns]. Each of the last three may be 1.
struct BroadcastTensor {
  BatchedArray array;
  int heads, rows, columns;
};

template <typename T>
DEVICE HeadMatrix<T> head_matrix_of(const BroadcastTensor& p, int batch, int head) {
  return {batch_slice_of<T>(p.array, batch) + i64(min(head, p.heads - 1)) * p.rows * p.columns, p.rows, p.columns};
}
