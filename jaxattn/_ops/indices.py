"""Brings lengths, offsets, windows and segment ids of any integer type into int32, with their meaning unchanged.

Arithmetic on device arrays is jitted. Run step by step, it would send each constant to the device on every call.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._ops import arguments
from jaxattn._ops.arguments import Array, BadType, BadValue, describe
from jaxattn._problems import MAX_OFFSET

Window = tuple[int | None, int | None]
Offset = int | Array

FAR = MAX_OFFSET // 4
"""If no sequence is longer than this, all window bounds that lie farther from the diagonal mask the same keys."""

MAX_POSITION = 2 * FAR
"""The largest `q_offset` that modifiers and dropout see."""


def clamp(x: Any, low: int, high: int, shift: int = 0) -> Any:
    """Clips `x + shift` to `low .. high` without overflow. An int gives an int, and an array gives int32."""
    if isinstance(x, int):
        return min(max(x + shift, low), high)
    if isinstance(x, np.ndarray):
        return np.asarray(np.clip(x.astype(object) + shift, low, high), np.int32)
    return _clamp_on_device(x, low, high, shift)


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _clamp_on_device(x: jax.Array, low: int, high: int, shift: int) -> jax.Array:
    x = x.astype(np.int32) if x.dtype.itemsize < 4 else x
    info = jnp.iinfo(x.dtype)
    first, last = (x.dtype.type(clamp(bound - shift, info.min, info.max)) for bound in (low, high))
    return (jnp.clip(x, first, last) - first).astype(np.int32) + clamp(int(first), low, high, shift)


def lengths(x: Array, limit: int) -> jax.Array:
    """Clamps sequence lengths to `0 .. limit`, as int32."""
    largest = np.iinfo(np.int32).max
    if isinstance(limit, int):
        return arguments.on_device(clamp(x, 0, min(limit, largest)))
    return jnp.minimum(clamp(x, 0, largest), limit)  # The limit is a symbolic size.


def key_indices(x: Array) -> jax.Array:
    """Converts to int32. An index that does not fit becomes -1, because a cast could wrap it round to a valid one."""
    if not np.can_cast(x.dtype, np.int32):
        x = _without_wrapping(x) if isinstance(x, np.ndarray) else jax.jit(_without_wrapping, inline=True)(x)
    return arguments.on_device(x, np.int32)


def _without_wrapping(x: Any) -> Any:
    return x.__array_namespace__().where((x >= 0) & (x < np.iinfo(np.int32).max), x.astype(np.int32), -1)


def both_sides(size: Any) -> tuple[Any, ...]:
    """Unpacks a `local_window_size`, unchecked."""
    return tuple(size) if isinstance(size, tuple | list) or getattr(size, "ndim", 0) == 1 else (size, size)


def window(size: Any, is_causal: bool) -> Window:
    """Returns the sides `(left, right)` of the sliding window. Causality is a right side of 0."""
    sides = both_sides(size)
    if len(sides) != 2 or any(side is not None and arguments.static_int(side) is None for side in sides):
        raise BadType(
            "local_window_size must be an int or a pair (left, right) of ints or None, known while tracing, "
            f"but is {describe(size)}."
        )
    left, right = map(arguments.static_int, sides)
    if min(left or 0, right or 0) < 0:
        raise BadValue(f"local_window_size must not be negative (None is unbounded), but is {size}.")
    return left, 0 if is_causal else right


def within_range(offset: Offset, sides: Window, longest: int, positions_are_read: bool) -> tuple[Offset, Window]:
    """Returns an offset and a window within `MAX_OFFSET` that mask the same keys in sequences up to `longest`."""
    left, right = sides
    widest = max(left or 0, right or 0)
    if sides == (None, None) and not positions_are_read:
        return 0, sides
    if isinstance(offset, int) and abs(offset) <= MAX_POSITION and widest <= MAX_OFFSET:
        return offset, sides
    if isinstance(longest, int) and longest > FAR:
        raise BadValue(
            f"with a sequence of {longest} tokens, q_offset must be an int within {MAX_POSITION} of zero and "
            f"local_window_size at most {MAX_OFFSET}, but they are {describe(offset)} and {sides}."
        )
    if positions_are_read:
        if isinstance(offset, int) and abs(offset) > MAX_POSITION:
            raise BadValue(
                f"with a modifier or dropout, q_offset must be within {MAX_POSITION} of zero, but is {offset}."
            )
        left, right = (side and min(side, MAX_OFFSET) for side in sides)
        return clamp(offset, -MAX_POSITION, MAX_POSITION), (left, right)
    if widest <= FAR:
        return clamp(offset, -MAX_OFFSET, MAX_OFFSET), sides
    # Only the window's two bounds matter, so the offset moves to one of them.
    first, last = clamp(offset, -FAR, FAR, -(left or 0)), clamp(offset, -FAR, FAR, right or 0)
    if left is None or right is None:
        return (last, (None, 0)) if left is None else (first, (0, None))
    width = min(left + right, 2 * FAR)
    move = jax.jit(_right_bound, static_argnums=2, inline=True) if isinstance(first, jax.Array) else _right_bound
    return move(first, last, width), (width, 0)


def _right_bound(first: Any, last: Any, width: int) -> Any:
    """Returns the right bound of a window of `width` that starts at `first`, or `last` if `first` is out of reach."""
    if isinstance(first, int):
        return first + width if first > -FAR else last
    return first.__array_namespace__().where(first > -FAR, first + width, last)


def segments(q_ids: Array, kv_ids: Array) -> tuple[jax.Array, jax.Array]:
    """Returns segment ids of one signed dtype that are equal exactly where the given ones are."""
    if _needs_64_bits(q_ids):
        return _ranks(q_ids, kv_ids)
    if _needs_64_bits(kv_ids):
        return _ranks(kv_ids, q_ids)[::-1]
    q_ids, kv_ids = arguments.on_device(q_ids), arguments.on_device(kv_ids)
    dtype = np.dtype(np.int64 if 8 in (q_ids.dtype.itemsize, kv_ids.dtype.itemsize) else np.int32)
    q_signed, kv_signed = q_ids.astype(dtype), kv_ids.astype(dtype)
    if q_ids.dtype != kv_ids.dtype and f"u{dtype}" in (q_ids.dtype.name, kv_ids.dtype.name):
        return _without_negative_matches(q_signed, kv_signed)
    return q_signed, kv_signed


@functools.partial(jax.jit, inline=True)
def _without_negative_matches(q_ids: jax.Array, kv_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Makes negative ids match nothing. One side was unsigned, so its negative ids are large ones that wrapped."""
    return jnp.where(q_ids < 0, -1, q_ids), jnp.where(kv_ids < 0, -2, kv_ids)


def _needs_64_bits(ids: Array) -> bool:
    """Whether these are host values that JAX would change by narrowing them to 32 bits."""
    return isinstance(ids, np.ndarray) and bool((ids.astype(jax.dtypes.canonicalize_dtype(ids.dtype)) != ids).any())


def _ranks(host: Array, other: Array) -> tuple[jax.Array, jax.Array]:
    """Numbers the distinct ids of `host` that the dtype of `other` can hold. The rest match nothing."""
    info = jnp.iinfo(other.dtype)
    shared = [value for value in np.unique(host).tolist() if info.min <= value <= info.max] or [0]
    rank_of = {value: rank for rank, value in enumerate(shared)}
    host_ranks = np.reshape([rank_of.get(value, -1) for value in host.ravel().tolist()], host.shape)
    table = np.array(shared, other.dtype)
    if isinstance(other, np.ndarray):
        ranks = _look_up(table, other)
    else:
        ranks = jax.jit(_look_up, inline=True)(arguments.on_device(table), other)
    return arguments.on_device(host_ranks, np.int32), arguments.on_device(ranks, np.int32)


def _look_up(table: Any, ids: Any) -> Any:
    """Returns each id's index in the sorted table, or -2 if it is not there."""
    xp = ids.__array_namespace__()
    ranks = xp.minimum(xp.searchsorted(table, ids), len(table) - 1)
    return xp.where(table[ranks] == ids, ranks, -2)
