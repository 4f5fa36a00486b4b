"""Compiles kernels with NVRTC, caches them, and hands plans to the C++ handler."""
