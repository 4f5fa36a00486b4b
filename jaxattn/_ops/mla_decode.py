"""`mla_decode` and `mla_decode_partials`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn._ops import arguments, caches
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._problems.decode import MlaDecode, MlaDecodePartials
from jaxattn._transforms import autodiff, debugging


@debugging.checked_op(MlaDecode.op, "out", "lse")
def mla_decode(
    query: ArrayLike,
    query_pe: ArrayLike,
    latent: ArrayLike,
    key_pe: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    scale: ArrayLike,
    page_table: ArrayLike | None = None,
    output_scale: ArrayLike = 1.0,
    num_splits: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Decoding with multi-head latent attention in its absorbed form: one latent is key and value for all heads.

    A score is `scale * (query·latent + query_pe·key_pe)`. Attention is causal. Positions, `lengths`, `page_table`,
    `num_splits`, `precision`, `implementation` and `return_residual` are as in `decode_attention`.

    Args:
      query: `[B, T, H, D]`, where `T` is 1 or a few.
      query_pe: `[B, T, H, P]`: the rotary columns.
      latent: `[B, S, D]`, or `[pages, page_size, D]` with a `page_table`.
      key_pe: `[B, S, P]` or `[pages, page_size, P]`.
      scale: A number or a traced scalar: that of the model before absorption, such as `192 ** -0.5`.
      output_scale: A number or a traced scalar that multiplies `out`, but not `lse`.

    Returns:
      `out [B, T, H, D]` in the query's dtype, or with `return_residual` the pair `(out, lse [B, T, H])`.

    Example:
      >>> query, query_pe = jnp.ones((2, 1, 16, 512)), jnp.ones((2, 1, 16, 64))
      >>> latent, key_pe = jnp.ones((2, 100, 512)), jnp.ones((2, 100, 64))
      >>> mla_decode(query, query_pe, latent, key_pe, jnp.array([100, 7]), scale=192**-0.5).shape
      (2, 1, 16, 512)
    """
    with arguments.errors_from(MlaDecode.op):
        operands = caches.CacheOperands(query, lengths, page_table)
        operands.add_latent(query_pe, latent, key_pe)
        if not (isinstance(output_scale, int | float) and output_scale == 1):
            operands.add_head_scales("value_scale", "output_scale", output_scale)
        problem = MlaDecode(
            **_options(operands, scale, precision, implementation),
            num_splits=None if num_splits is None else caches.positive_int("num_splits", num_splits),
        )
        return_residual = arguments.flag("return_residual", return_residual)
    results = autodiff.apply(problem, operands.arrays)
    return (results["out"], results["lse"]) if return_residual else results["out"]


@debugging.checked_op(MlaDecodePartials.op, "out", "lse")
def mla_decode_partials(
    query: ArrayLike,
    query_pe: ArrayLike,
    latent: ArrayLike,
    key_pe: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    scale: ArrayLike,
    num_splits: int,
    split_length: int | None = None,
    page_table: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`mla_decode` over each of several runs of keys. `merge_attention` joins the results.

    Args:
      num_splits: How many runs.
      split_length: Run `n` holds so many keys from `n * split_length` on. By default `ceil(S / num_splits)`. The runs
        must cover all `S` keys. One that lies past a sequence's length gives zeros, and minus infinity as its `lse`.

    Returns:
      `outs [num_splits, B, T, H, D]` and `lses [num_splits, B, T, H]`, in float32 (float64 for float64).

    Example:
      >>> query, query_pe = jnp.ones((2, 1, 16, 512)), jnp.ones((2, 1, 16, 64))
      >>> latent, key_pe = jnp.ones((2, 100, 512)), jnp.ones((2, 100, 64))
      >>> outs, lses = mla_decode_partials(query, query_pe, latent, key_pe, scale=192**-0.5, num_splits=4)
      >>> outs.shape
      (4, 2, 1, 16, 512)
    """
    with arguments.errors_from(MlaDecodePartials.op):
        operands = caches.CacheOperands(query, lengths, page_table)
        operands.add_latent(query_pe, latent, key_pe)
        count, capacity = caches.positive_int("num_splits", num_splits), operands.kv_len
        length = -(-capacity // count) if split_length is None else caches.positive_int("split_length", split_length)
        if split_length is not None and jax.core.max_dim(count * length, capacity) != count * length:
            raise BadValue(f"num_splits = {count} times split_length = {length} must cover all S = {capacity} keys.")
        length = jax.core.min_dim(length, capacity)
        problem = MlaDecodePartials(**_options(operands, scale, precision, implementation), split_length=length)
    arrays = {name: jnp.expand_dims(x, 0) for name, x in operands.arrays.items()}
    arrays["first_key"] = _first_keys(count, length, capacity)
    results = autodiff.apply(problem, arrays)
    return results["out"], results["lse"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _first_keys(count: int, length: int, capacity: int) -> jax.Array:
    """`[count, 1]`. The sizes may be symbolic, and `count * length` may exceed int32."""
    splits = jnp.minimum(jnp.arange(count, dtype=np.int32), capacity // jax.core.max_dim(length, 1) + 1)
    return jnp.minimum(splits * length, capacity)[:, None]


def _options(operands: caches.CacheOperands, scale: Any, precision: Any, implementation: Any) -> dict[str, Any]:
    if scale is None:
        raise BadType("scale must be a number, because no default fits the absorbed form, but is None.")
    return {
        "implementation": arguments.implementation(implementation),
        "precision": arguments.precision(precision, operands.dtype),
        "scale": operands.add_scale(scale),
        "window": (None, 0),
        "is_paged": operands.is_paged,
    }
