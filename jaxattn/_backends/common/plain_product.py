"""The product of `gguf.matmul` for weights that are floats."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._problems import accumulator_dtype


def plain_product(subscripts: str, x: jax.Array, y: jax.Array, precision: lax.Precision) -> jax.Array:
    """An einsum of two float arrays, in the accumulator's dtype. Operands of different dtypes are both widened."""
    accumulator = max(accumulator_dtype(x.dtype), accumulator_dtype(y.dtype))
    if x.dtype != y.dtype:
        x, y = x.astype(accumulator), y.astype(accumulator)
    return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=accumulator)
