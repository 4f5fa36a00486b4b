"""`decode_attention`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxattn._ops import arguments, caches, indices, modifiers
from jaxattn._problems import MAX_OFFSET
from jaxattn._problems.decode import Decode
from jaxattn._transforms import autodiff, debugging


@debugging.checked_op(Decode.op, "out", "lse")
def decode_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    page_table: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = True,
    local_window_size: int | Sequence[int | None] | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    num_splits: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Attention of a sequence's newest tokens to its cache, which holds those tokens already.

    Query `i` has position `lengths[b] - T + i`. Scores are made as in `dot_product_attention`.

    Args:
      query: `[B, T, H, D]`, where `T` is 1 or a few.
      key_cache: `[B, S, G, D]`, or `[pages, page_size, G, D]` with a `page_table`. In the query's dtype, float8_e4m3fn
        or int8.
      value_cache: Likewise, of width `Dv`.
      lengths: `[B]`: the tokens in use, new ones included. By default `S`. What lies past a length may hold anything.
        A length above `S` still places the queries.
      page_table: `[B, max_pages]`. Token `j` lies in page `page_table[b, j // page_size]`, and is hidden if the
        pool has no such page. `S` is `max_pages * page_size`.
      bias: Added to the scores; broadcasts to `[B, H, T, S]`.
      mask: Bool or integer; nonzero keeps. Broadcasts to `[B, H, T, S]`.
      scale: A number or a traced scalar. By default `D ** -0.5`.
      is_causal: Hides each new token from the new tokens before it.
      local_window_size: As in `dot_product_attention`. Keys before every query's window are not read.
      soft_cap: Replaces a score by `soft_cap * tanh(score / soft_cap)`.
      sinks: `[H]` logits that join the softmax's denominator and have no value.
      score_mod: `f(score, batch, head, q_pos, kv_pos) -> score` on scalars.
      key_scale: A scalar or `[G]` that multiplies the cached keys. An int8 cache needs it.
      value_scale: The same for the values.
      num_splits: None shares the keys of the whole batch evenly over the GPU. A number cuts each sequence into that
        many parts, so that no bit of its result depends on the other sequences.
      precision: Of float32 products, as in `jnp.matmul`.
      implementation: None takes the fastest that can run the call. "cuda", "cuda_sm80" or "xla" runs that or raises.
        Only "xla" has derivatives.
      return_residual: Also returns the logarithm of the softmax's denominator.

    Returns:
      `out [B, T, H, Dv]` in the query's dtype, or with `return_residual` the pair `(out, lse [B, T, H])`.

    Raises:
      ValueError, TypeError: For a bad argument, or if the named implementation cannot run the call.

    Example:
      >>> query = jnp.ones((2, 1, 8, 64), jnp.bfloat16)
      >>> pool = jnp.ones((10, 16, 2, 64), jnp.bfloat16)
      >>> table = jnp.array([[4, 7, 0], [2, 0, 0]])
      >>> decode_attention(query, pool, pool, jnp.array([20, 3]), page_table=table).shape
      (2, 1, 8, 64)
    """
    with arguments.errors_from(Decode.op):
        operands = caches.CacheOperands(query, lengths, page_table)
        operands.add_keys_and_values(key_cache, value_cache)
        operands.add_cache_scales(key_scale, value_scale)
        operands.add_bias(bias)
        operands.add_mask(mask)
        operands.add_sinks(sinks)
        static_scale = operands.add_scale(scale)
        if score_mod is not None:
            operands.add_counters()
        window = indices.window(local_window_size, arguments.flag("is_causal", is_causal))
        left, right = (side and min(side, MAX_OFFSET) for side in window)
        problem = Decode(
            implementation=arguments.implementation(implementation),
            precision=arguments.precision(precision, operands.dtype),
            scale=static_scale,
            window=(left, right),
            soft_cap=arguments.soft_cap(soft_cap),
            score_mod=modifiers.add(operands, score_mod=score_mod).get("score_mod"),
            is_paged=operands.is_paged,
            num_splits=None if num_splits is None else caches.positive_int("num_splits", num_splits),
        )
        return_residual = arguments.flag("return_residual", return_residual)
    results = autodiff.apply(problem, operands.arrays)
    return (results["out"], results["lse"]) if return_residual else results["out"]
