"""`ring_attention`."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxattn._ops import arguments, indices
from jaxattn._ops.arguments import BadType, BadValue, describe
from jaxattn._ops.operands import Operands
from jaxattn._ops.ring import derivatives
from jaxattn._ops.ring.passes import Ring
from jaxattn._ops.ring.schedule import Schedule
from jaxattn._problems import MAX_OFFSET, Attention
from jaxattn._transforms import debugging

_CHUNKS = {"contiguous": 1, "zigzag": 2}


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
    local_window_size: int | Sequence[int | None] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    deterministic_grad: bool = True,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Attention over a sequence that is split between devices. Call it inside `shard_map` or `pmap`.

    Keys and values pass round the ring while each device works on those that it holds, so memory follows the shard's
    length in both passes. The other arguments, and the results, are those of `dot_product_attention` for this shard.

    Args:
      query: `[..., T, H, D]`: this device's part of the sequence.
      key: `[..., S, G, D]`, likewise.
      value: `[..., S, G, Dv]`, likewise.
      axis_name: The mapped axis over which the sequence is split.
      layout: "contiguous" if device `i` holds part `i` of the sequence, or "zigzag" if the sequence was reordered by
        `zigzag` before it was split. That gives all devices equal work under `is_causal`. Results keep the layout.
      segment_ids: Split and ordered like the sequence.

    Raises:
      ValueError, TypeError: For a bad argument, or if the named implementation cannot run the call.

    Example:
      >>> shards = jnp.ones((1, 128, 4, 64))  # [devices, T, H, D]
      >>> jax.pmap(lambda x: ring_attention(x, x, x, axis_name="ring", is_causal=True), "ring")(shards).shape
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
