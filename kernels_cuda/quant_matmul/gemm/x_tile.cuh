// What the grouping of rows by expert hands to the GEMM kernels.
#pragma once

#include "ptx/base.cuh"

// Some rows of the output that one matrix serves. With experts, `first` is a position in the list of rows by expert.
struct alignas(16) XTile {
  int matrix, first, rows;
};
