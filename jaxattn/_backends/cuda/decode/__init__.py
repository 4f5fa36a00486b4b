"""Plans the decoding ops on the split-KV (flash-decoding) kernels."""
