"""Runs a backward pass on a few sequences and heads at a time, so that these chunks share one scratch array for dS."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._problems import Arrays, primal


@dataclasses.dataclass(frozen=True)
class Size:
    """The size of a chunk. Each number divides the call's own."""

    batch: int
    kv_heads: int


def run(g: FlashGeometry, inputs: Arrays, size: Size, execute: Callable[[FlashGeometry, Arrays], Arrays]) -> Arrays:
    """Calls `execute` on each chunk, and assembles its results: `FlashGeometry.gradients` and `d_bias`.

    Each input's batch axis must have size 1 or the whole batch's size.
    """
    head_chunks = g.kv_heads // size.kv_heads
    counts = {"batch": g.batch // size.batch, "heads": head_chunks, "kv_heads": head_chunks}

    def slice_of(name: str, shape: tuple[int, ...], number: jax.Array) -> tuple[list[jax.Array], list[int]]:
        positions = {"batch": number // head_chunks, "heads": number % head_chunks, "kv_heads": number % head_chunks}
        axes = ("batch", *g.problem.axes("lse" if name == "deltas" else primal(name)))
        starts, sizes = [jnp.zeros_like(number)] * len(shape), list(shape)
        for i, axis in enumerate(axes):
            if axis in counts and shape[i] > 1:
                sizes[i] //= counts[axis]
                starts[i] = positions[axis] * sizes[i]
        return starts, sizes

    bias = inputs["bias"]
    sums_chunks = bias.shape[0] == 1 < counts["batch"] or bias.shape[1] == 1 < head_chunks

    def run_chunk(outputs: Arrays, number: jax.Array) -> tuple[Arrays, None]:
        chunk = {name: lax.dynamic_slice(x, *slice_of(name, x.shape, number)) for name, x in inputs.items()}
        results = execute(FlashGeometry.of(g.problem, chunk), chunk)
        for name, whole in outputs.items():
            starts, sizes = slice_of(name, whole.shape, number)
            x = results[name].astype(whole.dtype)
            if name == "d_bias" and sums_chunks:
                x += lax.dynamic_slice(whole, starts, sizes)
            results[name] = lax.dynamic_update_slice(whole, x, starts)
        return {name: results[name] for name in outputs}, None

    outputs = {name: lax.empty(x.shape, x.dtype) for name, x in g.gradients().items()}
    outputs["d_bias"] = jnp.zeros(bias.shape, np.float32) if sums_chunks else lax.empty(bias.shape, bias.dtype)
    return lax.scan(run_chunk, outputs, jnp.arange(counts["batch"] * head_chunks, dtype=np.int32))[0]
