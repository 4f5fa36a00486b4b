"""The forward and backward passes round the ring. Each holds at most two shards of keys and values at a time.

The loops are scans. If they were unrolled, their transfers would depend on no arithmetic, so XLA would be free to run
them all first.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common.sinks import sink_gradient
from jaxattn._ops.merge import merge_stacked
from jaxattn._ops.ring.schedule import Schedule
from jaxattn._problems import Arrays, Attention, accumulator_dtype, derivative, primal
from jaxattn._transforms import autodiff, primitive, sharding

State = TypeVar("State")
Chunks = list[Arrays]
_Running = tuple[jax.Array, jax.Array, jax.Array]
"""The running `out`, `lse` and `lse_lo` over the keys so far, each with the query axis before the head axis."""

_TRAVELLING = ("key", "value", "kv_segments")


@dataclasses.dataclass(frozen=True)
class Ring:
    problem: Attention
    """The attention of one chunk of queries to one chunk of keys."""
    schedule: Schedule


def forward(ring: Ring, operands: Arrays) -> Arrays:
    """Returns `out`, `lse` and `lse_lo`, with the axes that the problem gives them."""
    queries, keys = _cut(ring, operands)
    dtype, value_dim = operands["query"].dtype, operands["value"].shape[-1]
    accumulator = accumulator_dtype(dtype)

    def begin(chunk: Arrays) -> _Running:
        # These zeros are derived from the query so that they have its type within any mesh.
        rows = jnp.zeros_like(chunk["query"], accumulator).sum(-1)
        sinks = operands["sinks"][..., None, :] if "sinks" in operands else -np.inf
        return jnp.broadcast_to(rows[..., None], (*rows.shape, value_dim)), rows + sinks, rows

    def absorb(running: _Running, block: Arrays) -> _Running:
        part = primitive.bind(autodiff.forward_call(ring.problem, block), block)
        added = part["out"].astype(accumulator), part["lse"].mT, part["lse_lo"].mT
        outs, lses, lses_lo = map(jnp.stack, zip(running, added, strict=True))
        return merge_stacked(outs, lses, lses_lo, axis=0)

    def visit(step: Any, keys: Chunks, running: list[Any]) -> list[Any]:
        running = list(running)
        for q, kv in ring.schedule.pairs:
            work = functools.partial(absorb, running[q])
            running[q] = _if_visible(ring, step, (q, kv), queries[q] | keys[kv], work, running[q])
        return running

    merged = _go_round(ring.schedule, keys, visit, [begin(chunk) for chunk in queries])
    return _join(ring, [{"out": out.astype(dtype), "lse": lse.mT, "lse_lo": lo.mT} for out, lse, lo in merged])


def backward(ring: Ring, saved: Arrays, cotangents: Arrays, wanted: Sequence[str]) -> Arrays:
    """Returns the gradients of the operands in `wanted`, by those operands' names.

    Given the whole sequence's `out` and `lse`, the ordinary backward pass over a block gives exactly that block's
    share. The dK and dV accumulators follow their block one step behind, so that sending them overlaps with compute
    too.
    """
    schedule, accumulator = ring.schedule, accumulator_dtype(saved["query"].dtype)
    queries, keys = _cut(ring, saved | {derivative(name): x for name, x in cotangents.items()})
    from_blocks = [name for name in wanted if name != "sinks"]

    def zeros(chunk: Arrays, dtype: Any = None) -> Arrays:
        return {name: jnp.zeros_like(x, dtype) for name, x in chunk.items() if name in from_blocks}

    def gradients_of(block: Arrays) -> Arrays:
        given = {name: x for name, x in block.items() if name == primal(name)}
        moved = {name: block[derivative(name)] for name in cotangents}
        call = autodiff.forward_call(ring.problem, given)
        addends = primitive.backward_call(
            call, {x: given[x] for x in call.inputs}, moved, [*map(derivative, from_blocks)]
        )
        return {primal(name): x for name, x in addends.items()}

    def visit(step: Any, keys: Chunks, sums: tuple[Chunks, Chunks]) -> tuple[Chunks, Chunks]:
        staying, arriving = list(sums[0]), list(schedule.shift(sums[1], int(len(schedule.steps) > 1)))
        for q, kv in schedule.pairs:
            block = queries[q] | keys[kv]
            addends = _if_visible(ring, step, (q, kv), block, gradients_of, zeros(block))
            for side, i in ((staying, q), (arriving, kv)):
                side[i] = {name: x + addends[name].astype(accumulator) for name, x in side[i].items()}
        return staying, arriving

    found = {"sinks": _sinks_gradient(saved, cotangents)} if "sinks" in wanted else {}
    if from_blocks:
        start = [zeros(chunk, accumulator) for chunk in queries], [zeros(chunk, accumulator) for chunk in keys]
        stayed, travelled = (_join(ring, side) for side in _go_round(schedule, keys, visit, start))
        stayed, travelled = ({name: x.astype(saved[name].dtype) for name, x in y.items()} for y in (stayed, travelled))
        found |= stayed | schedule.shift(travelled, -schedule.steps[-1])
    return found


def _go_round(schedule: Schedule, keys: Chunks, visit: Callable[[Any, Chunks, State], State], state: State) -> State:
    """Calls `visit` at each step, with the keys that the device has then. The next transfer is issued first."""

    def advance(carry: tuple[Chunks, State], step: jax.Array) -> tuple[tuple[Chunks, State], None]:
        current, state = carry
        upcoming = schedule.shift(current, 1)
        return (upcoming, visit(step, current, state)), None

    *steps, last = schedule.steps
    keys = schedule.shift(keys, schedule.steps[0])
    if steps:
        (keys, state), _ = lax.scan(advance, (keys, state), jnp.array(steps, np.int32))
    return visit(last, keys, state)


def _if_visible(
    ring: Ring, step: Any, pair: tuple[int, int], block: Arrays, work: Callable[[Arrays], State], otherwise: State
) -> State:
    """Runs `work` on the block if any of its queries sees any of its keys, and returns `otherwise` if none does."""
    schedule = ring.schedule
    if ring.problem.q_offset is not None:
        return work(block)
    offset = schedule.offset(lax.axis_index(schedule.axis_name), step, *pair)
    block = sharding.vary_together(block | {"q_offset": offset.reshape((1,) * (block["query"].ndim - 3))})
    if schedule.pairs[pair]:
        return work(block)
    return lax.cond(schedule.is_visible(offset), lambda: work(block), lambda: otherwise)


def _sinks_gradient(saved: Arrays, cotangents: Arrays) -> jax.Array:
    sinks, lse = saved["sinks"], saved["lse"]
    delta = (cotangents["out"].astype(lse.dtype) * saved["out"].astype(lse.dtype)).sum(-1).mT - cotangents.get("lse", 0)
    addends = sink_gradient(saved, jnp.where(jnp.isneginf(lse), 0, delta))
    return addends.sum([i for i, size in enumerate(sinks.shape) if size == 1], keepdims=True)


def _sequence_axis(ring: Ring, name: str) -> int | None:
    axes = ring.problem.axes(primal(name))
    return next((i - len(axes) for i, axis in enumerate(axes) if axis in ("q_len", "kv_len")), None)


def _cut(ring: Ring, arrays: Arrays) -> tuple[Chunks, Chunks]:
    """Cuts the arrays into the query chunks, which stay, and the KV chunks, which travel. Sinks belong to neither."""
    count = ring.schedule.chunks
    queries: Chunks = [{} for _ in range(count)]
    keys: Chunks = [{} for _ in range(count)]
    for name, x in arrays.items():
        if name != "sinks":
            axis = _sequence_axis(ring, name)
            parts = [x] * count if axis is None or count == 1 else jnp.split(x, count, axis)
            for chunk, part in zip(keys if name in _TRAVELLING else queries, parts, strict=True):
                chunk[name] = part
    return queries, keys


def _join(ring: Ring, chunks: Chunks) -> Arrays:
    """Concatenates the chunks along the sequence.

    An array with no such axis is a shared operand's gradient, and is summed.
    """

    def join(name: str) -> jax.Array:
        parts, axis = [chunk[name] for chunk in chunks], _sequence_axis(ring, name)
        return functools.reduce(jnp.add, parts) if axis is None else jnp.concatenate(parts, axis)

    return {name: join(name) for name in chunks[0]}
