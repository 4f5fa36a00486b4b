"""Guards a matmul's operands against a miscompilation in XLA's CPU back end."""

import jax
import jax.numpy as jnp


def never_a_scalar(x: jax.Array) -> jax.Array:
    """Returns `x` in a form that XLA cannot reduce to a broadcast scalar, and likewise its tangent and cotangent.

    On a CPU, XLA gives garbage for `(a @ jnp.full(shape, t)).sum(0)` (jaxlib 0.10.2 and 0.11.2), and the cotangent of
    a sum is just such an operand. An optimisation barrier does not help: XLA removes it before making that fusion.
    """
    ones = 1 + 0 * jnp.arange(x.shape[-1], dtype=jnp.float32)
    return x * jnp.expand_dims(ones.astype(x.dtype), range(x.ndim - 1))
