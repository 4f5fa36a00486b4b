"""The CUDA back end. A planner has the path of its kernel in `kernels_cuda`."""
