"""`mla_attention` and `sparse_mla_attention`: multi-head latent attention (MLA) for training and prefill."""

import inspect
from typing import Any, Literal, Unpack, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxattn._ops import arguments, attention, traced_options
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._ops.indices import key_indices
from jaxattn._ops.operands import Operands
from jaxattn._ops.options import MlaExtraOptions, MlaOptions, SparseMlaOptions
from jaxattn._problems import Implementation
from jaxattn._problems.mla import MlaAttention, SparseMla
from jaxattn._transforms import autodiff, debugging

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(attention.dot_product_attention).parameters.items()
    if parameter.default is not parameter.empty
}


# fmt: off
@overload
def mla_attention(
    query: ArrayLike, query_pe: ArrayLike, key: ArrayLike, key_pe: ArrayLike, value: ArrayLike,
    *, return_residual: Literal[False] = False, **options: Unpack[MlaOptions],
) -> jax.Array: ...
@overload
def mla_attention(
    query: ArrayLike, query_pe: ArrayLike, key: ArrayLike, key_pe: ArrayLike, value: ArrayLike,
    *, return_residual: Literal[True], **options: Unpack[MlaOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def mla_attention(
    query: ArrayLike, query_pe: ArrayLike, key: ArrayLike, key_pe: ArrayLike, value: ArrayLike,
    *, return_residual: bool, **options: Unpack[MlaOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@overload
def mla_attention(
    query: ArrayLike, query_pe: ArrayLike, key: ArrayLike, key_pe: ArrayLike, value: ArrayLike,
    *, return_max_logit: Literal[True], return_residual: bool = False, **options: Unpack[MlaOptions],
) -> tuple[jax.Array, ...]: ...
@overload
def mla_attention(
    query: ArrayLike, query_pe: ArrayLike, key: ArrayLike, key_pe: ArrayLike, value: ArrayLike,
    *, return_max_logit: bool, return_residual: bool = False, **options: Unpack[MlaOptions],
) -> jax.Array | tuple[jax.Array, ...]: ...
# fmt: on
@debugging.checked_op(MlaAttention.op, "out", "lse")
def mla_attention(
    query: ArrayLike,
    query_pe: ArrayLike,
    key: ArrayLike,
    key_pe: ArrayLike,
    value: ArrayLike,
    *,
    scale: ArrayLike,
    is_causal: bool | jax.Array = True,
    q_offset: ArrayLike | Literal["end"] | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
    **options: Unpack[MlaExtraOptions],
) -> jax.Array | tuple[jax.Array, ...]:
    """Multi-head latent attention (MLA, as in DeepSeek) for training and prefill, with decoupled RoPE.

    This is FlashAttention whose queries and keys have their rotary part in separate arrays, so a score is
    `scale * (query·key + query_pe·key_pe)`. It is differentiable. Shapes use `B` sequences, `T` queries, `S` keys, `H`
    query heads, `G` KV heads, the head dims `D` and `Dv`, and the rotary dim `P`.

    Args:
      query: `[B, T, H, D]`: the queries' part without position encoding, in float16, bfloat16, float32 or float64. The
        other four arrays have the same dtype.
      query_pe: `[B, T, H, P]`: the queries' rotary part, with RoPE already applied.
      key: `[B, S, G, D]`: the keys' part without position encoding. `H` must be a multiple of `G`.
      key_pe: The keys' rotary part: `[B, S, G, P]`, or `[B, S, 1, P]` if all heads share it.
      value: `[B, S, G, Dv]`.
      scale: The softmax scale: a finite number or a traced scalar, such as `(D + P) ** -0.5`.
      is_causal: Whether query `i` sees only the keys up to `q_offset + i`. It is on by default, unlike in
        `dot_product_attention`. It may be traced.
      q_offset: The position of the first query: an int, an integer array `[B]`, or `"end"` if the queries are the last
        tokens, as in chunked prefill. A causal call with `T != S` must give it. Otherwise it is 0 by default.
      return_residual: Whether to also return `lse`, the log-sum-exp: the natural logarithm of the softmax's
        denominator.
      return_max_logit: Whether to also return each head's largest visible score, as QK-clip needs. It has no gradient.
      **options: Any other argument of `dot_product_attention`, by name and with the same meaning: `bias`, `mask`,
        `query_seq_lengths`, `key_value_seq_lengths`, `local_window_size`, `segment_ids`, `block_mask`, `block_size`,
        `soft_cap`, `sinks`, `score_mod`, `mask_mod`, `dropout_rate`, `dropout_rng`, `dropout_broadcast`,
        `deterministic_grad`, `precision` and `implementation`. This op has no Metal kernel.

    Returns:
      The output `[B, T, H, Dv]` in the query's dtype, or a tuple of it and those of `lse` `[B, T, H]` and `max_logit`
        `[B, H]` that were asked for. Those two are float32 (float64 for float64).

    Raises:
      ValueError: If a shape or a static value is invalid, or if the named implementation cannot run the call.
      TypeError: If an option is unknown, or an argument has the wrong type or dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> query = key = value = jnp.ones((2, 16, 4, 128))
      >>> query_pe, key_pe = jnp.ones((2, 16, 4, 64)), jnp.ones((2, 16, 1, 64))
      >>> jaxattn.mla_attention(query, query_pe, key, key_pe, value, scale=192**-0.5).shape
      (2, 16, 4, 128)
    """
    with arguments.errors_from(MlaAttention.op):
        if unknown := sorted(options.keys() - _DEFAULTS.keys()):
            raise BadType(f"{unknown[0]!r} is no option; they are {', '.join(_DEFAULTS)}.")
        operands = Operands(query, key, value)
        shares_rotary_key = _add_rotary(operands, query_pe, key_pe)
        q_offset = _offset(operands, q_offset, traced_options.flag("is_causal", is_causal) is not False)
        own = {"scale": require_scale(scale), "is_causal": is_causal, "q_offset": q_offset}
    all_options = {
        **_DEFAULTS,
        **options,
        **own,
        "return_residual": return_residual,
        "return_max_logit": return_max_logit,
    }
    return attention.attend(MlaAttention, operands, all_options, shares_rotary_key=shares_rotary_key)


# fmt: off
@overload
def sparse_mla_attention(
    query: ArrayLike, query_pe: ArrayLike, key: ArrayLike, key_pe: ArrayLike, value: ArrayLike | None,
    indices: ArrayLike,
    *, return_residual: Literal[False] = False, **options: Unpack[SparseMlaOptions],
) -> jax.Array: ...
@overload
def sparse_mla_attention(
    query: ArrayLike, query_pe: ArrayLike, key: ArrayLike, key_pe: ArrayLike, value: ArrayLike | None,
    indices: ArrayLike,
    *, return_residual: Literal[True], **options: Unpack[SparseMlaOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def sparse_mla_attention(
    query: ArrayLike, query_pe: ArrayLike, key: ArrayLike, key_pe: ArrayLike, value: ArrayLike | None,
    indices: ArrayLike,
    *, return_residual: bool, **options: Unpack[SparseMlaOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
# fmt: on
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
    implementation: Implementation | None = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Sparse top-k MLA, as in DeepSeek Sparse Attention: each query attends only to the keys that it lists.

    A score is `scale * (query·key + query_pe·key_pe)`. Shapes use `B` sequences, `T` queries, `S` keys, `H` query
    heads, `G` KV heads, the head dims `D` and `Dv`, and the rotary dim `P`.

    A key that no query lists may hold anything, NaN too. A query with no valid index gives zeros. The op is
    differentiable. On a GPU the gradients of keys and values are added atomically, so they may vary by rounding between
    runs.

    Args:
      query: `[B, T, H, D]`: the queries' part without position encoding, in float16, bfloat16, float32 or float64. The
        other float arrays have the same dtype.
      query_pe: `[B, T, H, P]`: the queries' rotary part, with RoPE already applied.
      key: `[B, S, G, D]`: the keys' part without position encoding, or the latent. `H` must be a multiple of `G`.
      key_pe: The keys' rotary part: `[B, S, G, P]`, or `[B, S, 1, P]` if all heads share it.
      value: `[B, S, G, Dv]`, or None if the key is the value too, as in the absorbed form.
      indices: `[B, T, G, topk]` integers, in any order: the keys of each query and KV head. An index that is negative,
        `S` or more, or masked by `is_causal` is skipped, so pad short lists with -1. A repeated index counts each time.
      scale: The softmax scale: a finite number or a traced scalar. Pass that of the model before absorption, such as
        `192 ** -0.5`.
      is_causal: Whether query `i` skips the indices above `q_offset + i`.
      q_offset: The position of the first query: an int, an integer array `[B]`, or `"end"` for `S - T`. A causal call
        with `T != S` must give it. Otherwise it is 0 by default.
      precision: The precision of float32 matmuls, as in `jnp.matmul`; other dtypes ignore it. None follows
        `jax.default_matmul_precision`. On a GPU, `"highest"` is true float32 and anything lower is TF32.
      implementation: None picks the fastest implementation that supports the call. A name runs that one or raises:
        `"cuda"` (the best kernel for the GPU), `"cuda_sm80"` (the portable kernels, for Ampere and later) or `"xla"`
        (`jax.numpy`, on any platform). This op has no Metal kernel.
      return_residual: Whether to also return `lse`, the log-sum-exp: the natural logarithm of the softmax's
        denominator.

    Returns:
      The output `[B, T, H, Dv]` in the query's dtype, or with `return_residual` the pair `(out, lse)`. `lse` is
        `[B, T, H]` in float32 (float64 for float64). If `value` is None, `Dv` is `D`.

    Raises:
      ValueError: If a shape or a static value is invalid, or if the named implementation cannot run the call.
      TypeError: If an argument has the wrong type or dtype, or is traced where it must be static.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> query, query_pe = jnp.ones((1, 2, 16, 512)), jnp.ones((1, 2, 16, 64))
      >>> latent, key_pe = jnp.ones((1, 100, 1, 512)), jnp.ones((1, 100, 1, 64))
      >>> indices = jnp.array([[[[0, 98, -1]], [[99, 7, 3]]]])
      >>> jaxattn.sparse_mla_attention(query, query_pe, latent, key_pe, None, indices, scale=0.07, q_offset="end").shape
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
            scale=operands.add_scale(require_scale(scale)),
            q_offset=static_offset,
            window=window,
            shares_rotary_key=shares_rotary_key,
            key_is_value=value is None,
        )
        return_residual = arguments.flag("return_residual", return_residual)
    results = autodiff.apply(problem, operands.arrays)
    return (results["out"], results["lse"]) if return_residual else results["out"]


def require_scale(scale: Any) -> Any:
    if scale is None:
        raise BadType("scale must be a number, because no default fits the absorbed form, but is None.")
    return scale


def _offset(operands: Operands, q_offset: Any, is_causal: bool) -> Any:
    """Returns the offset to use.

    These ops are causal by default, so a default of 0 would mask most of a KV cache from its new tokens.
    """
    if q_offset is not None:
        return q_offset
    if is_causal and operands.q_len != operands.kv_len:
        raise BadValue(
            f"a causal call needs q_offset= when T = {operands.q_len} and S = {operands.kv_len} differ. Pass 'end' if "
            "the queries are the last tokens, 0 if they are the first, or the first query's position."
        )
    return 0


def _add_rotary(operands: Operands, query_pe: Any, key_pe: Any) -> bool:
    """Checks and adds the rotary parts. Returns whether all heads share the rotary key."""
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
