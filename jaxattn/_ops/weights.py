"""`attention_with_weights`."""

from typing import Literal

import jax
from jax.typing import ArrayLike

from jaxattn._ops import arguments, indices
from jaxattn._ops.operands import Operands
from jaxattn._problems import AttentionWithWeights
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
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Softmax attention that also returns its weights. The backward pass reads them instead of computing them again.

    Args:
      query: `[..., T, H, D]`.
      key: `[..., S, G, D]`.
      value: `[..., S, G, Dv]`.
      bias, mask, scale, is_causal, q_offset, precision, implementation: As in `dot_product_attention`.

    Returns:
      `out [..., T, H, Dv]` and `weights [..., H, T, S]`, both differentiable and in the query's dtype. Both are zero
      for a query that sees no key.

    Raises:
      ValueError, TypeError: For a bad argument, or if the named implementation cannot run the call.

    Example:
      >>> x = jax.numpy.ones((2, 1, 8))
      >>> out, weights = attention_with_weights(x, x, x, is_causal=True)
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
