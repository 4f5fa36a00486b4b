"""The arithmetic of the ring's forward and backward passes: what a block adds to the results, or to the gradients."""

from collections.abc import Sequence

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
    dtype, value_dim = operands["query"].dtype, operands["value"].shape[-1]
    accumulator = accumulator_dtype(dtype)

    def absorb(block: Arrays, running: Arrays) -> tuple[Arrays, Arrays]:
        part = primitive.bind(autodiff.forward_call(ring.problem, block), block)
        lses, lses_lo = (jnp.stack([running[name], part[name]]) for name in ("lse", "lse_lo"))
        weights, lse, lse_lo = merge_weights(lses, lses_lo, axis=0)
        # The outputs are not stacked, so that XLA can update the running one in place.
        old, new = weights.mT[..., None]
        return {"out": old * running["out"] + new * part["out"].astype(accumulator), "lse": lse, "lse_lo": lse_lo}, {}

    # These zeros are derived from the query so that they have its type within any mesh.
    rows = jnp.zeros_like(operands["query"], accumulator).sum(-1)
    start = {
        "out": jnp.broadcast_to(rows[..., None], (*rows.shape, value_dim)),
        "lse": rows.mT + (_sinks_by_row(ring, operands) if "sinks" in operands else -np.inf),
        "lse_lo": rows.mT,
    }
    results = circuit.run(ring, _without_sinks(operands), absorb, start)
    return results | {"out": results["out"].astype(dtype)}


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


def _without_sinks(arrays: Arrays) -> Arrays:
    """A sink counts once for each query, so it belongs to no block."""
    return {name: x for name, x in arrays.items() if name != "sinks"}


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
