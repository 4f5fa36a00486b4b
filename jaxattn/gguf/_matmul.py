"""`matmul`: checks its arguments and builds its `QuantizedMatmul` problem."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn._ops import arguments
from jaxattn._ops.arguments import BadValue
from jaxattn._problems import Implementation
from jaxattn._problems.quantized import QuantizedMatmul
from jaxattn._transforms import autodiff
from jaxattn.gguf._matrix import QuantizedMatrix, checked_format


def matmul(
    x: ArrayLike,
    w: QuantizedMatrix,
    *,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Quantised matmul (GEMV) with GGUF weights: `x @ dequantize(w).T`, without ever holding the dequantised matrix.

    On an NVIDIA GPU, up to 8 rows of `x`, counting those that `vmap` adds, go to a kernel that reads the matrix once.
    More rows, and gradients, go to XLA's matmul a slice of the matrix at a time, even if a CUDA implementation is
    named. The result is differentiable in `x`.

    Args:
      x: The activations, `[..., K]`, in float16, bfloat16, float32 or float64.
      w: The weights, `[N, K]`. For a stack of experts, pick one with `w[i]` or map over them with `jax.vmap`.
      precision: The precision, as in `jnp.matmul`. None follows `jax.default_matmul_precision`. With `"highest"`,
        neither operand is rounded, whatever the dtype of `x`.
      implementation: None picks the fastest implementation that supports the call. `"cuda"` and `"cuda_sm80"` both name
        the CUDA kernel, and raise where it cannot be used. `"xla"` is `jax.numpy`, on any platform. This op has no
        Metal kernel.

    Returns:
      The result, `[..., N]`, in the dtype of `x`.

    Raises:
      ValueError: If the shapes do not match, or if the named implementation cannot run the call.
      TypeError: If `x` is not floating point, or `w` is not a `QuantizedMatrix`.

    Examples:
      One Q8_0 block is a float16 scale and 32 signed bytes:

      >>> import numpy as np
      >>> from jaxattn import gguf
      >>> block = np.frombuffer(np.float16(0.5).tobytes() + bytes(range(32)), np.uint8)
      >>> w = gguf.QuantizedMatrix.from_bytes(block[None], "Q8_0")
      >>> gguf.matmul(np.ones(32, np.float32), w).tolist()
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
