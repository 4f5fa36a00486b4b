"""`mla_decode` and `mla_decode_partials`: multi-head latent attention (MLA) decoding from a latent KV cache."""

import dataclasses
import functools
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn._ops import arguments, caches, listed_tokens, mla
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._ops.options import MlaDecodeOptions
from jaxattn._problems import Implementation, accumulator_dtype
from jaxattn._problems.decode import MlaDecode, MlaDecodePartials
from jaxattn._transforms import autodiff, debugging


# fmt: off
@overload
def mla_decode(
    query: ArrayLike, query_pe: ArrayLike, latent: ArrayLike, key_pe: ArrayLike, lengths: ArrayLike | None = None,
    *, return_residual: Literal[False] = False, **options: Unpack[MlaDecodeOptions],
) -> jax.Array: ...
@overload
def mla_decode(
    query: ArrayLike, query_pe: ArrayLike, latent: ArrayLike, key_pe: ArrayLike, lengths: ArrayLike | None = None,
    *, return_residual: Literal[True], **options: Unpack[MlaDecodeOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def mla_decode(
    query: ArrayLike, query_pe: ArrayLike, latent: ArrayLike, key_pe: ArrayLike, lengths: ArrayLike | None = None,
    *, return_residual: bool, **options: Unpack[MlaDecodeOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
# fmt: on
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
    query_seq_lengths: ArrayLike | None = None,
    indices: ArrayLike | None = None,
    latent_scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    output_scale: ArrayLike = 1.0,
    num_splits: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """MLA decoding (as in FlashMLA) from a contiguous or paged latent KV cache, in the absorbed form.

    One latent vector for each token is the key and the value of all heads. A score is
    `scale * (query·latent + query_pe·key_pe)`. Shapes use `B` sequences, `T` new tokens, room for `S` keys, `H` heads,
    the latent dim `D` and the rotary dim `P`.

    Write the new tokens to the caches first, with `update_cache`. Attention is causal, and query `i` of sequence `b`
    has position `lengths[b] - T + i`. The kernels have no backward pass. With `implementation` None or `"xla"`,
    derivatives run in `jax.numpy`; with a kernel's name they raise.

    Args:
      query: `[B, T, H, D]`: the absorbed queries, in float16, bfloat16, float32 or float64. `T` is 1 or a few. The
        other float arrays have the same dtype.
      query_pe: `[B, T, H, P]`: the queries' rotary part, with RoPE already applied.
      latent: The latent cache: `[B, S, D]`, or a pool `[pages, page_size, D]` with a `page_table`. It may be
        float8_e4m3fn.
      key_pe: The cache of rotary keys: `[B, S, P]` or `[pages, page_size, P]`.
      lengths: `[B]` integers: the tokens in each sequence's cache, the new ones included. By default `S`. What lies
        past a length is ignored, NaN too. A length above `S` still sets the queries' positions.
      scale: The softmax scale: a finite number or a traced scalar. Pass that of the model before absorption, such as
        `192 ** -0.5`.
      page_table: `[B, max_pages]` integers, for a paged cache. Token `j` of sequence `b` lies in page
        `page_table[b, j // page_size]`, and is masked if the pool has no such page. `S` is then
        `max_pages * page_size`.
      query_seq_lengths: `[B]` integers, for padded queries: only the first so many of the `T` are real, as with
        `update_cache(lengths=)`. Query `i` then has position `lengths[b] - query_seq_lengths[b] + i`. The others see no
        key, and may hold NaN.
      indices: `[B, T, topk]` integers, in any order: each query attends only to these positions of its sequence, as in
        DeepSeek Sparse Attention. One that is negative or past the query's position is skipped, so pad short lists
        with -1. A repeated index counts each time. A token that a query does not list is not read for it.
      latent_scale: What a float8 latent is multiplied by: a scalar, or an array of the latent's shape but with `n` on
        the last axis, one scale for each `D / n` columns. The product is rounded to the query's precision.
      sinks: `[H]` floats: attention sinks. Each is a logit that joins its head's softmax, and has no value.
      output_scale: A number or a traced scalar that multiplies `out`, but not `lse`.
      num_splits: The split-KV schedule. None balances the keys of the whole batch over the GPU, so a sequence's last
        bits depend on the other lengths. A number cuts each sequence into that many splits, which makes its result
        independent of the rest of the batch.
      precision: The precision of float32 matmuls, as in `jnp.matmul`; other dtypes ignore it. None follows
        `jax.default_matmul_precision`. On a GPU, `"highest"` is true float32 and anything lower is TF32.
      implementation: None picks the fastest implementation that supports the call. A name runs that one or raises:
        `"cuda"` (the best kernel for the GPU), `"cuda_sm80"` (the portable kernels, for Ampere and later), `"metal"` or
        `"metal_scalar"` (Apple silicon), or `"xla"` (`jax.numpy`, on any platform).
      return_residual: Whether to also return `lse`, the log-sum-exp: the natural logarithm of the softmax's
        denominator.

    Returns:
      The output `[B, T, H, D]` in the query's dtype, or with `return_residual` the pair `(out, lse)`. `lse` is
        `[B, T, H]` in float32 (float64 for float64).

    Raises:
      ValueError: If a shape or a static value is invalid, or if the named implementation cannot run the call.
      TypeError: If an argument has the wrong type or dtype, or is traced where it must be static.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> query, query_pe = jnp.ones((2, 1, 16, 512)), jnp.ones((2, 1, 16, 64))
      >>> latent, key_pe = jnp.ones((2, 100, 512)), jnp.ones((2, 100, 64))
      >>> jaxattn.mla_decode(query, query_pe, latent, key_pe, jnp.array([100, 7]), scale=192**-0.5).shape
      (2, 1, 16, 512)
    """
    with arguments.errors_from(MlaDecode.op):
        operands = caches.CacheOperands(query, lengths, page_table, query_seq_lengths)
        operands.add_latent(query_pe, latent, key_pe)
        _add_latent_scale(operands, latent_scale)
        operands.add_sinks(sinks)
        if not (isinstance(output_scale, int | float) and output_scale == 1):
            operands.add_head_scales("value_scale", "output_scale", output_scale)
        problem = MlaDecode(
            **_options(operands, scale, precision, implementation),
            num_splits=None if num_splits is None else arguments.positive_int("num_splits", num_splits),
        )
        return_residual = arguments.flag("return_residual", return_residual)
        arrays = operands.arrays if indices is None else listed_tokens.as_sequences(operands, indices)
    if indices is None:
        results = autodiff.apply(problem, arrays)
    else:
        results = autodiff.apply(dataclasses.replace(problem, is_paged=True), arrays)
        results = {name: jnp.squeeze(x, 2) for name, x in results.items()}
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
    query_seq_lengths: ArrayLike | None = None,
    latent_scale: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Split-KV MLA decoding that returns each split's partial output and log-sum-exp, without combining them.

    `merge_attention` combines the results into those of `mla_decode`, which splits and combines by itself. Use this
    function to combine elsewhere, such as across devices. Shapes use `B` sequences, `T` new tokens, room for `S` keys,
    `H` heads, the latent dim `D` and the rotary dim `P`. Attention is causal, and query `i` of sequence `b` has
    position `lengths[b] - T + i`.

    Args:
      query: `[B, T, H, D]`: the absorbed queries, in float16, bfloat16, float32 or float64. `T` is 1 or a few. The
        other float arrays have the same dtype.
      query_pe: `[B, T, H, P]`: the queries' rotary part, with RoPE already applied.
      latent: The latent cache: `[B, S, D]`, or a pool `[pages, page_size, D]` with a `page_table`. It may be
        float8_e4m3fn.
      key_pe: The cache of rotary keys: `[B, S, P]` or `[pages, page_size, P]`.
      lengths: `[B]` integers: the tokens in each sequence's cache, the new ones included. By default `S`. What lies
        past a length is ignored, NaN too. A length above `S` still sets the queries' positions.
      scale: The softmax scale: a finite number or a traced scalar. Pass that of the model before absorption, such as
        `192 ** -0.5`.
      num_splits: The static number of splits.
      split_length: The static number of keys in a split; split `n` starts at key `n * split_length`. By default
        `ceil(S / num_splits)`. The splits must cover all `S` keys.
      page_table: `[B, max_pages]` integers, for a paged cache. Token `j` of sequence `b` lies in page
        `page_table[b, j // page_size]`, and is masked if the pool has no such page. `S` is then
        `max_pages * page_size`.
      query_seq_lengths: `[B]` integers, for padded queries: only the first so many of the `T` are real, as with
        `update_cache(lengths=)`. Query `i` then has position `lengths[b] - query_seq_lengths[b] + i`. The others see no
        key, and may hold NaN.
      latent_scale: What a float8 latent is multiplied by: a scalar, or an array of the latent's shape but with `n` on
        the last axis, one scale for each `D / n` columns. The product is rounded to the query's precision.
      precision: The precision of float32 matmuls, as in `jnp.matmul`; other dtypes ignore it. None follows
        `jax.default_matmul_precision`. On a GPU, `"highest"` is true float32 and anything lower is TF32.
      implementation: None picks the fastest implementation that supports the call. A name runs that one or raises:
        `"cuda"` (the best kernel for the GPU), `"cuda_sm80"` (the portable kernels, for Ampere and later), `"metal"` or
        `"metal_scalar"` (Apple silicon), or `"xla"` (`jax.numpy`, on any platform).

    Returns:
      The pair `(outs, lses)`, of shapes `[num_splits, B, T, H, D]` and `[num_splits, B, T, H]`, both in float32
        (float64 for float64). A split that lies past its sequence's length has zeros in `outs` and `-inf` in `lses`.

    Raises:
      ValueError: If a shape or a static value is invalid, or if the named implementation cannot run the call.
      TypeError: If an argument has the wrong type or dtype, or is traced where it must be static.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> query, query_pe = jnp.ones((2, 1, 16, 512)), jnp.ones((2, 1, 16, 64))
      >>> latent, key_pe = jnp.ones((2, 100, 512)), jnp.ones((2, 100, 64))
      >>> outs, lses = jaxattn.mla_decode_partials(query, query_pe, latent, key_pe, scale=192**-0.5, num_splits=4)
      >>> outs.shape
      (4, 2, 1, 16, 512)
      >>> jaxattn.merge_attention(outs, lses)[0].shape
      (2, 1, 16, 512)
    """
    with arguments.errors_from(MlaDecodePartials.op):
        operands = caches.CacheOperands(query, lengths, page_table, query_seq_lengths)
        operands.add_latent(query_pe, latent, key_pe)
        _add_latent_scale(operands, latent_scale)
        count, capacity = arguments.positive_int("num_splits", num_splits), operands.kv_len
        length = -(-capacity // count) if split_length is None else arguments.positive_int("split_length", split_length)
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
    """Returns each split's first key, as `[count, 1]`.

    The sizes may be symbolic, and `count * length` may exceed int32.
    """
    splits = jnp.minimum(jnp.arange(count, dtype=np.int32), capacity // jax.core.max_dim(length, 1) + 1)
    return jnp.minimum(splits * length, capacity)[:, None]


def _add_latent_scale(operands: caches.CacheOperands, scale: Any) -> None:
    """Adds the scales with the axes of a cache, which all have size 1 for a scalar."""
    if scale is None:
        return
    latent = operands.arrays["key"]
    if latent.dtype == operands.dtype:
        raise BadType(f"latent_scale is for a float8_e4m3fn latent, but latent is {latent.dtype}.")
    scale, tokens = arguments.array("latent_scale", scale), latent.shape[-4:-2]
    if scale.shape in ((), (1,)):
        scale = caches.head_scales("latent_scale", scale, 1, operands.dtype)
        operands.arrays["latent_scale"] = jnp.expand_dims(scale, range(latent.ndim - 1))
        return
    if not jnp.issubdtype(scale.dtype, jnp.floating):
        raise BadType(f"latent_scale must have a float dtype, but is {scale.dtype}.")
    if scale.shape[:-1] != tokens or scale.shape[-1] == 0 or operands.head_dim % scale.shape[-1] != 0:
        raise BadValue(
            f"latent_scale must be a scalar or have shape {caches.layout(operands.is_paged, 'n')}, with latent's rows, "
            f"{tokens}, and an n that divides D = {operands.head_dim}; but it has {scale.shape}."
        )
    scale = arguments.on_device(scale, accumulator_dtype(operands.dtype))
    operands.arrays["latent_scale"] = jnp.expand_dims(scale, (0, 3) if operands.is_paged else 2)


def _options(operands: caches.CacheOperands, scale: Any, precision: Any, implementation: Any) -> dict[str, Any]:
    """Returns the fields that the two problems share."""
    mla.require_scale(scale)
    return {
        "implementation": arguments.implementation(implementation),
        "precision": arguments.precision(precision, operands.dtype),
        "scale": operands.add_scale(scale),
        "window": (None, 0),
        "is_paged": operands.is_paged,
    }
