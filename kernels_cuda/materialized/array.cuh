// Arrays in global memory, of any float type, alignment and broadcast form.
//
// A "pair" is a batch item and a query head, numbered batch * heads + head. Each pair has one matrix in each array.
// Grouped heads and broadcast axes are pairs that share a matrix, so no array is ever expanded.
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

// [items, rows, interleaved, columns], where `interleaved` is the heads of a query, key or value and otherwise 1.
struct Array {
  void* data;
  const int* numbers;  // Of each pair's matrix: item * interleaved + head.
  int rows, interleaved, columns;
};

template <typename T>
struct Matrix {
  T* first;
  i64 stride;
  int rows, columns;

  static DEVICE Matrix numbered(const Array& a, int number) {
    const int item = floor_div(number, a.interleaved), head = number - item * a.interleaved;
    const i64 stride = i64(a.interleaved) * a.columns;
    return {static_cast<T*>(a.data) + item * stride * a.rows + i64(head) * a.columns, stride, a.rows, a.columns};
  }
  static DEVICE Matrix of(const Array& a, int pair) { return numbered(a, look_up(a.numbers, pair)); }

  DEVICE T* at(int row, int column) const { return first + row * stride + column; }
  // What lies below and to the right, which may be nothing.
  DEVICE Matrix from(int row, int column) const { return {at(row, column), stride, rows - row, columns - column}; }
  DEVICE bool has(int row, int column) const { return row < rows && column < columns; }
  // Clamping both broadcasts an axis of size 1 and keeps a tile's overhang in bounds.
  DEVICE T nearest(int row, int column) const { return *at(min(row, rows - 1), min(column, columns - 1)); }
};

// The pairs whose contributions add up to each matrix of a result: `count` for each, in a fixed order.
struct Terms {
  const int* pairs;
  int count;
};

DEVICE int pair_of(const Terms& terms, int number, int term) {
  return look_up(terms.pairs, number * terms.count + term);
}
