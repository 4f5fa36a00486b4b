"""Takes a pass round the ring, so that there is always just one transfer in flight, and a kernel to hide it.

Each leg of the schedule runs like this. Only a backward pass has gradients, and so the last row.

    While the device works on       it sends
    a part of its own block         its own keys
    each block but the last         those keys, and the gradients of the keys before them
    the last block                  the gradients of the keys before it
    another part of its own block   the last keys' gradients, back to their owner

The steps in the middle are a scan, which keeps the program's size, and the keys in memory, independent of the ring's.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._ops.ring import parcels
from jaxattn._ops.ring.blocks import TRAVELLING, Ring
from jaxattn._ops.ring.parcels import Chunks, Contents
from jaxattn._problems import Arrays, accumulator_dtype, primal

Work = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
"""Takes a block's operands and its queries' running results. Gives those updated, and the block's KV gradients."""
_Rows = list[tuple[int, range]]
"""Some of a shard's queries, as rows of numbered chunks."""

_TIED = ("query", "key", "value", "out", "d_out")


def run(ring: Ring, arrays: Arrays, work: Work, running: Arrays, kv_gradients: Sequence[str] = ()) -> Arrays:
    """Calls `work` on each block in which a query of this device sees a key.

    `running` starts the results that stay with the queries. Returns those, with the sums over all devices of the
    gradients of this device's arrays named in `kv_gradients`. All are still in the accumulator's dtype.
    """
    # The chunks, the first parcel and the zeros that sums start from need nothing of other layers. XLA would be free to
    # make those of every layer at once, or to keep the forward pass's for the backward pass. The barrier prevents that.
    tied, zero = lax.optimization_barrier(({name: x for name, x in arrays.items() if name in _TIED}, np.float32(0)))
    running = {name: x + zero.astype(x.dtype) for name, x in running.items()}
    return _Circuit(ring, arrays | tied, work, running, kv_gradients).run()


class _Circuit:
    def __init__(self, ring: Ring, arrays: Arrays, work: Work, running: Arrays, kv_gradients: Sequence[str]) -> None:
        self._ring, self._schedule, self._work, self._kv_gradients = ring, ring.schedule, work, kv_gradients
        self._dtype = np.dtype(arrays["key"].dtype)
        self._device = ring.schedule.device()
        self._travelling = [name for name in sorted(arrays) if primal(name) in TRAVELLING]
        staying = [name for name in arrays if name not in (*self._travelling, "kv_segments")]
        self._queries = ring.cut({name: arrays[name] for name in staying})
        self._keys = dict(enumerate(ring.cut({name: arrays[name] for name in self._travelling})))
        # Segment ids are small and have a dtype of their own, so each device gets all of them at the start.
        ids = {name: ring.schedule.gather(x) for name, x in arrays.items() if name == "kv_segments"}
        self._segments = ring.cut(ids)
        self._running = ring.cut(running)
        self._own_addends: list[Chunks] = []

    def run(self) -> Arrays:
        legs = self._schedule.legs
        parts = iter(self._own_parts(max(len(legs) * (2 if self._kv_gradients else 1), 1)))
        for leg in legs:
            if leg != legs[0]:
                self._fence()
            chunks = {kv: self._keys[kv] for _, kv in self._schedule.pairs(leg)}
            keys, gradients = Contents(chunks, self._travelling), Contents(chunks, self._kv_gradients)
            parcel = self._schedule.shift(keys.pack(chunks), leg.step)
            self._visit_own(next(parts))
            if (sums := self._visit_others(leg, parcel, keys, gradients)) is not None:
                returned = self._schedule.shift(self._fence(sums.astype(self._dtype)), -leg[-1])
                self._visit_own(next(parts))
                self._own_addends.append(gradients.unpack(returned))
        if not legs:
            self._visit_own(next(parts))
        sums = self._total(self._keys, self._own_addends)
        return self._ring.join(self._running) | self._ring.join(list(sums.values()))

    def _own_parts(self, count: int) -> list[_Rows]:
        """Divides the device's queries into `count` parts, each to hide a transfer that no other work could."""
        chunks, size = self._schedule.chunks, self._schedule.q_chunk
        cuts = -(-count // chunks)
        ranges = list(itertools.starmap(range, itertools.pairwise(size * i // cuts for i in range(cuts + 1))))
        return [list(itertools.product(range(chunks), ranges))[i::count] for i in range(count)]

    def _visit_own(self, queries: _Rows) -> None:
        self._running, addends = self._visit(range(1), 0, self._keys, self._running, queries)
        self._own_addends += addends

    def _visit_others(self, leg: range, parcel: jax.Array, keys: Contents, gradients: Contents) -> Any:
        """Runs a leg from the arrival of its first keys. Returns the gradients of its last, if any are wanted."""
        queries = [(q, range(self._schedule.q_chunk)) for q in range(self._schedule.chunks)]

        def visit(steps: range, step: Any, parcel: jax.Array, running: list[Arrays]) -> tuple[list[Arrays], Any]:
            chunks = keys.unpack(parcel)
            running, addends = self._visit(steps, step, chunks, running, queries)
            return running, gradients.pack(self._total(chunks, addends)) if self._kv_gradients else None

        def with_sums(parcel: jax.Array, sums: jax.Array) -> jax.Array:
            return jnp.concatenate([parcel[..., : keys.width], *parcels.to_terms(sums, self._dtype)], -1)

        def advance(carry: tuple[jax.Array, list[Arrays]], step: Any) -> tuple[Any, None]:
            arriving = self._schedule.shift(carry[0], leg.step)
            running, sums = visit(leg[:-1], step, *carry)
            if sums is not None:
                arriving = with_sums(arriving, parcels.from_terms(arriving[..., keys.width :]) + sums)
            return (arriving, running), None

        earlier = None
        if len(leg) > 1:
            if self._kv_gradients:
                parcel = with_sums(parcel, gradients.pack(self._total(keys.unpack(parcel), [])))
            (parcel, self._running), _ = lax.scan(advance, (parcel, self._running), np.array(leg[:-1], np.int32))
            if self._kv_gradients:
                parcel = self._fence(parcel)
                earlier = parcels.from_terms(self._schedule.shift(parcel[..., keys.width :], leg.step))
        self._running, sums = visit(leg[-1:], leg[-1], parcel, self._running)
        return sums if earlier is None else earlier + sums

    def _fence(self, parcel: Any = None) -> Any:
        """Holds back the next transfer and the next kernel until all work so far is done. Returns `parcel`."""
        queries = [chunk["query"] for chunk in self._queries]
        parcel, queries, self._keys, self._running, self._own_addends = lax.optimization_barrier(
            (parcel, queries, self._keys, self._running, self._own_addends)
        )
        self._queries = [chunk | {"query": x} for chunk, x in zip(self._queries, queries, strict=True)]
        return parcel

    def _visit(
        self, steps: range, step: Any, keys: Chunks, running: list[Arrays], queries: _Rows
    ) -> tuple[list[Arrays], list[Chunks]]:
        """Works on the blocks of these queries and keys, at one of `steps`. Also returns each block's KV gradients."""
        ring, schedule, running, addends = self._ring, self._schedule, list(running), []
        for (q, rows), ((paired, kv), is_certain) in itertools.product(queries, schedule.pairs(steps).items()):
            if q != paired or not rows:
                continue
            first_query, first_key = schedule.starts(self._device, step, q, kv)
            owner = schedule.owner(self._device, step)
            ids = {name: lax.dynamic_index_in_dim(x, owner, keepdims=False) for name, x in self._segments[kv].items()}
            block = ring.place(ring.take(self._queries[q], rows) | keys[kv] | ids, first_query + rows.start, first_key)
            work = self._work
            if not is_certain:
                work = functools.partial(lax.cond, schedule.is_visible(first_query, first_key), work, self._skip)
            updated, gradients = work(block, ring.take(running[q], rows))
            running[q] = ring.put(running[q], rows, updated)
            addends.append({kv: gradients})
        return running, addends

    def _skip(self, block: Arrays, running: Arrays) -> tuple[Arrays, Arrays]:
        return running, {name: jnp.zeros_like(block[name]) for name in self._kv_gradients}

    def _total(self, keys: Chunks, addends: list[Chunks]) -> Chunks:
        """Adds up the gradients of these keys, in the accumulator's dtype."""
        accumulator = accumulator_dtype(self._dtype)

        def total(kv: int, name: str) -> jax.Array:
            terms = [addend[kv][name].astype(accumulator) for addend in addends if kv in addend]
            return functools.reduce(jnp.add, terms or [jnp.zeros_like(keys[kv][name], accumulator)])

        return {kv: {name: total(kv, name) for name in self._kv_gradients} for kv in keys}
