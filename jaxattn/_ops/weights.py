"""`attention_with_weights`: checks its arguments and builds its `AttentionWithWeights` problem."""

from typing import Literal

import jax
from jax.typing import ArrayLike

from jaxattn._ops import arguments, indices
from jaxattn._ops.operands import Operands
from jaxattn._problems import AttentionWithWeights, Implementation
from jaxattn._transforms import autodiff, debugging


@debugging.checked_op(AttentionWithWeights.op, "out", "weights")
def attention_with_weights(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    q_offset: ArrayLike | Literal["end"] = 0,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Attention that also returns the attention weights: the matrix of softmax probabilities.

    The `[T, S]` matrix of each head is materialised, so memory is quadratic in the sequence length. The backward pass
    reads the saved weights instead of recomputing them. Shapes use `T` queries, `S` keys, `H` query heads, `G` KV heads
    and the head dims `D` and `Dv`; `...` is any number of batch axes, or none.

    Args:
      query: `[..., T, H, D]`, in float16, bfloat16, float32 or float64.
      key: `[..., S, G, D]`, in the query's dtype. `H` must be a multiple of `G`, as in GQA.
      value: `[..., S, G, Dv]`, in the query's dtype.
      bias: An array that is added to the scaled scores, and broadcasts to `[..., H, T, S]`. `-inf` masks a key.
      mask: A bool or integer array that broadcasts to `[..., H, T, S]`. Nonzero keeps a key.
      scale: The softmax scale, which multiplies `q·k`: a finite number or a traced scalar. By default `D ** -0.5`.
      is_causal: Whether query `i` sees only the keys up to `q_offset + i`.
      q_offset: The position of the first query: an int, an integer array `[...]`, or `"end"` for `S - T`.
      precision: The precision of float32 matmuls, as in `jnp.matmul`; other dtypes ignore it. None follows
        `jax.default_matmul_precision`. On a GPU, `"highest"` is true float32 and anything lower is TF32.
      implementation: None picks the fastest implementation that supports the call. A name runs that one or raises:
        `"cuda"` (the best kernel for the GPU), `"cuda_sm80"` (the portable kernels, for Ampere and later) or `"xla"`
        (`jax.numpy`, on any platform). This op has no Metal kernel.

    Returns:
      The pair `(out, weights)`, of shapes `[..., T, H, Dv]` and `[..., H, T, S]`, both differentiable and in the
        query's dtype. A masked key's weight is exactly 0, and both results are 0 for a query that sees no key.

    Raises:
      ValueError: If a shape or a static value is invalid, or if the named implementation cannot run the call.
      TypeError: If an argument has the wrong type or dtype, or is traced where it must be static.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> x = jnp.ones((2, 1, 8))
      >>> out, weights = jaxattn.attention_with_weights(x, x, x, is_causal=True)
      >>> weights.tolist()
      [[[1.0, 0.0], [0.5, 0.5]]]
    """
    with arguments.errors_from(AttentionWithWeights.op):
        operands = Operands(query, key, value)
        operands.add_bias(bias)
        operands.add_mask(mask)
        window = indices.window(None, arguments.flag("is_causal", is_causal))
        static_offset, window = operands.add_positions(q_offset, window)
        problem = AttentionWithWeights(
            implementation=arguments.implementation(implementation),
            precision=arguments.precision(precision, operands.dtype),
            scale=operands.add_scale(scale),
            q_offset=static_offset,
            window=window,
        )
    results = autodiff.apply(problem, operands.arrays)
    return results["out"], results["weights"]
