"""Plans `gguf.matmul`."""
