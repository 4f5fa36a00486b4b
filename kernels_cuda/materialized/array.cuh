// Arrays in global memory, of any float type and alignment, with any axes broadcast.
//
// A flat head is a query head of one sequence, numbered batch * heads + head. Each flat head has one matrix in each
// array. With GQA or a broadcast axis several flat heads share a matrix, so no array is ever expanded.
#pragma once

#include "common/math.cuh"

template <typename To, typename From>
DEVICE To convert(From x) {
  if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (sizeof(From) == 2) {
    return convert<To>(unpack<From>(x.bits, 0));
  } else if constexpr (sizeof(To) == 2) {
    return {u16(pack<To>(float(x), 0))};
  } else {
    return To(x);
  }
}

// A null table stands for 0, 1, 2 and so on.
DEVICE int look_up(const int* table, int index) { return table ? table[index] : index; }

// An array [batch, rows, interleaved, columns]. `interleaved` is the number of heads for a query, key or value. For an
// array whose heads come before its rows it is 1, and the heads count as part of the batch.
struct Array {
  void* data;
  const int* matrix_indices;  // Each flat head's matrix, as batch * interleaved + head.
  int rows, interleaved, columns;
};

template <typename T>
struct Matrix {
  T* first;
  i64 stride;
  int rows, columns;

  static DEVICE Matrix at_index(const Array& a, int matrix) {
    const int batch = floor_div(matrix, a.interleaved), head = matrix - batch * a.interleaved;
    const i64 stride = i64(a.interleaved) * a.columns;
    return {static_cast<T*>(a.data) + batch * stride * a.rows + i64(head) * a.columns, stride, a.rows, a.columns};
  }
  static DEVICE Matrix of(const Array& a, int flat_head) { return at_index(a, look_up(a.matrix_indices, flat_head)); }

  DEVICE T* at(int row, int column) const { return first + row * stride + column; }
  // Returns the submatrix that starts at this element, which may be empty.
  DEVICE Matrix from(int row, int column) const { return {at(row, column), stride, rows - row, columns - column}; }
  DEVICE bool has(int row, int column) const { return row < rows && column < columns; }
  // Clamping both broadcasts an axis of size 1 and keeps a tile's overhang in bounds.
  DEVICE T nearest(int row, int column) const { return *at(min(row, rows - 1), min(column, columns - 1)); }
};

// Lists the flat heads that add up to each matrix of a result: `count` for each matrix, in a fixed order.
struct AddendHeads {
  const int* flat_heads;
  int count;
};

DEVICE int flat_head_of(const AddendHeads& addend_heads, int matrix, int addend) {
  return look_up(addend_heads.flat_heads, matrix * addend_heads.count + addend);
}
