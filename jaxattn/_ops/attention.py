"""`dot_product_attention`."""

import types
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn._ops import arguments, indices, modifiers
from jaxattn._ops.operands import Operands
from jaxattn._problems import Attention
from jaxattn._transforms import autodiff, debugging


@debugging.checked_op(Attention.op, "out", "lse")
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | Sequence[int | None] | None = None,
    q_offset: ArrayLike | Literal["end"] = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    dropout_broadcast: bool = False,
    deterministic_grad: bool = True,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Softmax attention in memory linear in the sequence length. Takes every `jax.nn.dot_product_attention` call.

    A score is made in this order: `scale * q·k`, `soft_cap`, `score_mod`, `+ bias`, then all the masks, ANDed. Query
    `i` has position `p = q_offset + i`, and key `j` has position `j`. A query that sees no key gives zeros.

    Args:
      query: `[..., T, H, D]`, in float16, bfloat16, float32 or float64. `...` is any number of batch axes.
      key: `[..., S, G, D]`, in the same dtype. Query head `h` reads head `h // (H // G)`.
      value: `[..., S, G, Dv]`, in the same dtype.
      bias: Added to the scores. Any float dtype; broadcasts to `[..., H, T, S]`. `-inf` masks.
      mask: Bool or integer; nonzero keeps. Broadcasts to `[..., H, T, S]`.
      scale: A number or a traced scalar. By default `D ** -0.5`.
      is_causal: Keeps `j <= p`.
      query_seq_lengths: `[...]`. Queries at or past their length see no key.
      key_value_seq_lengths: `[...]`. Keys at or past their length are hidden. Padding may hold anything, NaN too.
      local_window_size: `(left, right)` keeps `p - left <= j <= p + right`. An int means both; None is unbounded.
      q_offset: An int, an integer array `[...]`, or "end" for each item's key length minus its query length.
      segment_ids: `[..., T]`, or a pair `([..., T], [..., S])`. Keeps keys whose id equals the query's.
      soft_cap: Replaces a score by `soft_cap * tanh(score / soft_cap)`.
      sinks: `[H]` logits that join the softmax's denominator and have no value.
      score_mod: `f(score, batch, head, q_pos, kv_pos) -> score` on scalars. It may close over arrays, which get
        gradients. `batch` is the flat index over `...`.
      mask_mod: `f(batch, head, q_pos, kv_pos) -> bool`, likewise; True keeps.
      dropout_rate: The share of weights to drop after the softmax. The rest are scaled up.
      dropout_rng: A PRNG key; needed unless `dropout_rate` is 0.
      dropout_broadcast: Drops the same weights in all batch items and heads.
      deterministic_grad: False allows gradients to be summed in any order, where that is faster.
      precision: Of float32 products, as in `jnp.matmul`.
      implementation: None takes the fastest that can run the call. "cuda", "cuda_sm80", "metal" or "xla" runs that or
        raises.
      return_residual: Also returns the logarithm of the softmax's denominator.

    Returns:
      `out [..., T, H, Dv]` in the query's dtype, or with `return_residual` the pair `(out, lse [..., T, H])`. `lse` is
      float32 (float64 for float64) and differentiable.

    Raises:
      ValueError, TypeError: For a bad argument, or if the named implementation cannot run the call.

    Example:
      >>> query = jnp.ones((2, 128, 8, 64), jnp.bfloat16)
      >>> key = value = jnp.ones((2, 128, 2, 64), jnp.bfloat16)
      >>> dot_product_attention(query, key, value, is_causal=True, local_window_size=32).shape
      (2, 128, 8, 64)
    """
    options = dict(locals())
    with arguments.errors_from(Attention.op):
        operands = Operands(query, key, value)
    return attend(Attention, operands, options)


def attend(kind: type[Attention], operands: Operands, options: dict[str, Any], **fields: Any) -> Any:
    """Runs a problem of this kind, given all of `dot_product_attention`'s options and the kind's own fields."""
    given = types.SimpleNamespace(**options)
    with arguments.errors_from(kind.op):
        operands.add_bias(given.bias)
        operands.add_mask(given.mask)
        operands.add_lengths(given.query_seq_lengths, given.key_value_seq_lengths)
        operands.add_segments(given.segment_ids)
        operands.add_sinks(given.sinks)
        static_scale = operands.add_scale(given.scale)
        rate = operands.add_dropout(given.dropout_rate, given.dropout_rng)
        one_pattern = arguments.flag("dropout_broadcast", given.dropout_broadcast) and rate > 0
        has_modifier = given.score_mod is not None or given.mask_mod is not None
        if has_modifier or (rate > 0 and not one_pattern):
            operands.add_counters()
        window = indices.window(given.local_window_size, arguments.flag("is_causal", given.is_causal))
        static_offset, window = operands.add_positions(given.q_offset, window, are_read=has_modifier or rate > 0)
        traced = modifiers.add(operands, score_mod=given.score_mod, mask_mod=given.mask_mod)
        problem = kind(
            implementation=arguments.implementation(given.implementation),
            precision=arguments.precision(given.precision, operands.dtype),
            scale=static_scale,
            q_offset=static_offset,
            window=window,
            soft_cap=arguments.soft_cap(given.soft_cap),
            score_mod=traced.get("score_mod"),
            mask_mod=traced.get("mask_mod"),
            dropout_rate=rate,
            dropout_broadcast=one_pattern,
            deterministic_grad=arguments.flag("deterministic_grad", given.deterministic_grad),
            **fields,
        )
        return_residual = arguments.flag("return_residual", given.return_residual)
    results = autodiff.apply(problem, operands.arrays)
    return (results["out"], jnp.swapaxes(results["lse"], -1, -2)) if return_residual else results["out"]
