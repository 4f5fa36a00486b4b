"""What the backward passes share: accumulating the wanted gradients over tiles."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxattn._backends.xla import scores
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._problems import Arrays


def zeros(grid: Grid, wanted: Sequence[str]) -> Arrays:
    """An accumulator for the gradient of each operand in `wanted`."""

    def start(name: str) -> jax.Array:
        x = grid.arrays[name]
        # A full-size bias gets one addend for each element, so a more precise accumulator would gain nothing.
        written_once = name == "bias" and x.shape[-2:] == (grid.q_len, grid.kv_len)
        dtype = jnp.float64 if x.dtype == jnp.float64 else grid.accumulator
        return grid.vary(jnp.zeros(x.shape, x.dtype if written_once else dtype))

    return {name: start(name) for name in wanted}


def score_pullback(tile: Tile, wanted: Sequence[str]) -> tuple[jax.Array, Callable[[jax.Array], Arrays]]:
    """The tile's scores, and the function from their cotangent, dS, to the gradients of the operands in `wanted`."""
    operands = scores.load(tile, scores.score_operands(tile.grid))
    primals = {name: x for name, x in operands.items() if name in wanted and name not in ("query", "key")}
    qk, to_query = jax.vjp(lambda query: scores.raw_scores(tile, query, operands["key"]), operands["query"])
    s, to_qk = jax.vjp(lambda x, primals: scores.from_raw_scores(tile, operands | primals, x), qk, primals)

    def pullback(d_scores: jax.Array) -> Arrays:
        # A scale that multiplied dS as well as the scores would be expanded to their shape, by XLA's CPU back end.
        scale = tile.grid.problem.scale if scores.are_only_scaled(tile) else None
        d_qk, addends = d_scores, Arrays()
        if scale is None:
            d_qk, addends = to_qk(d_scores)
        if "query" in wanted:
            addends["query"] = to_query(d_qk)[0]
        if "key" in wanted:
            query = scores.without_padding(tile, "query", operands["query"])
            addends["key"] = scores.gradient_matmul(tile, "key", d_qk, query)
        return addends if scale is None else {name: x * scale for name, x in addends.items()}

    return s, pullback


def add(tile: Tile, sums: Arrays, addends: Arrays) -> Arrays:
    """Adds one tile's share of each gradient to its accumulator."""
    return {name: tile.add(name, x, addends[name]) for name, x in sums.items()}
