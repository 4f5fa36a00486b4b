"""The `jax.numpy` fallback for every op. JAX can differentiate each pass again, in forward and reverse mode."""
