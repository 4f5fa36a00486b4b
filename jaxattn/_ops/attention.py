"""`dot_product_attention`: checks its arguments and builds its `Attention` problem."""

import functools
import types
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn._ops import arguments, mask_terms, modifiers, traced_options
from jaxattn._ops.operands import Operands
from jaxattn._ops.options import AttentionOptions, MaskMod, ScoreMod, SegmentIds, TracedWindowSize
from jaxattn._problems import Attention, Implementation, accumulator_dtype
from jaxattn._transforms import autodiff, debugging


# fmt: off
@overload
def dot_product_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None = None, mask: ArrayLike | None = None,
    *, return_residual: Literal[False] = False, **options: Unpack[AttentionOptions],
) -> jax.Array: ...
@overload
def dot_product_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None = None, mask: ArrayLike | None = None,
    *, return_residual: Literal[True], **options: Unpack[AttentionOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def dot_product_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None = None, mask: ArrayLike | None = None,
    *, return_residual: bool, **options: Unpack[AttentionOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@overload
def dot_product_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None = None, mask: ArrayLike | None = None,
    *, return_max_logit: Literal[True], return_residual: bool = False, **options: Unpack[AttentionOptions],
) -> tuple[jax.Array, ...]: ...
@overload
def dot_product_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None = None, mask: ArrayLike | None = None,
    *, return_max_logit: bool, return_residual: bool = False, **options: Unpack[AttentionOptions],
) -> jax.Array | tuple[jax.Array, ...]: ...
# fmt: on
@debugging.checked_op(Attention.op, "out", "lse")
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool | jax.Array = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: TracedWindowSize | None = None,
    q_offset: ArrayLike | Literal["end"] = 0,
    segment_ids: SegmentIds | None = None,
    block_mask: ArrayLike | None = None,
    block_size: int | tuple[int, int] = 128,
    soft_cap: float | jax.Array | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    dropout_broadcast: bool = False,
    deterministic_grad: bool = True,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
) -> jax.Array | tuple[jax.Array, ...]:
    """FlashAttention for training and prefill, with GQA, causal and sliding-window masks, biases and dropout.

    Computes `softmax(scale * Q Kᵀ) V` in memory linear in the sequence length. It accepts the arguments of
    `jax.nn.dot_product_attention`. Shapes use `T` queries, `S` keys, `H` query heads, `G` KV heads and the head dims
    `D` and `Dv`; `...` is any number of batch axes, or none.

    Query `i` has position `p = q_offset + i`, and key `j` has position `j`. A score is made in this order:

    1. `scale * q·k`
    2. `soft_cap`
    3. `score_mod`
    4. `+ bias`
    5. all the masks, ANDed

    The softmax follows, with any `sinks` in its denominator, and then dropout. A query that sees no key gives zeros.
    Gradients flow from both `out` and `lse` to `query`, `key`, `value`, `bias`, `sinks`, a traced `scale` or
    `soft_cap`, and the arrays that `score_mod` captures.

    Args:
      query: `[..., T, H, D]`, in float16, bfloat16, float32 or float64.
      key: `[..., S, G, D]`, in the query's dtype. `H` must be a multiple of `G`, and query head `h` reads KV head
        `h // (H // G)`. `G < H` is grouped-query attention (GQA), and `G = 1` is multi-query attention (MQA).
      value: `[..., S, G, Dv]`, in the query's dtype.
      bias: An array of any float dtype that is added to the scores. It broadcasts to `[..., H, T, S]` and is never
        expanded in memory. `-inf` masks a key; `finfo.min` acts as in a plain softmax.
      mask: A bool or integer array that broadcasts to `[..., H, T, S]`. Nonzero keeps a key. For a float mask, pass
        `mask > 0`.
      scale: The softmax scale, which multiplies `q·k`: a finite number or a traced scalar. By default `D ** -0.5`.
      is_causal: Whether to keep only the keys `j <= p`. It may be traced.
      query_seq_lengths: `[...]` integers. A query at or past its sequence's length is padding, and sees no key.
      key_value_seq_lengths: `[...]` integers. A key at or past its sequence's length is padding, and is masked. Padding
        may hold anything, NaN too.
      local_window_size: A sliding window. `(left, right)` keeps the keys `p - left <= j <= p + right`. An int sets
        both sides, and None leaves a side unbounded. A side may be a traced scalar, which is unbounded if negative.
      q_offset: The position of the first query: an int, an integer array `[...]`, or `"end"`. That is each sequence's
        key length minus its query length, so that the last query lines up with the last key (bottom-right alignment).
      segment_ids: Document ids for packed sequences: `[..., T]`, or a pair `([..., T], [..., S])`. A query sees only
        the keys with its own id. Ids may be any integers, in any order.
      block_mask: A bool array for block-sparse attention, which broadcasts to `[..., H, ceil(T / rows),
        ceil(S / columns)]`. Query `i` sees key `j` only where `block_mask[..., i // rows, j // columns]` is true. It
        may be computed on the device. The time follows the blocks that are kept.
      block_size: The `(rows, columns)` of a block, or one int for both. Any size is right; multiples of 64 are fast.
      soft_cap: Logit soft-capping: a positive number `c` replaces each score by `c * tanh(score / c)`. It may be a
        traced scalar, which is no cap if 0. A static cap is faster.
      sinks: Attention sinks, `[H]`: one logit for each head, which joins the softmax's denominator and has no value.
      score_mod: A function `(score, batch, head, q_pos, kv_pos) -> score` of scalars, as in FlexAttention, for ALiBi
        and the like. It may close over arrays. `batch` is the flat index over `...`, and `q_pos` is `p`.
      mask_mod: A function `(batch, head, q_pos, kv_pos) -> bool` of scalars; True keeps a key. It may close over
        arrays.
      dropout_rate: The static probability of dropping an attention weight, at least 0 and below 1. Kept weights are
        divided by `1 - dropout_rate`. Dropout does not affect `lse`.
      dropout_rng: One PRNG key, typed or legacy, which is needed unless `dropout_rate` is 0. Whether a weight is
        dropped depends only on this key and on `(batch, head, p, j)`, so a call on some of the queries drops what the
        whole call drops. Inside `vmap`, `pmap` and `shard_map`, give each instance its own key. The random bits may
        change between releases.
      dropout_broadcast: Whether all sequences and heads share one dropout mask, as in Flax.
      deterministic_grad: Whether gradients must repeat bit for bit, as outputs always do. False allows an unordered sum
        where that is faster.
      precision: The precision of float32 matmuls, as in `jnp.matmul`; other dtypes ignore it. None follows
        `jax.default_matmul_precision`. On a GPU, `"highest"` is true float32 and anything lower is TF32.
      implementation: None picks the fastest implementation that supports the call. A name runs that one or raises:
        `"cuda"` (the best kernel for the GPU), `"cuda_sm80"` (the portable kernels, for Ampere and later), `"metal"` or
        `"metal_scalar"` (Apple silicon), or `"xla"` (`jax.numpy`, on any platform).
      return_residual: Whether to also return `lse`, the log-sum-exp: the natural logarithm of the softmax's
        denominator.
      return_max_logit: Whether to also return each head's largest visible score, as QK-clip needs. Sinks do not count,
        and a head that sees no key gives `-inf`. It has no gradient.

    Returns:
      The output `[..., T, H, Dv]` in the query's dtype, or a tuple of it and those of `lse` `[..., T, H]` and
        `max_logit` `[..., H]` that were asked for. Those two are float32 (float64 for float64). For a query that sees
        no key, `lse` is `-inf`, or the sink.

    Raises:
      ValueError: If a shape or a static value is invalid, or if the named implementation cannot run the call.
      TypeError: If an argument has the wrong type or dtype, or is traced where it must be static.

    Examples:
      Causal GQA with 8 query heads, 2 KV heads and a sliding window:

      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> query = jnp.ones((2, 128, 8, 64), jnp.bfloat16)
      >>> key = value = jnp.ones((2, 128, 2, 64), jnp.bfloat16)
      >>> jaxattn.dot_product_attention(query, key, value, is_causal=True, local_window_size=32).shape
      (2, 128, 8, 64)
    """
    options = dict(locals())
    with arguments.errors_from(Attention.op):
        operands = Operands(query, key, value)
    return attend(Attention, operands, options)


def attend(
    kind: type[Attention], operands: Operands, options: dict[str, Any], **fields: Any
) -> jax.Array | tuple[jax.Array, ...]:
    """Builds and runs a problem of this kind, from all of `dot_product_attention`'s options and its own `fields`."""
    with arguments.errors_from(kind.op):
        problem = build_problem(kind, operands, options, **fields)
        return_residual = arguments.flag("return_residual", options["return_residual"])
    results = autodiff.apply(problem, operands.arrays)
    extras = [jnp.swapaxes(results["lse"], -1, -2)] if return_residual else []
    extras += [_largest_of_rows(results["max_logit"])] if problem.returns_max_logit else []
    return (results["out"], *extras) if extras else results["out"]


def build_problem(kind: type[Attention], operands: Operands, options: dict[str, Any], **fields: Any) -> Attention:
    """Checks all of `dot_product_attention`'s options, and adds their arrays to `operands`."""
    given = types.SimpleNamespace(**options)
    operands.add_bias(given.bias)
    operands.add_mask(given.mask)
    block_size = operands.add_block_mask(given.block_mask, given.block_size)
    operands.add_lengths(given.query_seq_lengths, given.key_value_seq_lengths)
    operands.add_segments(given.segment_ids)
    operands.add_sinks(given.sinks)
    static_scale = operands.add_scale(given.scale)
    rate = operands.add_dropout(given.dropout_rate, given.dropout_rng)
    shares_dropout_mask = arguments.flag("dropout_broadcast", given.dropout_broadcast) and rate > 0
    soft_cap, score_mod = traced_options.soft_cap(given.soft_cap, given.score_mod, accumulator_dtype(operands.dtype))
    has_modifier = score_mod is not None or given.mask_mod is not None
    drops_by_head = rate > 0 and not shares_dropout_mask
    if has_modifier or drops_by_head:
        operands.add_batch_and_head_indices()
    sides = traced_options.window(given.local_window_size, given.is_causal)
    static_offset, window = operands.add_positions(given.q_offset, sides, are_read=has_modifier or rate > 0)
    traced = modifiers.add(operands, score_mod=score_mod, mask_mod=given.mask_mod)
    masks = mask_terms.Masks(traced.get("mask_mod"), block_size, window)
    mask_mod, block_size, window = mask_terms.restate(operands, masks, static_offset)
    if mask_mod is None and score_mod is None and not drops_by_head:
        operands.drop_batch_and_head_indices()
    return kind(
        implementation=arguments.implementation(given.implementation),
        precision=arguments.precision(given.precision, operands.dtype),
        scale=static_scale,
        q_offset=static_offset,
        window=window,
        soft_cap=soft_cap,
        block_size=block_size,
        score_mod=traced.get("score_mod"),
        mask_mod=mask_mod,
        dropout_rate=rate,
        dropout_broadcast=shares_dropout_mask,
        deterministic_grad=arguments.flag("deterministic_grad", given.deterministic_grad),
        returns_max_logit=arguments.flag("return_max_logit", given.return_max_logit),
        **fields,
    )


@functools.partial(jax.jit, inline=True)
def _largest_of_rows(x: jax.Array) -> jax.Array:
    # On a CPU, a maximum may pass over NaN.
    return jnp.where(jnp.isnan(x).any(-1), jnp.nan, x.max(-1, initial=-jnp.inf))
