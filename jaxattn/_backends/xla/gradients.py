"""What the backward passes share: sums over tiles for the gradients that are wanted."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxattn._backends.xla import scores
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._problems import Arrays


def zeros(grid: Grid, wanted: Sequence[str]) -> Arrays:
    def start(name: str) -> jax.Array:
        x = grid.arrays[name]
        # Such a bias gets one term for each element, so a wider copy of it would gain nothing.
        written_once = name == "bias" and x.shape[-2:] == (grid.q_len, grid.kv_len)
        wide = jnp.float64 if x.dtype == jnp.float64 else grid.accumulator
        return grid.vary(jnp.zeros(x.shape, x.dtype if written_once else wide))

    return {name: start(name) for name in wanted}


def score_pullback(tile: Tile, wanted: Sequence[str]) -> tuple[jax.Array, Callable[[jax.Array], Arrays]]:
    """The tile's scores, and the function from their cotangent to the gradients of the operands in `wanted`."""
    parts = scores.load(tile, scores.score_operands(tile.grid))
    moving = {name: x for name, x in parts.items() if name in wanted}
    s, pullback = jax.vjp(lambda moving: scores.scores(tile, parts | moving), moving)
    return s, lambda d_scores: pullback(d_scores)[0]


def of_value(tile: Tile, weights: jax.Array, d_out: jax.Array) -> jax.Array:
    def mix(value: jax.Array) -> jax.Array:
        return scores.mix_values(tile.grid, weights, scores.without_padding(tile, "value", value))

    mixed, pullback = jax.vjp(mix, scores.load(tile, ["value"])["value"])
    return pullback(jnp.broadcast_to(jnp.swapaxes(d_out, -3, -2), mixed.shape))[0]


def add(tile: Tile, sums: Arrays, terms: Arrays) -> Arrays:
    return {name: tile.add(name, x, terms[name]) for name, x in sums.items()}
