"""`mla_attention` and `sparse_mla_attention`."""

import inspect
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxattn._ops import arguments, attention
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._ops.indices import key_indices
from jaxattn._ops.operands import Operands
from jaxattn._problems.mla import MlaAttention, SparseMla
from jaxattn._transforms import autodiff, debugging

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(attention.dot_product_attention).parameters.items()
    if parameter.default is not parameter.empty
}


@debugging.checked_op(MlaAttention.op, "out", "lse")
def mla_attention(
    query: ArrayLike,
    query_pe: ArrayLike,
    key: ArrayLike,
    key_pe: ArrayLike,
    value: ArrayLike,
    *,
    scale: ArrayLike,
    is_causal: bool = True,
    q_offset: ArrayLike | Literal["end"] | None = None,
    **options: Any,
) -> Any:
    """Multi-head latent attention for training and prefill. A score is `scale * (query·key + query_pe·key_pe)`.

    Args:
      query: `[B, T, H, D]`.
      query_pe: `[B, T, H, P]`: the rotary columns.
      key: `[B, S, G, D]`.
      key_pe: `[B, S, G, P]`, or `[B, S, 1, P]` if all heads share it.
      value: `[B, S, G, Dv]`.
      scale: A number or a traced scalar, such as `(D + P) ** -0.5`.
      is_causal: Unlike in `dot_product_attention`, it is on by default.
      q_offset: As in `dot_product_attention`. A causal call with `T != S` must give it, such as "end" if the queries
        are the last tokens. Otherwise it is 0 by default.
      **options: Any other argument of `dot_product_attention`, by name.

    Returns:
      `out [B, T, H, Dv]` in the query's dtype, or with `return_residual` the pair `(out, lse [B, T, H])`.

    Raises:
      ValueError, TypeError: For a bad argument, or if the named implementation cannot run the call.

    Example:
      >>> query = key = value = jnp.ones((2, 16, 4, 128))
      >>> query_pe, key_pe = jnp.ones((2, 16, 4, 64)), jnp.ones((2, 16, 1, 64))
      >>> mla_attention(query, query_pe, key, key_pe, value, scale=192**-0.5).shape
      (2, 16, 4, 128)
    """
    with arguments.errors_from(MlaAttention.op):
        if unknown := sorted(options.keys() - _DEFAULTS.keys()):
            raise BadType(f"{unknown[0]!r} is no option; they are {', '.join(_DEFAULTS)}.")
        operands = Operands(query, key, value)
        shares_rotary_key = _add_rotary(operands, query_pe, key_pe)
        q_offset = _offset(operands, q_offset, arguments.flag("is_causal", is_causal))
        options = _DEFAULTS | options | {"scale": _required(scale), "is_causal": is_causal, "q_offset": q_offset}
    return attention.attend(MlaAttention, operands, options, shares_rotary_key=shares_rotary_key)


@debugging.checked_op(SparseMla.op, "out", "lse")
def sparse_mla_attention(
    query: ArrayLike,
    query_pe: ArrayLike,
    key: ArrayLike,
    key_pe: ArrayLike,
    value: ArrayLike | None,
    indices: ArrayLike,
    *,
    scale: ArrayLike,
    is_causal: bool = True,
    q_offset: ArrayLike | Literal["end"] | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Multi-head latent attention in which each query lists the keys that it attends to.

    A score is `scale * (query·key + query_pe·key_pe)`. Keys that no query picks may hold anything, NaN too. A query
    with no valid index gives zeros. On a GPU, the gradients of keys and values may vary by rounding between runs.

    Args:
      query: `[B, T, H, D]`.
      query_pe: `[B, T, H, P]`: the rotary columns.
      key: `[B, S, G, D]`.
      key_pe: `[B, S, G, P]`, or `[B, S, 1, P]` if all heads share it.
      value: `[B, S, G, Dv]`, or None if the key is the value too, as in the absorbed form.
      indices: `[B, T, G, topk]` integers, in any order. One that is negative, `S` or more, or hidden by `is_causal` is
        skipped. A repeated one counts each time.
      scale: A number or a traced scalar: that of the model before absorption, such as `192 ** -0.5`.
      is_causal: Query `i` skips indices above `q_offset + i`.
      q_offset: An int, an integer array `[B]`, or "end" for `S - T`. A causal call with `T != S` must give it.
        Otherwise it is 0 by default.
      precision, implementation, return_residual: As in `dot_product_attention`.

    Returns:
      `out [B, T, H, Dv]` in the query's dtype, or with `return_residual` the pair `(out, lse [B, T, H])`.

    Raises:
      ValueError, TypeError: For a bad argument, or if the named implementation cannot run the call.

    Example:
      >>> query, query_pe = jnp.ones((1, 2, 16, 512)), jnp.ones((1, 2, 16, 64))
      >>> latent, key_pe = jnp.ones((1, 100, 1, 512)), jnp.ones((1, 100, 1, 64))
      >>> indices = jnp.array([[[[0, 98, -1]], [[99, 7, 3]]]])
      >>> sparse_mla_attention(query, query_pe, latent, key_pe, None, indices, scale=0.07, q_offset="end").shape
      (1, 2, 16, 512)
    """
    with arguments.errors_from(SparseMla.op):
        operands = Operands(query, key, key if value is None else value)
        if value is None:
            del operands.arrays["value"]
        shares_rotary_key = _add_rotary(operands, query_pe, key_pe)
        _add_indices(operands, indices)
        is_causal = arguments.flag("is_causal", is_causal)
        q_offset = _offset(operands, q_offset, is_causal)
        static_offset, window = operands.add_positions(q_offset, (None, 0 if is_causal else None))
        problem = SparseMla(
            implementation=arguments.implementation(implementation),
            precision=arguments.precision(precision, operands.dtype),
            scale=operands.add_scale(_required(scale)),
            q_offset=static_offset,
            window=window,
            shares_rotary_key=shares_rotary_key,
            key_is_value=value is None,
        )
        return_residual = arguments.flag("return_residual", return_residual)
    results = autodiff.apply(problem, operands.arrays)
    return (results["out"], results["lse"]) if return_residual else results["out"]


def _required(scale: Any) -> Any:
    if scale is None:
        raise BadType("scale must be a number, because no default fits the absorbed form, but is None.")
    return scale


def _offset(operands: Operands, q_offset: Any, is_causal: bool) -> Any:
    """The offset to use. These ops are causal by default, so a default of 0 would hide a cache from its new tokens."""
    if q_offset is not None:
        return q_offset
    if is_causal and operands.q_len != operands.kv_len:
        raise BadValue(
            f"a causal call needs q_offset= when T = {operands.q_len} and S = {operands.kv_len} differ. Pass 'end' if "
            "the queries are the last tokens, 0 if they are the first, or the first query's position."
        )
    return 0


def _add_rotary(operands: Operands, query_pe: Any, key_pe: Any) -> bool:
    """Returns whether all heads share the rotary key."""
    query_pe, key_pe = arguments.floats("query_pe", query_pe), arguments.floats("key_pe", key_pe)
    for name, x in (("query_pe", query_pe), ("key_pe", key_pe)):
        if x.dtype != operands.dtype:
            raise BadType(f"{name} must have the query's dtype, {operands.dtype}, but is {x.dtype}.")
    if query_pe.shape[:-1] != (rows := operands.arrays["query"].shape[:-1]):
        raise BadValue(f"query_pe must have shape [B, T, H, P] with [B, T, H] = {rows}, but has {query_pe.shape}.")
    *keys, kv_heads, _ = operands.arrays["key"].shape
    allowed = dict.fromkeys((*keys, heads, query_pe.shape[-1]) for heads in (kv_heads, 1))
    if key_pe.shape not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise BadValue(f"key_pe must have shape [B, S, G or 1, P] = {wanted}, but has {key_pe.shape}.")
    operands.arrays |= {"query_pe": query_pe, "key_pe": key_pe}
    return key_pe.shape[-2] == 1


def _add_indices(operands: Operands, indices: Any) -> None:
    indices = arguments.integers("indices", indices)
    lists = (*operands.batch, operands.q_len, operands.arrays["key"].shape[-2])
    if indices.shape[:-1] != lists:
        raise BadValue(f"indices must have shape [B, T, G, topk] with [B, T, G] = {lists}, but has {indices.shape}.")
    largest = np.iinfo(np.int32).max
    if isinstance(operands.kv_len, int) and operands.kv_len > largest:
        raise BadValue(f"key may have up to {largest} rows to pick from, but has {operands.kv_len}.")
    operands.arrays["indices"] = key_indices(indices)
