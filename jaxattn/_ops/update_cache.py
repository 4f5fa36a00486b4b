"""`update_cache`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxattn._ops import arguments, caches, layouts
from jaxattn._ops.arguments import BadValue
from jaxattn._transforms import debugging


@debugging.checked_op("update_cache", "cache")
def update_cache(
    cache: ArrayLike,
    new: ArrayLike,
    start: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Writes `new[b, t]` at position `start[b] + t` of sequence `b`; in place for a donated cache or a loop's carry.

    A write is dropped if its position, or the page that the table gives for it, is out of range.

    Args:
      cache: `[B, S, G, D]`, or `[pages, page_size, G, D]` with a `page_table`. A latent cache has no `G`.
      new: `[B, T, G, D]`, or `[B, T, D]` for a latent cache. In the cache's dtype, unless that has 8 bits.
      start: `[B]`, or one position for all.
      lengths: `[B]`. Only the tokens `t < lengths[b]` are written.
      page_table: `[B, max_pages]`, as in `decode_attention`.
      scale: A scalar or `[G]`. The cache gets `new / scale`; a float8_e4m3fn or int8 one rounds and saturates it.
        An int8 cache needs it: the largest magnitude to store, divided by 127.

    Returns:
      The cache after the writes.

    Raises:
      ValueError, TypeError: For a bad argument.

    Example:
      >>> cache = jnp.zeros((2, 4, 1, 1))
      >>> update_cache(cache, jnp.ones((2, 2, 1, 1)), jnp.array([0, 3]))[..., 0, 0].tolist()
      [[1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]]
    """
    with arguments.errors_from("update_cache"):
        new = arguments.floats("new", new)
        if new.ndim not in (3, 4):
            raise BadValue(f"new must have shape [B, T, G, D] or [B, T, D], but has {new.shape}.")
        cache, batch = caches.cache("cache", cache, "new", new.dtype), new.shape[0]
        if cache.shape[2:] != new.shape[2:]:
            token = ("G", "D") if new.ndim == 4 else ("D",)
            hint = layouts.HEADS_FIRST if cache.ndim == new.ndim == 4 and cache.shape[3] == new.shape[3] else ""
            raise BadValue(
                f"cache must have shape {caches.layout(page_table is not None, *token)} to go with new, which is read "
                f"as [B, T, {', '.join(token)}] = {new.shape}, but has {cache.shape}.{hint}"
            )
        if page_table is None and cache.shape[0] != batch:
            raise BadValue(
                f"cache must hold new's B = {batch} sequences, but has shape {cache.shape}. "
                "A pool of pages needs page_table=."
            )
        start = caches.per_sequence("start", start, batch)
        lengths = None if lengths is None else caches.per_sequence("lengths", lengths, batch)
        table = None if page_table is None else caches.page_table(page_table, batch)
        caches.capacity(cache, table)
        advice = "Pass the largest magnitude to store divided by 127, or 1.0 if new holds whole numbers already."
        caches.require_scale("scale", scale, cache, advice)
        if scale is not None:
            if isinstance(scale := arguments.array("scale", scale), np.ndarray) and not scale.all():
                raise BadValue(f"scale must not be zero, since it divides new, but is {scale}.")
            scale = caches.head_scales("scale", scale, new.shape[2] if new.ndim == 4 else 1, new.dtype)
    return _update(cache, new, start, lengths, table, scale)


@jax.jit
def _update(
    cache: jax.Array,
    new: jax.Array,
    start: jax.Array,
    lengths: jax.Array | None,
    table: jax.Array | None,
    scale: jax.Array | None,
) -> jax.Array:
    (batch, count), rows = new.shape[:2], cache.shape[1]
    capacity = caches.capacity(cache, table)
    if 0 in (*cache.shape, *new.shape, capacity):
        return cache
    tokens = jnp.arange(count, dtype=np.int32)[None]
    positions = jnp.broadcast_to(jnp.clip(start, -count, capacity)[:, None] + tokens, (batch, count))
    is_written = (positions >= 0) & (positions < capacity)
    if lengths is not None:
        is_written &= tokens < lengths[:, None]
    if table is None:
        places = jnp.where(is_written, positions, -1)[..., None]
        axes = lax.ScatterDimensionNumbers(tuple(range(2, new.ndim)), (1,), (1,), (0,), (0,))
    else:
        pages = jnp.take_along_axis(table, jnp.maximum(positions, 0) // rows, axis=1, mode="clip")
        places = jnp.stack([jnp.where(is_written, pages, -1), positions % rows], axis=-1)
        axes = lax.ScatterDimensionNumbers(tuple(range(2, new.ndim)), (0, 1), (0, 1))
    return lax.scatter(cache, places, _encode(new, cache.dtype, scale), axes, mode="drop")


def _encode(new: jax.Array, dtype: np.dtype, scale: jax.Array | None) -> jax.Array:
    if scale is not None:
        new = new.astype(scale.dtype) / scale.reshape((1,) * (new.ndim - 2) + (-1, 1))
    if dtype == np.int8:
        new = jnp.clip(jnp.round(new), -128, 127)
    elif dtype.itemsize == 1:
        limit = float(jnp.finfo(dtype).max)
        new = jnp.clip(new, -limit, limit)
    return new.astype(dtype)
