"""The arithmetic of the ring's passes: what a block adds to the results, to their tangents, or to the gradients."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common.sinks import sink_gradient
from jaxattn._ops.merge import merge_weights
from jaxattn._ops.ring import circuit
from jaxattn._ops.ring.blocks import TRAVELLING, Ring
from jaxattn._problems import Arrays, accumulator_dtype, derivative, primal
from jaxattn._transforms import autodiff, primitive


def forward(ring: Ring, operands: Arrays) -> Arrays:
    """Returns `out`, `lse` and `lse_lo`, with the axes that the problem gives them."""

    def absorb(block: Arrays, running: Arrays) -> tuple[Arrays, Arrays]:
        return _merged(running, primitive.bind(autodiff.forward_call(ring.problem, block), block)), {}

    results = circuit.run(ring, _without_sinks(operands), absorb, _before_any_key(ring, operands))
    return results | {"out": results["out"].astype(operands["query"].dtype)}


def tangent(ring: Ring, operands: Arrays, tangents: Arrays) -> Arrays:
    """Returns `d_out` and `d_lse`, given each nonzero `d_<operand>`. Those of keys and values travel with them."""

    def absorb(block: Arrays, running: Arrays) -> tuple[Arrays, Arrays]:
        given = {name: x for name, x in block.items() if name == primal(name)}
        call = autodiff.forward_call(ring.problem, given)
        part = primitive.bind(call, given)
        if moves := {name: x for name, x in block.items() if name not in given}:
            part |= primitive.tangent_call(call, given | part, moves)
        return _with_tangents(_merged, running, part), {}

    start = _with_tangents(functools.partial(_before_any_key, ring), operands | tangents)
    results = circuit.run(ring, _without_sinks(operands | tangents), absorb, start)
    return {"d_out": results["d_out"].astype(operands["query"].dtype), "d_lse": results["d_lse"]}


def backward(ring: Ring, saved: Arrays, cotangents: Arrays, wanted: Sequence[str]) -> Arrays:
    """Returns the gradients of the operands in `wanted`, by those operands' names.

    Given the whole sequence's `out` and `lse`, the ordinary backward pass over a block gives exactly that block's
    share.
    """
    accumulator = accumulator_dtype(saved["query"].dtype)
    from_blocks = [name for name in wanted if name != "sinks"]
    of_keys = [name for name in wanted if name in TRAVELLING]

    def add_gradients(block: Arrays, sums: Arrays) -> tuple[Arrays, Arrays]:
        given = {name: x for name, x in block.items() if name == primal(name)}
        moved = {name: block[derivative(name)] for name in cotangents}
        call = autodiff.forward_call(ring.problem, given)
        addends = primitive.backward_call(
            call, {x: given[x] for x in call.inputs}, moved, [*map(derivative, from_blocks)]
        )
        sums = {name: x + addends[derivative(name)].astype(x.dtype) for name, x in sums.items()}
        return sums, {name: addends[derivative(name)] for name in of_keys}

    found = {"sinks": _sinks_gradient(ring, saved, cotangents)} if "sinks" in wanted else {}
    if from_blocks:
        arrays = _without_sinks(saved) | {derivative(name): x for name, x in cotangents.items()}
        start = {
            name: jnp.zeros_like(saved[name], np.float64 if saved[name].dtype == np.float64 else accumulator)
            for name in from_blocks
            if name not in of_keys
        }
        found |= circuit.run(ring, arrays, add_gradients, start, of_keys)
    return {name: x.astype(saved[name].dtype) for name, x in found.items()}


def _before_any_key(ring: Ring, operands: Arrays) -> Arrays:
    """Returns the running results at the start, when a query has only its sink."""
    # These zeros are derived from the query so that they have its type within any mesh.
    rows = jnp.zeros_like(operands["query"], accumulator_dtype(operands["query"].dtype)).sum(-1)
    return {
        "out": jnp.broadcast_to(rows[..., None], (*rows.shape, operands["value"].shape[-1])),
        "lse": rows.mT + (_sinks_by_row(ring, operands) if "sinks" in operands else -np.inf),
        "lse_lo": rows.mT,
    }


def _merged(running: Arrays, part: Arrays) -> Arrays:
    """Returns the running results with a block's merged into them."""
    lses, lses_lo = (jnp.stack([running[name], part[name]]) for name in ("lse", "lse_lo"))
    weights, lse, lse_lo = merge_weights(lses, lses_lo, axis=0)
    # The outputs are not stacked, so that XLA can update the running one in place.
    old, new = weights.mT[..., None]
    return {"out": old * running["out"] + new * part["out"].astype(new.dtype), "lse": lse, "lse_lo": lse_lo}


def _with_tangents(fn: Callable[..., Arrays], *arguments: Arrays) -> Arrays:
    """Calls a function that gives running results, and adds their tangents, from any `d_<name>` in its arguments."""
    moves = [{primal(name): x for name, x in arrays.items() if name != primal(name)} for arrays in arguments]
    moving = [{name: arrays[name] for name in moved} for arrays, moved in zip(arguments, moves, strict=True)]
    results, moved = jax.jvp(lambda moving: fn(*map(operator.or_, arguments, moving)), (moving,), (moves,))
    return results | {derivative(name): moved[name] for name in ("out", "lse")}


def _without_sinks(arrays: Arrays) -> Arrays:
    """A sink counts once for each query, so it belongs to no block."""
    return {name: x for name, x in arrays.items() if primal(name) != "sinks"}


def _sinks_by_row(ring: Ring, operands: Arrays) -> jax.Array:
    """Returns the sinks as they broadcast to `lse`. No derivative passes through a padded row."""
    sinks = operands["sinks"][..., None]
    if "q_lengths" not in operands:
        return sinks
    return jnp.where(ring.unpadded_queries(operands["q_lengths"]), sinks, lax.stop_gradient(sinks))


def _sinks_gradient(ring: Ring, saved: Arrays, cotangents: Arrays) -> jax.Array:
    sinks, lse = saved["sinks"], saved["lse"]
    delta = (cotangents["out"].astype(lse.dtype) * saved["out"].astype(lse.dtype)).sum(-1).mT - cotangents.get("lse", 0)
    counts = ~jnp.isneginf(lse)
    if "q_lengths" in saved:
        counts &= ring.unpadded_queries(saved["q_lengths"])
    addends = sink_gradient(saved, jnp.where(counts, delta, 0))
    return addends.sum([i for i, size in enumerate(sinks.shape) if size == 1], keepdims=True)
