"""What the planners of the two GEMM kernels share."""
