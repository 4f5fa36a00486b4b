"""The window, `is_causal` and `soft_cap` where they may be traced, as under a `scan` over layers.

A JAX array follows the same rules whether it is traced or not, so a function means the same with and without `jit`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._ops import arguments, indices
from jaxattn._ops.arguments import BadType, BadValue, describe
from jaxattn._ops.indices import FAR, MAX_POSITION, Offset, Window, clamp
from jaxattn._problems import MAX_OFFSET

Side = int | jax.Array | None
"""One side of a window. An array is a traced int32 scalar, which is negative if the side is unbounded."""

_INT32_MAX = 2**31 - 1
_MIDDLE = 2**30
"""Half of the largest side. Shifting both sides and offsets by it keeps their sums within int32."""


def flag(name: str, x: Any) -> bool | jax.Array:
    if not isinstance(x, jax.core.Tracer):
        return arguments.flag(name, x)
    if x.shape != () or not (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer)):
        raise BadType(f"{name} must be True, False or one traced bool, but is {describe(x)}.")
    return x.astype(bool)


def window(size: Any, is_causal: Any) -> tuple[Side, Side]:
    """Returns the sides `(left, right)` of the sliding window. Causality is a right side of 0."""
    is_causal = flag("is_causal", is_causal)
    given = indices.both_sides(size)
    if len(given) != 2 or not all(x is None or _is_integer_scalar(x) for x in given):
        raise BadType(
            f"local_window_size must be an int or a pair (left, right) of ints or None, but is {describe(size)}."
        )
    is_traced = [isinstance(x, jax.core.Tracer) for x in given]
    known = [None if traced or _is_negative_array(x) else x for x, traced in zip(given, is_traced, strict=True)]
    static = indices.window(size if all(a is b for a, b in zip(known, given, strict=True)) else known, False)
    left, right = (clamp(x, -1, _INT32_MAX) if t else side for x, t, side in zip(given, is_traced, static, strict=True))
    if isinstance(is_causal, bool):
        return left, 0 if is_causal else right
    return left, _zero_if(is_causal, _as_array(right))


def _is_integer_scalar(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return x.shape == () and bool(jnp.issubdtype(x.dtype, jnp.integer))
    return arguments.static_int(x) is not None


def _is_negative_array(x: Any) -> bool:
    return isinstance(x, jax.Array) and bool(arguments.on_host(x) < 0)


def _as_array(side: Side) -> jax.Array:
    if isinstance(side, jax.Array):
        return side
    return arguments.on_device(-1 if side is None else min(side, _INT32_MAX), np.int32)


@functools.partial(jax.jit, inline=True)
def _zero_if(condition: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(condition, 0, x)


def within_range(
    offset: Offset, sides: tuple[Side, Side], longest: int, positions_are_read: bool
) -> tuple[Offset, Window, jax.Array]:
    """Does for a traced window what `indices.within_range` does for a static one.

    Returns the offset, the window's static limits, and the operand `window_sides` without its batch axes, or with those
    of `offset`.
    """
    if longest > FAR:
        raise BadValue(f"with a traced window or is_causal, sequences may have up to {FAR} tokens, not {longest}.")
    near: Offset = clamp(offset, -MAX_POSITION, MAX_POSITION)
    if positions_are_read:
        near, _ = indices.within_range(offset, (None, None), longest, positions_are_read)
    shifted = [clamp(offset, -_MIDDLE - FAR, _MIDDLE + FAR, shift) for shift in (-_MIDDLE, _MIDDLE)]
    offsets = (arguments.on_device(x, np.int32) for x in (near, *shifted))
    left, right = (None if side is None else MAX_OFFSET for side in sides)
    return near, (left, right), _sides_from(*offsets, *map(_as_array, sides))


@functools.partial(jax.jit, inline=True)
def _sides_from(near: jax.Array, lowered: jax.Array, raised: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """Measures the window's bounds from `near`. They are the true offset plus or minus a side, clipped to `FAR`."""

    def bound(shifted_offset: jax.Array, step: jax.Array) -> jax.Array:
        return jnp.clip(shifted_offset, -step - FAR, -step + FAR) + step

    first = jnp.where(left < 0, -FAR, bound(lowered, _MIDDLE - left))
    last = jnp.where(right < 0, FAR, bound(raised, right - _MIDDLE))
    return jnp.stack([near - first, last - near], -1)


def soft_cap(cap: Any, score_mod: Any, dtype: np.dtype) -> tuple[float | None, Any]:
    """Returns the static cap and the `score_mod`. A traced cap becomes the first step of the `score_mod`.

    As a captured array it works in every kernel, and has a gradient.
    """
    if isinstance(cap, jax.core.Tracer):
        cap = arguments.real_scalar("soft_cap", cap).reshape(()).astype(dtype)
        return None, _capping(cap, score_mod) if score_mod is None or callable(score_mod) else score_mod
    if isinstance(cap, jax.Array) and cap.size == 1 and arguments.on_host(cap).item() in (0, np.inf):
        return None, score_mod
    return arguments.soft_cap(cap), score_mod


def _capping(cap: Any, score_mod: Callable[..., Any] | None) -> Callable[..., Any]:
    def capped(score: jax.Array, *coordinates: jax.Array) -> Any:
        is_off = (cap == 0) | jnp.isinf(cap)
        size = jnp.where(is_off, 1, cap)
        score = jnp.where(is_off, score, size * jnp.tanh(score * (1 / size)))
        return score if score_mod is None else score_mod(score, *coordinates)

    # The wrapping lets the check of a modifier's signature see the caller's.
    return capped if score_mod is None else functools.wraps(score_mod, (), ())(capped)
