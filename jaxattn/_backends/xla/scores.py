"""The scores of one tile, `[..., heads, queries, keys]`: their products, what modifies them and what hides them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.xla import visible_matmul
from jaxattn._backends.xla.factors import never_a_scalar
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._mods import tracing
from jaxattn._problems import Arrays, Modifier


def dot_keys(tile: Tile, rows: jax.Array, keys: jax.Array) -> jax.Array:
    """`[..., T, H, D]` by `[..., S, G, D]` to `[..., H, T, S]`."""
    grid = tile.grid
    rows = never_a_scalar(rows).reshape(*rows.shape[:-2], grid.kv_heads, grid.heads // grid.kv_heads, rows.shape[-1])
    product = _per_kv_head(tile, keys, rows=jnp.moveaxis(rows, -4, -2))
    return product.reshape(*grid.batch, grid.heads, *product.shape[-2:])


def mix_values(tile: Tile, weights: jax.Array, values: jax.Array) -> jax.Array:
    """`[..., H, T, S]` by `[..., S, G, Dv]` to `[..., H, T, Dv]`."""
    product = never_a_scalar(_per_kv_head(tile, values, pairs=_by_group(tile.grid, weights)))
    return product.reshape(*tile.grid.batch, tile.grid.heads, *product.shape[-2:])


def _by_group(grid: Grid, x: jax.Array) -> jax.Array:
    """Splits the heads of `[..., H, T, S]`, which may be broadcast, by key/value head."""
    heads = (1, 1) if x.shape[-3] == 1 else (grid.kv_heads, grid.heads // grid.kv_heads)
    return x.reshape(*x.shape[:-3], *heads, *x.shape[-2:])


def _per_kv_head(tile: Tile, keys: jax.Array, **other: jax.Array) -> jax.Array:
    """Batch and heads stay apart: folding them would gather."""
    grid = tile.grid
    factors = other | {"keys": never_a_scalar(jnp.moveaxis(keys, -3, -2))}
    factors = {
        role: grid.vary(jnp.broadcast_to(x, grid.batch + x.shape[len(grid.batch) :])) for role, x in factors.items()
    }
    keep = visible(tile) if _has_pattern(grid) or "bias" in grid.arrays else None
    return visible_matmul.product(None if keep is None else grid.vary(_by_group(grid, keep)), grid.precision, **factors)


def _has_pattern(grid: Grid) -> bool:
    return "mask" in grid.arrays or "q_segments" in grid.arrays or getattr(grid.problem, "mask_mod", None) is not None


def load(tile: Tile, names: Iterable[str]) -> Arrays:
    """The tile's parts of those arrays that the call has, with floats in the accumulator's dtype."""
    grid = tile.grid
    parts = {name: tile.take(name) for name in names if name in grid.arrays}
    captured = _captured(grid)
    return {name: x if name in captured else x.astype(grid.accumulator) for name, x in parts.items()}


def score_operands(grid: Grid) -> tuple[str, ...]:
    """The arrays that `scores` reads."""
    return ("query", "key", "bias", "scale", *_captured(grid))


def without_padding(tile: Tile, name: str, x: jax.Array) -> jax.Array:
    """Zeroes the padded rows of a query, key or value, because even a weight of zero would let NaN through."""
    axis = tile.grid.problem.axes(name)[0]
    return tile.keep(tile.is_real(axis), axis, name, x)


def scores(tile: Tile, parts: Arrays) -> jax.Array:
    """Given the loaded `score_operands`. Hidden scores are minus infinity."""
    return from_products(tile, parts, products(tile, parts["query"], parts["key"]))


def products(tile: Tile, query: jax.Array, key: jax.Array) -> jax.Array:
    return dot_keys(tile, without_padding(tile, "query", query), without_padding(tile, "key", key))


def from_products(tile: Tile, parts: Arrays, s: jax.Array) -> jax.Array:
    """Scales, modifies and masks the `products`."""
    problem, keep = tile.grid.problem, visible(tile)
    s = s * (parts["scale"][..., None, None, None] if problem.scale is None else problem.scale)
    if (cap := getattr(problem, "soft_cap", None)) is not None:
        s = cap * jnp.tanh(s / cap)
    if (modifier := getattr(problem, "score_mod", None)) is not None:
        # Selecting the input too keeps the modifier's derivative at hidden scores, NaN perhaps, out of the gradients.
        s = _modify(tile, modifier, parts, s if keep is None else jnp.where(keep, s, 0), keep=keep)
    if "bias" in parts:
        s = s + parts["bias"]
    if keep is not None:
        return jnp.where(keep, s, -jnp.inf)
    # A score of infinity makes its row NaN anyway. Selecting keeps the scaling from being fused, unrounded, into the
    # softmax's subtraction, where the largest of some huge scores would then differ from their maximum.
    return jnp.where(jnp.isposinf(s), jnp.nan, s)


def counters(tile: Tile) -> list[Any]:
    """Batch item, head, query position and key position, with the rank of the scores. The first two may be None."""
    grid = tile.grid
    offset = grid.per_item("q_offset", grid.problem.q_offset, trailing=3)
    return [
        grid.per_item("batch_index", None, trailing=3),
        grid.per_item("head_index", None, trailing=2),
        _as_queries(tile, tile.indices("q_len")) + offset,
        _as_keys(tile, tile.indices("kv_len")),
    ]


def visible(tile: Tile) -> jax.Array | None:
    """Which scores count, in a shape that broadcasts to theirs; None for all."""
    grid, (left, right) = tile.grid, tile.grid.problem.window
    *_, q_pos, kv_pos = counters(tile)
    tests = []
    for axis, place in (("q_len", _as_queries), ("kv_len", _as_keys)):
        tests += [place(tile, rows) for rows in (tile.is_new(axis), tile.is_real(axis)) if rows is not None]
    if left is not None:
        tests.append(kv_pos >= q_pos - left)
    if right is not None:
        tests.append(kv_pos <= q_pos + right)
    if "q_segments" in grid.arrays:
        tests.append(_as_queries(tile, tile.take("q_segments")) == _as_keys(tile, tile.take("kv_segments")))
    if "mask" in grid.arrays:
        tests.append(tile.take("mask"))
    if "bias" in grid.arrays:
        tests.append(tile.take("bias").astype(grid.accumulator) != -jnp.inf)
    if (modifier := getattr(grid.problem, "mask_mod", None)) is not None:
        tests.append(_modify(tile, modifier, grid.arrays))
    return functools.reduce(jnp.logical_and, tests) if tests else None


def unless_hidden(tile: Tile, compute: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Calls `compute` if any score of the tile may be visible."""
    grid, (left, right) = tile.grid, tile.grid.problem.window
    has_range = (left, right) != (None, None) or "q_lengths" in grid.arrays or "kv_lengths" in grid.arrays
    has_pattern = _has_pattern(grid)
    if not (has_range or has_pattern) or all(blocks.count == 1 for blocks in grid.blocks.values()):
        return compute()

    def span(axis: str, lengths: str) -> tuple[Any, Any]:
        start = tile.start(axis)
        return start, jnp.minimum(start + tile.size(axis), grid.per_item(lengths, np.iinfo(np.int32).max))

    (q_begin, q_end), (kv_begin, kv_end) = span("q_len", "q_lengths"), span("kv_len", "kv_lengths")
    offset = grid.per_item("q_offset", grid.problem.q_offset)
    if left is not None:
        kv_begin = jnp.maximum(kv_begin, q_begin + offset - left)
    if right is not None:
        kv_end = jnp.minimum(kv_end, q_end + offset + right)
    needed = jnp.any((q_begin < q_end) & (kv_begin < kv_end))
    if has_pattern:
        needed = lax.cond(needed, lambda: jnp.any(visible(tile)), lambda: grid.vary(jnp.array(False)))  # type: ignore[arg-type]
    return lax.cond(needed, compute, otherwise)


def _as_queries(tile: Tile, rows: jax.Array) -> jax.Array:
    return tile.along(rows, trailing=1, between=1)


def _as_keys(tile: Tile, rows: jax.Array) -> jax.Array:
    return tile.along(rows, trailing=0, between=2)


def _captured(grid: Grid) -> tuple[str, ...]:
    modifier = getattr(grid.problem, "score_mod", None)
    return () if modifier is None else modifier.captured


def _modify(
    tile: Tile, modifier: Modifier, arrays: Arrays, *score: jax.Array, keep: jax.Array | None = None
) -> jax.Array:
    """Maps a modifier over the tile. Each argument is mapped only over the axes that it has."""
    rank = len(tile.grid.batch)
    captured = [jnp.expand_dims(arrays[name], range(rank, rank + 3)) for name in modifier.captured]

    def over(axes: int, *args: jax.Array) -> jax.Array:
        if axes == 0:
            return tracing.evaluate(modifier, *args[1:], is_visible=None if keep is None else args[0])
        in_axes = [None if x.shape[0] == 1 else 0 for x in args]
        rest = [x[0] if axis is None else x for x, axis in zip(args, in_axes, strict=True)]
        inner = functools.partial(over, axes - 1)
        return jax.vmap(inner, in_axes)(*rest) if 0 in in_axes else inner(*rest)[None]

    is_visible = tile.grid.vary(jnp.ones((1,) * (rank + 3), bool) if keep is None else keep)
    result = over(rank + 3, is_visible, *captured, *score, *map(tile.grid.vary, counters(tile)))
    return tile.grid.vary(result)
