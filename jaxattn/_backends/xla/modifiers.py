"""Evaluates a `score_mod` or a `mask_mod` at every score of a tile."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._backends.xla.tiles import Tile
from jaxattn._mods import tracing
from jaxattn._problems import Arrays, Modifier


def coordinates(tile: Tile) -> list[Any]:
    """The batch index, head, query position and key position, each with the scores' rank. The first two may be None."""
    grid = tile.grid
    offset = grid.per_sequence("q_offset", grid.problem.q_offset, trailing=3)
    positions = [tile.as_queries(tile.indices("q_len")) + offset, tile.as_keys(tile.indices("kv_len"))]
    if "kv_offset" in grid.arrays:
        positions = [x + grid.per_sequence("kv_offset", None, trailing=3) for x in positions]
    return [
        grid.per_sequence("batch_index", None, trailing=3),
        grid.per_sequence("head_index", None, trailing=2),
        *positions,
    ]


def apply(
    tile: Tile, modifier: Modifier, arrays: Arrays, *score: jax.Array, keep: jax.Array | None = None
) -> jax.Array:
    """Maps a modifier over the tile. Each argument is mapped only over the axes along which it varies.

    A `score_mod` also takes the `score`, and `keep`, which says which scores are visible.
    """
    rank = len(tile.grid.batch)
    captured = [jnp.expand_dims(arrays[name], range(rank, rank + 3)) for name in modifier.captured]

    def over(axes: int, *args: jax.Array) -> jax.Array:
        if axes == 0:
            return tracing.evaluate(modifier, *args[1:], is_visible=None if keep is None else args[0])
        in_axes = [None if x.shape[0] == 1 else 0 for x in args]
        sliced = [x[0] if axis is None else x for x, axis in zip(args, in_axes, strict=True)]
        inner = functools.partial(over, axes - 1)
        return jax.vmap(inner, in_axes)(*sliced) if 0 in in_axes else inner(*sliced)[None]

    is_visible = tile.grid.vary(jnp.ones((1,) * (rank + 3), bool) if keep is None else keep)
    result = over(rank + 3, is_visible, *captured, *score, *map(tile.grid.vary, coordinates(tile)))
    return tile.grid.vary(result)
