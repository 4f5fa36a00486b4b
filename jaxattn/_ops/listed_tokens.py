"""Restates sparse MLA decoding as dense decoding, so that every back end runs it with its paged loader.

Each query becomes a sequence of its own, along a second batch axis. The cache is viewed as a pool with pages of one
token, and the query's list becomes its page table. A skipped index names no page, and so is masked and never read.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._ops import arguments, caches, indices
from jaxattn._ops.arguments import BadValue
from jaxattn._problems import MAX_LENGTH, Arrays
from jaxattn._problems.decode import CACHES

_POSITIONS = ("lengths", "q_lengths", "page_table")


def as_sequences(operands: caches.CacheOperands, lists: Any) -> Arrays:
    """Checks `indices`, and returns the operands of the paged call. Its results are `[B, T, 1, ...]`."""
    lists, queries = arguments.integers("indices", lists), (*operands.batch, operands.q_len)
    if lists.ndim != 3 or lists.shape[:2] != queries:
        raise BadValue(f"indices must have shape [B, T, topk] with [B, T] = {queries}, but has {lists.shape}.")
    arrays = operands.arrays
    pages, page_size = arrays["key"].shape[1:3] if operands.is_paged else (1, operands.kv_len)
    if isinstance(tokens := pages * page_size, int) and tokens > (most := np.iinfo(np.int32).max - page_size):
        raise BadValue(f"with indices, a pool may have up to {most} tokens, but has {tokens}.")
    positions = {name: arrays[name] for name in _POSITIONS if name in arrays}
    others = {name: _per_query(name, x, operands.is_paged) for name, x in arrays.items() if name not in positions}
    return others | _page_table(indices.key_indices(lists), positions, pages, page_size, operands.kv_len)


def _per_query(name: str, x: jax.Array, is_paged: bool) -> jax.Array:
    """Adds the batch axis of the queries. Under `jit` this moves no data."""
    if name in ("query", "query_pe"):
        return jnp.expand_dims(x, 2)
    if name in CACHES:
        return jnp.expand_dims(jax.lax.collapse(x, 1, 3) if is_paged else x, (1, 3))
    return jnp.expand_dims(x, 1)


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _page_table(lists: jax.Array, positions: Arrays, pages: int, page_size: int, capacity: int) -> Arrays:
    """Returns each query's `page_table`, and as its `lengths` the part of that which precedes any padding."""
    _, q_len, topk = lists.shape

    def length(name: str, otherwise: int) -> jax.Array:
        return jnp.clip(positions.get(name, jnp.full(1, otherwise, np.int32)), 0, MAX_LENGTH)[:, None, None]

    # This is negative for a real query, and -1 for the last.
    from_end = jnp.arange(q_len, dtype=np.int32)[None, :, None] - length("q_lengths", q_len)
    is_seen = (from_end < 0) & (lists >= 0) & (lists <= length("lengths", capacity) + from_end) & (lists < capacity)
    ends = jnp.where(is_seen, jnp.arange(1, topk + 1, dtype=np.int32)[None, None], 0)
    used = ends.max(-1, initial=0 if topk == 0 else None)  # An initial value costs a kernel of its own.
    if "page_table" in positions and capacity != 0:
        entries, offsets = jnp.divmod(jnp.maximum(lists, 0), jnp.asarray(page_size, np.int32))
        page = jnp.take_along_axis(positions["page_table"][:, None], entries, axis=-1, mode="clip")
        lists = jnp.clip(page, -1, pages) * page_size + offsets  # A page outside the pool gives tokens outside it.
    return {"page_table": jnp.where(is_seen, lists, -1), "lengths": used}
