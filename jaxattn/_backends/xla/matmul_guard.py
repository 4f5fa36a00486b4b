"""Guards against XLA's fusions, made of constants whose values it does not work out."""

import jax
import jax.numpy as jnp


def never_a_scalar(x: jax.Array) -> jax.Array:
    """Returns `x` in a form that XLA cannot reduce to a broadcast scalar, and likewise its tangent and cotangent.

    On a CPU, XLA gives garbage for `(a @ jnp.full(shape, t)).sum(0)` (jaxlib 0.10.2 and 0.11.2), and the cotangent of
    a sum is just such an operand. An optimisation barrier does not help: XLA removes it before making that fusion.
    """
    return x * (1 + _opaque_zeros(x))


def rounded(x: jax.Array) -> jax.Array:
    """Returns `x` in a form whose last multiplication cannot be fused, unrounded, into a later subtraction.

    A select would do that too, but would keep XLA's CPU back end from fusing a matmul with the softmax after it.
    """
    return x + _opaque_zeros(x)


def _opaque_zeros(like: jax.Array) -> jax.Array:
    zeros = 0 * jnp.arange(like.shape[-1], dtype=jnp.float32)
    return jnp.expand_dims(zeros.astype(like.dtype), range(like.ndim - 1))
