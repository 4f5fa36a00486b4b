"""`matmul`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn._ops import arguments
from jaxattn._ops.arguments import BadValue
from jaxattn._problems.quantized import QuantizedMatmul
from jaxattn._transforms import autodiff
from jaxattn.gguf._matrix import QuantizedMatrix, checked_format


def matmul(
    x: ArrayLike, w: QuantizedMatrix, *, precision: jax.lax.PrecisionLike = None, implementation: str | None = None
) -> jax.Array:
    """`x @ dequantize(w).T`, without ever holding the dequantised matrix. Differentiable in `x`.

    Up to 8 rows of `x`, counting those that `vmap` adds, go to a kernel that reads the matrix once. More rows, and
    gradients, go to XLA's matmul a slice of the matrix at a time, whichever implementation is named.

    Args:
      x: `[..., K]`, floating point.
      w: `[N, K]`.
      precision: As in `jnp.matmul`. With "highest", neither operand is rounded in any dtype.
      implementation: As in `dot_product_attention`.

    Returns:
      `[..., N]` in the dtype of `x`.

    Raises:
      ValueError, TypeError: For a bad argument, or if the named implementation cannot run the call.

    Example:
      >>> block = np.frombuffer(np.float16(0.5).tobytes() + bytes(range(32)), np.uint8)
      >>> matmul(np.ones(32, np.float32), QuantizedMatrix.from_bytes(block[None], "Q8_0")).tolist()
      [248.0]
    """
    with arguments.errors_from(QuantizedMatmul.op):
        format = checked_format(w)
        x = arguments.floats("x", x)
        if w.ndim != 2:
            hint = " Pick one matrix with w[i], or map over them with jax.vmap." if w.ndim > 2 else ""
            raise BadValue(f"w must be [N, K], but has shape {w.shape}.{hint}")
        if x.shape[-1:] != (w.in_features,):
            raise BadValue(f"x must be [..., K] with K = {w.in_features}, as w is {w.shape}, but has shape {x.shape}.")
        problem = QuantizedMatmul(
            implementation=arguments.implementation(implementation),
            precision=arguments.precision(precision, np.dtype(np.float32)),
            format=format,
        )
    return _apply(problem, x, w.packed)


@functools.partial(jax.jit, static_argnums=0)  # Outside of jit, giving the matrix its batch axes would copy it.
def _apply(problem: QuantizedMatmul, x: jax.Array, weights: jax.Array) -> jax.Array:
    return autodiff.apply(problem, {"weights": jnp.expand_dims(weights, range(x.ndim - 1)), "x": x})["out"]
