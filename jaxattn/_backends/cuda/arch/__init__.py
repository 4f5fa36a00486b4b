"""The host's side of `kernels_cuda/arch`: what planners need to know of each GPU architecture, whatever the op."""
