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
        d_qk, addends = to_qk(d_scores)
        if "query" in wanted:
            addends["query"] = to_query(d_qk)[0]
        if "key" in wanted:
            addends["key"] = over_queries(tile, "key", d_qk, scores.without_padding(tile, "query", operands["query"]))
        return addends

    return s, pullback


def over_queries(tile: Tile, name: str, pairs: jax.Array, rows: jax.Array) -> jax.Array:
    """Contracts `pairs [..., H, T, S]` with `rows [..., T, H, D]` over the queries: dS with Q, or P with dO.

    The result is the gradient of `name`, the key or the value. Here `pairs` is the matmul's right operand. The
    derivative of `scores.raw_scores` would make it the left one, which XLA's CPU back end transposes first, at the cost
    of three or four matmuls.
    """

    def matmul(x: jax.Array) -> jax.Array:
        return scores.pv_matmul(tile, pairs, scores.without_padding(tile, name, x))

    result, pullback = jax.vjp(matmul, scores.load(tile, [name])[name])
    return pullback(jnp.broadcast_to(jnp.swapaxes(rows, -3, -2), result.shape))[0]


def add(tile: Tile, sums: Arrays, addends: Arrays) -> Arrays:
    """Adds one tile's share of each gradient to its accumulator."""
    return {name: tile.add(name, x, addends[name]) for name, x in sums.items()}
