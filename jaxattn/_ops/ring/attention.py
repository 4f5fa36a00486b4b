"""`ring_attention`: checks its arguments, and builds the ring's schedule and the problem of one block."""

from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxattn._ops import arguments, indices
from jaxattn._ops.arguments import BadType, BadValue, describe
from jaxattn._ops.operands import Operands
from jaxattn._ops.options import RingOptions, SegmentIds, WindowSize
from jaxattn._ops.ring import derivatives
from jaxattn._ops.ring.passes import Ring
from jaxattn._ops.ring.schedule import Schedule
from jaxattn._problems import MAX_OFFSET, Attention, Implementation
from jaxattn._transforms import debugging

_CHUNKS = {"contiguous": 1, "zigzag": 2}


# fmt: off
@overload
def ring_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike,
    *, return_residual: Literal[False] = False, **options: Unpack[RingOptions],
) -> jax.Array: ...
@overload
def ring_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike,
    *, return_residual: Literal[True], **options: Unpack[RingOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def ring_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike,
    *, return_residual: bool, **options: Unpack[RingOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
# fmt: on
@debugging.checked_op("ring_attention", "out", "lse")
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize | None = None,
    segment_ids: SegmentIds | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    deterministic_grad: bool = True,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Ring attention, for context (sequence) parallelism: attention over a sequence that is sharded across devices.

    Call it inside `shard_map` or `pmap`. The results are this device's shard of `dot_product_attention` over the whole
    sequence, and are differentiable. Keys and values pass round the ring while each device works on those that it
    holds, so memory follows the shard's length in both passes. Blocks in which no query sees a key are skipped.

    Shapes use a shard's `T` queries and `S` keys, `H` query heads, `G` KV heads and the head dims `D` and `Dv`; `...`
    is any number of batch axes, or none. `p` and `j` are the positions of a query and a key in the whole sequence.

    Args:
      query: `[..., T, H, D]`: this device's shard, in float16, bfloat16, float32 or float64.
      key: `[..., S, G, D]`: this device's shard, in the query's dtype. `H` must be a multiple of `G`, as in GQA.
      value: `[..., S, G, Dv]`: this device's shard, in the query's dtype.
      axis_name: The name of the one mapped axis over which the sequence is sharded.
      layout: `"contiguous"` if device `i` holds part `i` of the sequence, or `"zigzag"` if `zigzag` reordered the
        sequence before it was sharded. That gives all devices equal work under `is_causal`, and needs an even `T` and
        `S`. The results have the same layout.
      scale: The softmax scale, which multiplies `q·k`: a finite number or a traced scalar. By default `D ** -0.5`.
      is_causal: Whether to keep only the keys `j <= p`.
      local_window_size: A static sliding window. `(left, right)` keeps the keys `p - left <= j <= p + right`. An int
        sets both sides, and None leaves a side unbounded.
      segment_ids: Document ids for packed sequences, sharded and ordered like the sequence: `[..., T]`, or a pair
        `([..., T], [..., S])`. A query sees only the keys with its own id. They also serve to mask padding.
      soft_cap: Logit soft-capping: a positive static number `c` replaces each score by `c * tanh(score / c)`.
      sinks: Attention sinks, `[H]`: one logit for each head, which joins the softmax's denominator and has no value.
      deterministic_grad: Whether gradients must repeat bit for bit, as outputs always do. False allows an unordered sum
        where that is faster.
      precision: The precision of float32 matmuls, as in `jnp.matmul`; other dtypes ignore it. None follows
        `jax.default_matmul_precision`. On a GPU, `"highest"` is true float32 and anything lower is TF32.
      implementation: None picks the fastest implementation that supports the call. A name runs that one or raises:
        `"cuda"` (the best kernel for the GPU), `"cuda_sm80"` (the portable kernels, for Ampere and later), `"metal"` or
        `"metal_scalar"` (Apple silicon), or `"xla"` (`jax.numpy`, on any platform).
      return_residual: Whether to also return `lse`, the log-sum-exp: the natural logarithm of the softmax's
        denominator.

    Returns:
      The output `[..., T, H, Dv]` in the query's dtype, or with `return_residual` the pair `(out, lse)`. `lse` is
        `[..., T, H]` in float32 (float64 for float64).

    Raises:
      ValueError: If a shape or a static value is invalid, if `axis_name` is not a mapped axis, or if the named
        implementation cannot run the call.
      TypeError: If an argument has the wrong type or dtype, or is traced where it must be static.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> def attend(x):
      ...     return jaxattn.ring_attention(x, x, x, axis_name="ring", is_causal=True)
      >>> shards = jnp.ones((1, 128, 4, 64))  # [devices, T, H, D]
      >>> jax.pmap(attend, "ring")(shards).shape
      (1, 128, 4, 64)
    """
    with arguments.errors_from("ring_attention"):
        operands = Operands(query, key, value)
        operands.add_segments(segment_ids)
        operands.add_sinks(sinks)
        sides = indices.window(local_window_size, arguments.flag("is_causal", is_causal))
        schedule = _schedule(operands, axis_name, layout, sides)
        problem = Attention(
            implementation=arguments.implementation(implementation),
            precision=arguments.precision(precision, operands.dtype),
            scale=operands.add_scale(scale),
            q_offset=0 if schedule.window == (None, None) else None,
            window=schedule.window,
            soft_cap=arguments.soft_cap(soft_cap),
            deterministic_grad=arguments.flag("deterministic_grad", deterministic_grad),
            is_merged=True,
        )
        return_residual = arguments.flag("return_residual", return_residual)
    results = derivatives.apply(Ring(problem, schedule), operands.arrays)
    return (results["out"], results["lse"].mT) if return_residual else results["out"]


def _schedule(operands: Operands, axis_name: Any, layout: Any, sides: indices.Window) -> Schedule:
    if not isinstance(layout, str) or layout not in _CHUNKS:
        raise BadValue(f"layout must be 'contiguous' or 'zigzag', but is {describe(layout)}.")
    if isinstance(axis_name, tuple) or not isinstance(axis_name, Hashable):
        raise BadType(f"axis_name must be the name of one axis, but is {describe(axis_name)}.")
    try:
        shards = lax.axis_size(axis_name)
    except NameError:
        raise BadValue(f"axis_name must be an axis of an enclosing shard_map or pmap, but is {axis_name!r}.") from None
    q_len, kv_len, chunks = operands.q_len, operands.kv_len, _CHUNKS[layout]
    if not (isinstance(q_len, int) and isinstance(kv_len, int)):
        raise BadValue(f"the schedule needs a shard's T and S as numbers, but they are symbolic: {q_len} and {kv_len}.")
    if q_len % chunks or kv_len % chunks:
        raise BadValue(f"with layout='zigzag', a shard's T and S must be even, but they are {q_len} and {kv_len}.")
    if (length := shards * max(q_len, kv_len)) > MAX_OFFSET:
        raise BadValue(f"the whole sequence may have {MAX_OFFSET} tokens, but has {length}.")
    left, right = (None if side is None or side >= length else side for side in sides)
    if (left, right) == (None, None):
        chunks = 1  # Positions make no difference.
    return Schedule(axis_name, shards, chunks, q_len // chunks, kv_len // chunks, (left, right))
