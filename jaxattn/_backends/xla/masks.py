"""Which scores of a tile are visible, and whether the whole tile can be skipped."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.xla import modifiers
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._problems import Attention


def has_element_mask(grid: Grid) -> bool:
    """Whether the call has a dense mask, a block mask, segment ids or a mask_mod."""
    has_array = not {"mask", "block_mask", "q_segments"}.isdisjoint(grid.arrays)
    return has_array or getattr(grid.problem, "mask_mod", None) is not None


def _window(grid: Grid, trailing: int = 0) -> tuple[Any, Any]:
    """The window's sides. Traced ones have the batch axes, and then `trailing` axes of size 1."""
    left, right = grid.problem.window
    if (sides := grid.arrays.get("window_sides")) is None:
        return left, right
    traced = [sides[(..., i, *[None] * trailing)] for i in range(2)]
    return None if left is None else traced[0], None if right is None else traced[1]


def _from_block_mask(tile: Tile) -> jax.Array:
    """Expands the entries of the block mask that lie in the tile to one for each score."""
    problem, entries = tile.grid.problem, tile.grid.arrays["block_mask"]
    assert isinstance(problem, Attention)
    assert problem.block_size is not None
    for position, axis, size in zip((-2, -1), ("q_len", "kv_len"), problem.block_size, strict=True):
        if entries.shape[position] != 1:
            entries = jnp.take(entries, tile.indices(axis) // size, position, mode="clip")
    return entries


def visible(tile: Tile) -> jax.Array | None:
    """Which scores are visible, in a shape that broadcasts to the tile's scores; None if all are."""
    grid, (left, right) = tile.grid, _window(tile.grid, trailing=3)
    *_, q_pos, kv_pos = modifiers.coordinates(tile)
    conditions = []
    for axis, reshape in (("q_len", tile.as_queries), ("kv_len", tile.as_keys)):
        conditions += [reshape(rows) for rows in (tile.is_new(axis), tile.is_unpadded(axis)) if rows is not None]
    if left is not None:
        conditions.append(kv_pos >= q_pos - left)
    if right is not None:
        conditions.append(kv_pos <= q_pos + right)
    if "q_segments" in grid.arrays:
        conditions.append(tile.as_queries(tile.take("q_segments")) == tile.as_keys(tile.take("kv_segments")))
    if "mask" in grid.arrays:
        conditions.append(tile.take("mask"))
    if "block_mask" in grid.arrays:
        conditions.append(_from_block_mask(tile))
    if "bias" in grid.arrays:
        conditions.append(tile.take("bias").astype(grid.accumulator) != -jnp.inf)
    if (modifier := getattr(grid.problem, "mask_mod", None)) is not None:
        conditions.append(modifiers.apply(tile, modifier, grid.arrays))
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def all_rows_see_the_first_key(tile: Tile) -> bool:
    """Whether that is known while tracing, as it is for a causal call with no other mask."""
    grid, (left, right), offset = tile.grid, tile.grid.problem.window, tile.grid.problem.q_offset
    is_plain = {"bias", "q_lengths", "kv_lengths", "window_sides"}.isdisjoint(grid.arrays) and not has_element_mask(
        grid
    )
    is_causal = left is None and isinstance(right, int) and isinstance(offset, int) and offset + right >= 0
    return is_plain and is_causal and tile.is_new("q_len") is None


def unless_hidden(tile: Tile, compute: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Calls `compute` if any score of the tile may be visible, and `otherwise` if not."""
    grid, (left, right) = tile.grid, _window(tile.grid)
    has_range = grid.problem.window != (None, None) or "q_lengths" in grid.arrays or "kv_lengths" in grid.arrays
    has_mask = has_element_mask(grid)
    if not (has_range or has_mask) or all(blocks.count == 1 for blocks in grid.blocks.values()):
        return compute()

    def bounds(axis: str, lengths: str) -> tuple[Any, Any]:
        start = tile.start(axis)
        return start, jnp.minimum(start + tile.size(axis), grid.per_sequence(lengths, np.iinfo(np.int32).max))

    (q_begin, q_end), (kv_begin, kv_end) = bounds("q_len", "q_lengths"), bounds("kv_len", "kv_lengths")
    offset = grid.per_sequence("q_offset", grid.problem.q_offset)
    if left is not None:
        kv_begin = jnp.maximum(kv_begin, q_begin + offset - left)
    if right is not None:
        kv_end = jnp.minimum(kv_end, q_end + offset + right)
    needed = jnp.any((q_begin < q_end) & (kv_begin < kv_end))
    if has_mask:
        needed = lax.cond(needed, lambda: jnp.any(cast(jax.Array, visible(tile))), lambda: grid.vary(jnp.array(False)))
    return lax.cond(needed, compute, otherwise)
