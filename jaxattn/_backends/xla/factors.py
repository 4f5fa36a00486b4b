"""A guard for the factors of products."""

import jax
import jax.numpy as jnp


def never_a_scalar(x: jax.Array) -> jax.Array:
    """`x` itself, in a form that XLA cannot reduce to a broadcast scalar, nor its tangent or cotangent.

    On a CPU, XLA gives garbage for `(a @ jnp.full(shape, t)).sum(0)` (jaxlib 0.10.2 and 0.11.2), and the cotangent of
    a sum is just such a factor. An optimisation barrier is gone by the time that fusion is made.
    """
    ones = 1 + 0 * jnp.arange(x.shape[-1], dtype=jnp.float32)
    return x * jnp.expand_dims(ones.astype(x.dtype), range(x.ndim - 1))
