"""`update_cache` and `ragged_update_cache`: each writes to a KV cache with one XLA scatter."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxattn._backends.common import ragged_rows
from jaxattn._ops import arguments, caches, layouts
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._problems import MAX_LENGTH, Arrays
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
    """Appends new tokens to a contiguous or paged KV cache, and quantises them for an FP8 or INT8 cache.

    Writes `new[b, t]` at position `start[b] + t` of sequence `b`. Call it once for the keys and once for the values.
    The write is in place if the cache is donated or is the carry of a loop. Shapes use `B` sequences, `T` new tokens,
    room for `S` tokens, `G` KV heads and the head dim `D`.

    A write is dropped if its position, or the page that the table gives for it, is out of range. If two writes go to
    the same slot, it is not defined which one stays.

    Args:
      cache: `[B, S, G, D]`, or a pool `[pages, page_size, G, D]` with a `page_table`. An MLA cache has no axis `G`. It
        has the dtype of `new`, float8_e4m3fn or int8.
      new: The tokens to write: `[B, T, G, D]`, or `[B, T, D]` for an MLA cache. If they already have an 8-bit cache's
        dtype, they are copied as they are, and `scale` is ignored.
      start: The position of each sequence's first new token: `[B]` integers, or one for all.
      lengths: `[B]` integers, for a padded `new`. Only the tokens `t < lengths[b]` are written. By default all are.
      page_table: `[B, max_pages]` integers, for a paged cache. Token `j` of sequence `b` lies in page
        `page_table[b, j // page_size]`.
      scale: The quantisation scale: a scalar or `[G]`. The cache gets `new / scale`, rounded and saturated if it is
        float8_e4m3fn or int8. An int8 cache needs it: pass the largest magnitude to store, divided by 127. Give
        `decode_attention` the same number as `key_scale` or `value_scale`.

    Returns:
      The cache after the writes, with the same shape and dtype.

    Raises:
      ValueError: If the shapes do not match, if `scale` is zero or not finite, or if an int8 cache has no `scale`.
      TypeError: If an argument has the wrong type or dtype.

    Examples:
      The second sequence has room for only one of its two new tokens:

      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> cache = jnp.zeros((2, 4, 1, 1))
      >>> jaxattn.update_cache(cache, jnp.ones((2, 2, 1, 1)), jnp.array([0, 3]))[..., 0, 0].tolist()
      [[1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]]
    """
    with arguments.errors_from("update_cache"):
        cache, new = _cache_and_new(cache, new)
        if new.ndim not in (3, 4):
            raise BadValue(f"new must have shape [B, T, G, D] or [B, T, D], but has {new.shape}.")
        batch = new.shape[0]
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
        scale = _scale(scale, cache, new)
    return _update(cache, new, start, lengths, table, scale)


@debugging.checked_op("ragged_update_cache", "cache")
def ragged_update_cache(
    cache: ArrayLike,
    new: ArrayLike,
    lengths: ArrayLike,
    page_table: ArrayLike,
    cu_q_lens: ArrayLike,
    *,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Writes a ragged batch of new tokens to a paged KV cache, and quantises them for an FP8 or INT8 cache.

    It takes the same three index arrays as `ragged_paged_attention`, which comes after it: rows `cu_q_lens[b]` to
    `cu_q_lens[b + 1]` of `new` become the last tokens of sequence `b`. The write is in place if the cache is donated or
    is the carry of a loop. Shapes use `N` rows, `B` sequences, `G` KV heads and the head dim `D`.

    Rows that belong to no sequence are not written, nor are those whose position or page is out of range. If two writes
    go to the same slot, it is not defined which one stays.

    Args:
      cache: A pool `[pages, page_size, G, D]`. A fused pool has `2 G` heads, and an MLA cache has no axis `G`. It has
        the dtype of `new`, float8_e4m3fn or int8.
      new: The tokens to write: `[N, G, D]`, or `[N, D]` for an MLA cache. If they already have an 8-bit cache's dtype,
        they are copied as they are, and `scale` is ignored.
      lengths: `[B]` integers: the tokens in each sequence, the new ones included.
      page_table: `[B, max_pages]` integers. Token `j` of sequence `b` lies in page `page_table[b, j // page_size]`.
      cu_q_lens: `[B + 1]` integers: each sequence's first row, and then the end of the last. A sequence is skipped if
        its rows run backward, leave `0 .. N`, or start before an earlier sequence's end.
      scale: The quantisation scale: a scalar, or one for each of the cache's heads. The cache gets `new / scale`,
        rounded and saturated if it is float8_e4m3fn or int8. An int8 cache needs it: pass the largest magnitude to
        store, divided by 127.

    Returns:
      The cache after the writes, with the same shape and dtype.

    Raises:
      ValueError: If the shapes do not match, if `scale` is zero or not finite, or if an int8 cache has no `scale`.
      TypeError: If an argument has the wrong type or dtype.

    Examples:
      The first sequence starts with three tokens, the second gains its second, and the last row is padding:

      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> pool, new = jnp.zeros((3, 2, 1)), jnp.arange(1.0, 6.0)[:, None]
      >>> jaxattn.ragged_update_cache(pool, new, [3, 2], [[2, 0], [1, 0]], [0, 3, 4])[..., 0].tolist()
      [[3.0, 0.0], [0.0, 4.0], [1.0, 2.0]]
    """
    with arguments.errors_from("ragged_update_cache"):
        cache, new = _cache_and_new(cache, new)
        if new.ndim not in (2, 3):
            raise BadValue(f"new must have shape [N, G, D] or [N, D], but has {new.shape}.")
        if cache.shape[2:] != new.shape[1:]:
            token = ("G", "D") if new.ndim == 3 else ("D",)
            raise BadValue(
                f"cache must have shape {caches.layout(True, *token)} to go with new, which is read as "
                f"[N, {', '.join(token)}] = {new.shape}, but has {cache.shape}."
            )
        indices = caches.ragged_indices(lengths, page_table, cu_q_lens)
        caches.capacity(cache, indices["page_table"])
        scale = _scale(scale, cache, new)
    return _ragged_update(cache, new, indices, scale)


def _cache_and_new(cache: Any, new: Any) -> tuple[jax.Array, jax.Array]:
    cache, new = arguments.array("cache", cache), arguments.array("new", new)
    if new.dtype.name not in caches.QUANTIZED_DTYPES:
        new = arguments.floats("new", new)
    elif new.dtype != cache.dtype:
        raise BadType(f"new may be {new.dtype} only if the cache is too, but that is {cache.dtype}.")
    return caches.cache("cache", cache, "new", new.dtype), arguments.on_device(new)


def _scale(scale: Any, cache: jax.Array, new: jax.Array) -> jax.Array | None:
    """Checks the quantisation scale, and returns one for each head, or None if `new` is not to be divided."""
    if new.dtype.name in caches.QUANTIZED_DTYPES:
        return None
    advice = "Pass the largest magnitude to store divided by 127, or 1.0 if new holds whole numbers already."
    caches.require_scale("scale", scale, cache, advice)
    if scale is None:
        return None
    if isinstance(scale := arguments.array("scale", scale), np.ndarray) and not scale.all():
        raise BadValue(f"scale must not be zero, since it divides new, but is {scale}.")
    return caches.head_scales("scale", scale, cache.shape[2] if cache.ndim == 4 else 1, new.dtype)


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
        slots = jnp.where(is_written, positions, -1)[..., None]
        axes = lax.ScatterDimensionNumbers(tuple(range(2, new.ndim)), (1,), (1,), (0,), (0,))
    else:
        pages = jnp.take_along_axis(table, jnp.maximum(positions, 0) // rows, axis=1, mode="clip")
        slots = jnp.stack([jnp.where(is_written, pages, -1), positions % rows], axis=-1)
        axes = lax.ScatterDimensionNumbers(tuple(range(2, new.ndim)), (0, 1), (0, 1))
    return lax.scatter(cache, slots, _encode(new, cache.dtype, scale), axes, mode="drop")


@jax.jit
def _ragged_update(cache: jax.Array, new: jax.Array, indices: Arrays, scale: jax.Array | None) -> jax.Array:
    table, page_size = indices["page_table"], cache.shape[1]
    if 0 in (*cache.shape, *new.shape, *table.shape):
        return cache
    sequences, from_end = ragged_rows.owners(indices["cu_q_lens"], new.shape[0])
    positions = jnp.clip(indices["lengths"], 0, MAX_LENGTH)[sequences] - from_end
    is_written = (from_end > 0) & (positions >= 0) & (positions < caches.capacity(cache, table))
    pages = table.at[sequences, jnp.maximum(positions, 0) // page_size].get(mode="clip")
    slots = jnp.stack([jnp.where(is_written, pages, -1), positions % page_size], axis=-1)
    axes = lax.ScatterDimensionNumbers(tuple(range(1, new.ndim)), (0, 1), (0, 1))
    return lax.scatter(cache, slots, _encode(new, cache.dtype, scale), axes, mode="drop")


def _encode(new: jax.Array, dtype: np.dtype, scale: jax.Array | None) -> jax.Array:
    if new.dtype.name in caches.QUANTIZED_DTYPES:
        return new
    if scale is not None:
        new = new.astype(scale.dtype) / scale.reshape((1,) * (new.ndim - 2) + (-1, 1))
    if dtype == np.int8:
        new = jnp.clip(jnp.round(new), -128, 127)
    elif dtype.itemsize == 1:
        limit = float(jnp.finfo(dtype).max)
        new = jnp.clip(new, -limit, limit)
    return new.astype(dtype)
