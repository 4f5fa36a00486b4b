"""Packs all that a device sends at one step into one array.

XLA keeps only one transfer in flight, and joins transfers only while they are small. Of several large arrays, just one
would travel while a kernel runs.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._problems import Arrays, accumulator_dtype

Chunks = dict[int, Arrays]
"""Arrays by name, for some chunks of a shard by number."""


class Contents:
    """The named arrays of these chunks, side by side along the last axis so that other axes may stay sharded."""

    def __init__(self, chunks: Chunks, names: Sequence[str]) -> None:
        self._widths = {(i, name): chunk[name].shape[-1] for i, chunk in chunks.items() for name in names}
        self.width = sum(self._widths.values())

    def pack(self, chunks: Chunks) -> jax.Array:
        return jnp.concatenate([chunks[i][name] for i, name in self._widths], -1)

    def unpack(self, parcel: jax.Array) -> Chunks:
        """Reads the arrays from the start of `parcel`, which may hold more."""
        chunks: Chunks = {i: {} for i, _ in self._widths}
        start = 0
        for (i, name), width in self._widths.items():
            chunks[i][name], start = lax.slice_in_dim(parcel, start, start + width, axis=-1), start + width
        return chunks


def to_terms(total: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    """Writes a running sum in the keys' dtype. In 16 bits it takes two terms: its rounding, and what that lost.

    A cast of its bits would fit it in beside the keys too, but has no derivative.
    """
    if total.dtype == dtype:
        return [total]
    # XLA may drop a cast down and up again, but must keep this rounding.
    high = lax.reduce_precision(total, jnp.finfo(total.dtype).nexp, jnp.finfo(dtype).nmant)
    return [high.astype(dtype), jnp.where(jnp.isfinite(high), total - high, 0).astype(dtype)]


def from_terms(terms: jax.Array) -> jax.Array:
    """The inverse of `to_terms`, given the terms side by side."""
    accumulator = accumulator_dtype(terms.dtype)
    return terms if terms.dtype == accumulator else jnp.add(*(x.astype(accumulator) for x in jnp.split(terms, 2, -1)))
