"""The host's side of `kernels_cuda/arch`, which knows nothing of attention."""
