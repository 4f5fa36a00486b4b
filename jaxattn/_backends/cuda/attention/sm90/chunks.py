"""Runs a backward pass on a few batch items and heads at a time, so that the rounds share one scratch array."""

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
    """Of a round. Each number divides the call's own."""

    items: int
    kv_heads: int


def run(g: FlashGeometry, inputs: Arrays, size: Size, execute: Callable[[FlashGeometry, Arrays], Arrays]) -> Arrays:
    """`execute` gives `FlashGeometry.gradients` and `d_bias`. An input has either one batch item or all."""
    head_rounds = g.kv_heads // size.kv_heads
    rounds = {"items": g.batch // size.items, "heads": head_rounds, "kv_heads": head_rounds}

    def window(name: str, shape: tuple[int, ...], number: jax.Array) -> tuple[list[jax.Array], list[int]]:
        places = {"items": number // head_rounds, "heads": number % head_rounds, "kv_heads": number % head_rounds}
        axes = ("items", *g.problem.axes("lse" if name == "deltas" else primal(name)))
        starts, sizes = [jnp.zeros_like(number)] * len(shape), list(shape)
        for i, axis in enumerate(axes):
            if axis in rounds and shape[i] > 1:
                sizes[i] //= rounds[axis]
                starts[i] = places[axis] * sizes[i]
        return starts, sizes

    bias = inputs["bias"]
    sums_rounds = bias.shape[0] == 1 < rounds["items"] or bias.shape[1] == 1 < head_rounds

    def advance(outputs: Arrays, number: jax.Array) -> tuple[Arrays, None]:
        part = {name: lax.dynamic_slice(x, *window(name, x.shape, number)) for name, x in inputs.items()}
        results = execute(FlashGeometry.of(g.problem, part), part)
        for name, whole in outputs.items():
            starts, sizes = window(name, whole.shape, number)
            x = results[name].astype(whole.dtype)
            if name == "d_bias" and sums_rounds:
                x += lax.dynamic_slice(whole, starts, sizes)
            results[name] = lax.dynamic_update_slice(whole, x, starts)
        return {name: results[name] for name in outputs}, None

    outputs = {name: lax.empty(x.shape, x.dtype) for name, x in g.gradients().items()}
    outputs["d_bias"] = jnp.zeros(bias.shape, np.float32) if sums_rounds else lax.empty(bias.shape, bias.dtype)
    return lax.scan(advance, outputs, jnp.arange(rounds["items"] * head_rounds, dtype=np.int32))[0]
