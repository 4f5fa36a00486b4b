"""The `jax.numpy` form of every op. JAX can differentiate each pass again, forward and in reverse."""
