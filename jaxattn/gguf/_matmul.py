"""`matmul`: checks its arguments and builds its problem."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxattn._backends.common.plain_product import plain_product
from jaxattn._ops import arguments, indices
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._problems import Implementation
from jaxattn._problems.quantized import ExpertMatmul, Matmul, PlainExpertMatmul, QuantizedMatmul
from jaxattn._transforms import autodiff
from jaxattn.gguf._matrix import QuantizedMatrix, checked_format


def matmul(
    x: ArrayLike,
    w: QuantizedMatrix | ArrayLike,
    *,
    experts: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Quantised matmul with GGUF weights: `x @ dequantize(w).T`, without ever holding the dequantised matrix.

    On an NVIDIA GPU, a GEMV or a fused GEMM kernel reads the quantised weights directly, for any number of rows, with
    or without experts. The result is differentiable in `x`. Gradients go to XLA's matmul a slice of the matrix at a
    time, even if a CUDA implementation is named.

    Args:
      x: The activations, `[..., K]`, in float16, bfloat16, float32 or float64.
      w: The weights, `[N, K]`, or with `experts` a stack `[E, N, K]`. A float array serves as well as a
        `QuantizedMatrix`; it goes to XLA's matmul whatever `implementation` names, and has a gradient.
      experts: For a mixture of experts (MoE), integers that name the matrix for each row of `x`. They broadcast with
        `x[..., 0]`, so with `experts [T, k]`, both `x [T, 1, K]` and `x [T, k, K]` give `[T, k, N]`. An id outside
        `0 .. E - 1` gives zeros, which serves padding and experts that another device holds.
      precision: The precision, as in `jnp.matmul`. None follows `jax.default_matmul_precision`. With `"highest"`,
        neither operand is rounded, whatever the dtype of `x`.
      implementation: None picks the fastest implementation that supports the call. A name runs that one or raises:
        `"cuda"` (the best kernel for the GPU), `"cuda_sm80"` (the portable kernels, for Ampere and later) or `"xla"`
        (`jax.numpy`, on any platform). This op has no Metal kernel.

    Returns:
      The result, `[..., N]`, in the dtype of `x`. With `experts`, `...` is the broadcast shape.

    Raises:
      ValueError: If the shapes do not match, or if the named implementation cannot run the call.
      TypeError: If `x` or a plain `w` is not floating point, or `experts` are not integers.

    Examples:
      One Q8_0 block is a float16 scale and 32 signed bytes:

      >>> import numpy as np
      >>> from jaxattn import gguf
      >>> block = np.frombuffer(np.float16(0.5).tobytes() + bytes(range(32)), np.uint8)
      >>> w = gguf.QuantizedMatrix.from_bytes(block[None], "Q8_0")
      >>> gguf.matmul(np.ones(32, np.float32), w).tolist()
      [248.0]

      One token goes to the second and the first of two experts, and its third slot is padding:

      >>> stack = np.stack([np.ones((1, 32), np.float32), np.full((1, 32), 2, np.float32)])
      >>> gguf.matmul(np.ones((1, 1, 32), np.float32), stack, experts=np.array([[1, 0, -1]])).tolist()
      [[[64.0], [32.0], [0.0]]]
    """
    with arguments.errors_from(Matmul.op):
        x = arguments.floats("x", x)
        format, weights = (checked_format(w), w.packed) if isinstance(w, QuantizedMatrix) else (None, _plain(w))
        ids = None if experts is None else indices.key_indices(arguments.integers("experts", experts))
        _check_shapes(x, w.shape if isinstance(w, QuantizedMatrix) else weights.shape, ids)
        named, exactness = arguments.implementation(implementation), arguments.precision(precision, np.dtype("f4"))
    if ids is None:
        if format is None:
            return _apply_plain(exactness, x, weights)
        return _apply(QuantizedMatmul(implementation=named, precision=exactness, format=format), x, weights)
    if format is None:
        return _apply_experts(PlainExpertMatmul(implementation="xla", precision=exactness), x, weights, ids)
    problem = ExpertMatmul(implementation=named, precision=exactness, format=format, all_experts=weights.shape[0])
    return _apply_experts(problem, x, weights, ids)


def _plain(w: Any) -> jax.Array:
    try:
        return arguments.floats("w", w)
    except BadType:
        is_bytes = getattr(w, "dtype", None) == np.uint8
        hint = " QuantizedMatrix.from_bytes takes the bytes of quantised rows." if is_bytes else ""
        raise BadType(f"w must be a QuantizedMatrix or a float array, but is {arguments.describe(w)}.{hint}") from None


def _check_shapes(x: jax.Array, shape: tuple[int, ...], ids: jax.Array | None) -> None:
    if ids is None and len(shape) != 2:
        hint = " Pass experts, or pick one matrix with w[i]." if len(shape) > 2 else ""
        raise BadValue(f"w must be [N, K], but has shape {shape}.{hint}")
    if ids is not None and len(shape) != 3:
        raise BadValue(f"with experts, w must be [E, N, K], but has shape {shape}.")
    if x.shape[-1:] != shape[-1:]:
        raise BadValue(f"x must be [..., K] with K = {shape[-1]}, as w is {shape}, but has shape {x.shape}.")
    if ids is not None:
        try:
            jnp.broadcast_shapes(x.shape[:-1], ids.shape)
        except (ValueError, TypeError):
            hint = " To give a token to several experts, pass x[..., None, :]." * (x.shape[:-1] == ids.shape[:-1])
            raise BadValue(
                f"experts must broadcast with the rows of x, {x.shape[:-1]}, but has shape {ids.shape}.{hint}"
            ) from None


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _apply_plain(precision: jax.lax.Precision, x: jax.Array, weights: jax.Array) -> jax.Array:
    subscripts = "...k,nk->...n"

    def on_a_cpu() -> jax.Array:
        # A select that changes nothing keeps a later sum out of the matmul, which XLA miscompiles if the weights are a
        # broadcast scalar. Guarding the weights themselves, as `never_a_scalar` would, copies them.
        out = plain_product(subscripts, x, weights, precision).astype(x.dtype)
        return jnp.where(out > np.inf, 0, out)

    def elsewhere() -> jax.Array:
        # An accelerator sums in float32 anyway. Asked for that dtype, XLA may widen the matrix before one row reads it.
        if x.dtype == weights.dtype:
            return jnp.einsum(subscripts, x, weights, precision=precision)
        return plain_product(subscripts, x, weights, precision).astype(x.dtype)

    return jax.lax.platform_dependent(cpu=on_a_cpu, default=elsewhere)


@functools.partial(jax.jit, static_argnums=0)  # Outside of jit, giving the matrix its batch axes would copy it.
def _apply(problem: QuantizedMatmul, x: jax.Array, weights: jax.Array) -> jax.Array:
    return autodiff.apply(problem, {"weights": jnp.expand_dims(weights, range(x.ndim - 1)), "x": x})["out"]


@functools.partial(jax.jit, static_argnums=0)
def _apply_experts(problem: Matmul, x: jax.Array, weights: jax.Array, ids: jax.Array) -> jax.Array:
    """The last two axes of the rows are the problem's tokens and slots. The rest stay apart, with their sharding."""
    rows = jnp.broadcast_shapes(x.shape[:-1], ids.shape)
    *batch, tokens, slots = (1,) * (2 - len(rows)) + rows
    x, ids = jax.lax.broadcast_to_rank(x, len(batch) + 3), jax.lax.broadcast_to_rank(ids, len(batch) + 2)
    # Of operands that are sharded differently, this one decides. So tokens move between devices, and never experts.
    index, layout = jnp.asarray(np.arange(weights.shape[0], dtype=np.int32)), jax.typeof(weights).sharding
    if layout.spec[0]:
        index = jax.reshard(index, NamedSharding(layout.mesh, PartitionSpec(layout.spec[0])))
    operands = {
        "expert_index": jnp.expand_dims(index, range(len(batch))),
        "x": jnp.broadcast_to(x, (*x.shape[:-3], tokens, *x.shape[-2:])),
        "experts": jnp.broadcast_to(ids, (*ids.shape[:-2], tokens, slots)),
        "weights": jnp.expand_dims(weights, range(len(batch))),
    }
    return autodiff.apply(problem, operands)["out"].squeeze(tuple(range(2 - len(rows))))
