// What a simulated kernel calls in the runtime, and how the runtime calls it.
#pragma once

#pragma GCC visibility push(default)
extern "C" {

struct SimulatedMmaOperands {
  float left[2], right[2], sum[2];
};

void SimulatedBarrier();
float SimulatedShuffleXor(float x, int mask);
float SimulatedSum(float x);
float SimulatedMax(float x);
void SimulatedMultiplyAdd(SimulatedMmaOperands* lane);
// The row-major offset, in an 8x8 matrix, of the first of this lane's two elements.
int SimulatedMatrixOffset();

struct SimulatedArguments {
  unsigned long buffers[31], threadgroup_memory;  // These are addresses.
  unsigned threadgroup_position_in_grid, simdgroup_index_in_threadgroup, thread_index_in_simdgroup;
};

// A library exports one for each kernel, as `simulated_<name>`.
struct SimulatedKernel {
  void (*run)(const SimulatedArguments*);
  unsigned buffers;  // Bit i is set if the kernel takes buffer i.
  bool takes_threadgroup_memory;
  unsigned max_threads;
};
}
#pragma GCC visibility pop
