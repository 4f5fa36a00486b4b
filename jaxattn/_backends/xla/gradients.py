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
    moving = {name: x for name, x in parts.items() if name in wanted and name not in ("query", "key")}
    products, to_query = jax.vjp(lambda query: scores.products(tile, query, parts["key"]), parts["query"])
    s, to_products = jax.vjp(lambda x, moving: scores.from_products(tile, parts | moving, x), products, moving)

    def pullback(d_scores: jax.Array) -> Arrays:
        d_products, terms = to_products(d_scores)
        if "query" in wanted:
            terms["query"] = to_query(d_products)[0]
        if "key" in wanted:
            terms["key"] = over_queries(tile, "key", d_products, scores.without_padding(tile, "query", parts["query"]))
        return terms

    return s, pullback


def over_queries(tile: Tile, name: str, weights: jax.Array, rows: jax.Array) -> jax.Array:
    """Sums `rows [..., T, H, D]` with `weights [..., H, T, S]`, for the gradient of the key or the value.

    Here the weights are the product's right factor. The derivative of `scores.products` would make them the left one,
    which XLA's CPU back end transposes first, at the cost of three or four products.
    """

    def mix(x: jax.Array) -> jax.Array:
        return scores.mix_values(tile, weights, scores.without_padding(tile, name, x))

    mixed, pullback = jax.vjp(mix, scores.load(tile, [name])[name])
    return pullback(jnp.broadcast_to(jnp.swapaxes(rows, -3, -2), mixed.shape))[0]


def add(tile: Tile, sums: Arrays, terms: Arrays) -> Arrays:
    return {name: tile.add(name, x, terms[name]) for name, x in sums.items()}
