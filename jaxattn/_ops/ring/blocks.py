"""Cuts a shard into chunks, and makes the operands of a block: the attention of some queries to one chunk of keys."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._ops.ring.schedule import Schedule
from jaxattn._problems import Arrays, Attention, primal
from jaxattn._transforms import sharding

TRAVELLING = ("key", "value")


@dataclasses.dataclass(frozen=True)
class Ring:
    problem: Attention
    """The attention of one block. Its lengths are operands of the whole sequence until `place` cuts them."""
    schedule: Schedule

    def cut(self, arrays: Arrays) -> list[Arrays]:
        """Cuts the arrays into chunks along the sequence. Each gets the whole of an array without such an axis."""
        count = self.schedule.chunks

        def parts(name: str, x: jax.Array) -> Sequence[jax.Array]:
            axis = self._sequence_axis(name)
            return [x] * count if axis is None or count == 1 else jnp.split(x, count, axis)

        split = {name: parts(name, x) for name, x in arrays.items()}
        return [{name: x[i] for name, x in split.items()} for i in range(count)]

    def join(self, chunks: Sequence[Arrays]) -> Arrays:
        """Concatenates chunks along the sequence. An array without such an axis is a gradient, and is summed."""

        def joined(name: str) -> jax.Array:
            parts, axis = [chunk[name] for chunk in chunks], self._sequence_axis(name)
            return functools.reduce(jnp.add, parts) if axis is None else jnp.concatenate(parts, axis)

        return {name: joined(name) for name in chunks[0]}

    def take(self, chunk: Arrays, rows: range) -> Arrays:
        """Returns these rows of a chunk of queries."""
        axes = self._axes_to_slice(chunk, rows)
        return chunk | {name: lax.slice_in_dim(chunk[name], rows.start, rows.stop, 1, x) for name, x in axes.items()}

    def put(self, chunk: Arrays, rows: range, part: Arrays) -> Arrays:
        """Returns a chunk of queries with `part` in place of these rows."""
        update, axes = lax.dynamic_update_slice_in_dim, self._axes_to_slice(chunk, rows)
        return part | {name: update(chunk[name], part[name], rows.start, x) for name, x in axes.items()}

    def place(self, block: Arrays, first_query: Any, first_key: Any) -> Arrays:
        """Returns the operands of a block whose queries and keys start at these positions."""
        problem, placed = self.problem, {}
        per_sequence = (1,) * (block["query"].ndim - 3)
        if problem.q_offset is None:
            placed["q_offset"] = jnp.reshape(first_query - first_key, per_sequence)
        if problem.score_mod or problem.mask_mod or problem.dropout_rate:
            placed["kv_offset"] = jnp.reshape(first_key, per_sequence)
        for name, first, rows in (("q_lengths", first_query, "query"), ("kv_lengths", first_key, "key")):
            if name in block:
                placed[name] = jnp.clip(block[name] - first, 0, block[rows].shape[-3])
        return sharding.vary_together(block | placed)

    def unpadded_queries(self, q_lengths: jax.Array) -> jax.Array:
        """Returns which of this device's queries lie within their sequences, as `[..., 1, T]`."""
        schedule = self.schedule
        firsts = [schedule.starts(schedule.device(), 0, q, 0)[0] for q in range(schedule.chunks)]
        positions = jnp.concatenate([first + jnp.arange(schedule.q_chunk, dtype=np.int32) for first in firsts])
        return lax.broadcast(positions, (1,) * (q_lengths.ndim + 1)) < q_lengths[..., None, None]

    def _axes_to_slice(self, chunk: Arrays, rows: range) -> dict[str, int]:
        axes = {name: self._sequence_axis(name) for name in chunk if len(rows) != self.schedule.q_chunk}
        return {name: axis % chunk[name].ndim for name, axis in axes.items() if axis is not None}

    def _sequence_axis(self, name: str) -> int | None:
        axes = self.problem.axes(primal(name))
        return next((i - len(axes) for i, axis in enumerate(axes) if axis in ("q_len", "kv_len")), None)
