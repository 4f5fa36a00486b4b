"""`decode_attention`: checks its arguments and builds its `Decode` problem."""

from typing import Any, Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from jaxattn._ops import arguments, caches, indices, modifiers
from jaxattn._ops.options import DecodeOptions, ScoreMod, WindowSize
from jaxattn._problems import MAX_OFFSET, Implementation
from jaxattn._problems.decode import Decode
from jaxattn._transforms import autodiff, debugging


# fmt: off
@overload
def decode_attention(
    query: ArrayLike, key_cache: ArrayLike, value_cache: ArrayLike | None, lengths: ArrayLike | None = None,
    *, return_residual: Literal[False] = False, **options: Unpack[DecodeOptions],
) -> jax.Array: ...
@overload
def decode_attention(
    query: ArrayLike, key_cache: ArrayLike, value_cache: ArrayLike | None, lengths: ArrayLike | None = None,
    *, return_residual: Literal[True], **options: Unpack[DecodeOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def decode_attention(
    query: ArrayLike, key_cache: ArrayLike, value_cache: ArrayLike | None, lengths: ArrayLike | None = None,
    *, return_residual: bool, **options: Unpack[DecodeOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
# fmt: on
@debugging.checked_op(Decode.op, "out", "lse")
def decode_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    lengths: ArrayLike | None = None,
    *,
    page_table: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = True,
    local_window_size: WindowSize | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    num_splits: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Flash-decoding from a contiguous or paged KV cache, with GQA, sliding windows and FP8 or INT8 caches.

    Runs one or a few new tokens of each sequence against its cache. Write their keys and values there first, with
    `update_cache`. Shapes use `B` sequences, `T` new tokens, room for `S` keys, `H` query heads, `G` KV heads and the
    head dims `D` and `Dv`.

    Query `i` of sequence `b` has position `p = lengths[b] - T + i`, and key `j` has position `j`. A score is made in
    this order: `scale * q·k`, `soft_cap`, `score_mod`, `+ bias`, then the masks. A query that sees no key gives zeros.

    The kernels have no backward pass. With `implementation` None or `"xla"`, derivatives run in `jax.numpy`; with a
    kernel's name they raise.

    Args:
      query: `[B, T, H, D]`, in float16, bfloat16, float32 or float64. `T` is 1, or a few for speculative decoding.
      key_cache: `[B, S, G, D]`, or a pool `[pages, page_size, G, D]` with a `page_table`. It has the query's dtype,
        float8_e4m3fn or int8. `H` must be a multiple of `G`. Pages may have any size, and sequences may share them.
      value_cache: `[B, S, G, Dv]` or `[pages, page_size, G, Dv]`, in the query's dtype, float8_e4m3fn or int8. None
        means that `key_cache` is fused: it has `2 G` heads, each KV head's key and then its value. It is read in place.
      lengths: `[B]` integers: the tokens in each sequence's cache, the new ones included. By default `S`. What lies
        past a length is ignored, NaN too. A length above `S` still sets the queries' positions.
      page_table: `[B, max_pages]` integers, for a paged cache. Token `j` of sequence `b` lies in page
        `page_table[b, j // page_size]`, and is masked if the pool has no such page. `S` is then
        `max_pages * page_size`.
      query_seq_lengths: `[B]` integers, for padded queries: only the first so many of the `T` are real, as with
        `update_cache(lengths=)`. Query `i` then has position `lengths[b] - query_seq_lengths[b] + i`. The others see no
        key, and may hold NaN.
      bias: An array that is added to the scores, and broadcasts to `[B, H, T, S]`. `-inf` masks a key.
      mask: A bool or integer array that broadcasts to `[B, H, T, S]`. Nonzero keeps a key.
      scale: The softmax scale, which multiplies `q·k`: a finite number or a traced scalar. By default `D ** -0.5`.
      is_causal: Whether to keep only the keys `j <= p`, so that a new token does not see the new tokens after it.
      local_window_size: A static sliding window. `(left, right)` keeps the keys `p - left <= j <= p + right`. An int
        sets both sides, and None leaves a side unbounded. Keys before every query's window are not read, so their pages
        can be reused.
      soft_cap: Logit soft-capping: a positive static number `c` replaces each score by `c * tanh(score / c)`.
      sinks: Attention sinks, `[H]`: one logit for each head, which joins the softmax's denominator and has no value.
      score_mod: A function `(score, batch, head, q_pos, kv_pos) -> score` of scalars, as in FlexAttention. It may close
        over arrays.
      key_scale: The dequantisation scale that multiplies the cached keys: a scalar or `[G]`. Pass the `scale` that
        `update_cache` was given. An int8 cache needs it.
      value_scale: The dequantisation scale of the cached values, in the same form as `key_scale`.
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
      The output `[B, T, H, Dv]` in the query's dtype, or with `return_residual` the pair `(out, lse)`. `lse` is
        `[B, T, H]` in float32 (float64 for float64).

    Raises:
      ValueError: If a shape or a static value is invalid, or if the named implementation cannot run the call.
      TypeError: If an argument has the wrong type or dtype, or is traced where it must be static.

    Examples:
      Two sequences of 20 and 3 tokens, in a pool of 10 pages of 16 tokens:

      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> query = jnp.ones((2, 1, 8, 64), jnp.bfloat16)
      >>> pool = jnp.ones((10, 16, 2, 64), jnp.bfloat16)
      >>> table = jnp.array([[4, 7, 0], [2, 0, 0]])
      >>> jaxattn.decode_attention(query, pool, pool, jnp.array([20, 3]), page_table=table).shape
      (2, 1, 8, 64)
    """
    with arguments.errors_from(Decode.op):
        operands = caches.CacheOperands(query, lengths, page_table, query_seq_lengths)
        operands.add_keys_and_values(key_cache, value_cache)
        operands.add_cache_scales(key_scale, value_scale)
        operands.add_bias(bias)
        operands.add_mask(mask)
        operands.add_sinks(sinks)
        window = indices.window(local_window_size, arguments.flag("is_causal", is_causal))
        problem = problem_of(
            Decode, operands, window, scale, soft_cap, score_mod, num_splits, precision, implementation
        )
        return_residual = arguments.flag("return_residual", return_residual)
    results = autodiff.apply(problem, operands.arrays)
    return (results["out"], results["lse"]) if return_residual else results["out"]


def problem_of(
    kind: type[Decode],
    operands: caches.CacheOperands,
    window: indices.Window,
    scale: Any,
    soft_cap: Any,
    score_mod: Any,
    num_splits: Any,
    precision: Any,
    implementation: Any,
) -> Decode:
    """Checks the options that `ragged_paged_attention` has too, and builds the problem. Add other operands first."""
    static_scale = operands.add_scale(scale)
    if score_mod is not None:
        operands.add_batch_and_head_indices()
    left, right = (side and min(side, MAX_OFFSET) for side in window)
    return kind(
        implementation=arguments.implementation(implementation),
        precision=arguments.precision(precision, operands.dtype),
        scale=static_scale,
        window=(left, right),
        soft_cap=arguments.soft_cap(soft_cap),
        score_mod=modifiers.add(operands, score_mod=score_mod).get("score_mod"),
        is_paged=operands.is_paged,
        is_fused="value" not in operands.arrays,
        num_splits=None if num_splits is None else arguments.positive_int("num_splits", num_splits),
    )
