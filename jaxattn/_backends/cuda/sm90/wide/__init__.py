"""Hopper's kernels for heads wider than 256 columns."""
