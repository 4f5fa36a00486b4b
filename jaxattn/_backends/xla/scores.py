"""The scores of one tile, `[..., H, T, S]`, and the QK and PV matmuls on either side of them.

Shapes have `T` queries, `S` keys, `H` query heads, `G` key/value heads, and head dims `D` and `Dv`.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jaxattn._backends.xla import masks, modifiers, visible_matmul
from jaxattn._backends.xla.matmul_guard import never_a_scalar, rounded
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._problems import Arrays


def qk_matmul(tile: Tile, rows: jax.Array, keys: jax.Array) -> jax.Array:
    """Multiplies `[..., T, H, D]` by `[..., S, G, D]` to give `[..., H, T, S]`: Q by K, or dO by V."""
    result = _gqa_matmul(tile, rows=_as_rows(tile.grid, rows), keys=_as_keys(tile.grid, keys))
    return result.reshape(*tile.grid.batch, tile.grid.heads, *result.shape[-2:])


def pv_matmul(tile: Tile, probs: jax.Array, values: jax.Array) -> jax.Array:
    """Multiplies `[..., H, T, S]` by `[..., S, G, Dv]` to give `[..., H, T, Dv]`."""
    result = never_a_scalar(_gqa_matmul(tile, pairs=_by_group(tile.grid, probs), keys=_as_keys(tile.grid, values)))
    return result.reshape(*tile.grid.batch, tile.grid.heads, *result.shape[-2:])


def gradient_matmul(tile: Tile, name: str, pairs: jax.Array, rows: jax.Array) -> jax.Array:
    """Contracts `[..., H, T, S]` with `[..., T, H, D]` over the queries: dS with Q, or P with dO.

    The result is the gradient of `name`, the key or the value. JAX's own derivative of `qk_matmul` or `pv_matmul` would
    be the same, in a form that XLA's CPU back end runs several times slower.
    """
    _, pullback = jax.vjp(lambda x: _as_keys(tile.grid, without_padding(tile, name, x)), load(tile, [name])[name])
    return pullback(_gqa_matmul(tile, pairs=_by_group(tile.grid, pairs), rows=_as_rows(tile.grid, rows)))[0]


def _as_rows(grid: Grid, x: jax.Array) -> jax.Array:
    """Lays out `[..., T, H, D]` as `[..., G, H / G, T, D]`."""
    x = never_a_scalar(x).reshape(*x.shape[:-2], grid.kv_heads, grid.heads // grid.kv_heads, x.shape[-1])
    return jnp.moveaxis(x, -4, -2)


def _as_keys(grid: Grid, x: jax.Array) -> jax.Array:
    """Lays out `[..., S, G, D]` as `[..., G, S, D]`, for each sequence."""
    return _for_each_sequence(grid, never_a_scalar(jnp.moveaxis(x, -3, -2)))


def _for_each_sequence(grid: Grid, x: jax.Array) -> jax.Array:
    return grid.vary(jnp.broadcast_to(x, grid.batch + x.shape[len(grid.batch) :]))


def _by_group(grid: Grid, x: jax.Array) -> jax.Array:
    """Splits the heads of `[..., H, T, S]`, which may be broadcast, into GQA groups."""
    heads = (1, 1) if x.shape[-3] == 1 else (grid.kv_heads, grid.heads // grid.kv_heads)
    return x.reshape(*x.shape[:-3], *heads, *x.shape[-2:])


def _gqa_matmul(tile: Tile, **operands: jax.Array) -> jax.Array:
    """Runs one matmul for each GQA group. Batch and head axes stay apart: folding sharded axes would gather them."""
    grid = tile.grid
    inputs = {role: _for_each_sequence(grid, x) for role, x in operands.items()}
    keep = masks.visible(tile) if masks.has_element_mask(grid) or "bias" in grid.arrays else None
    return visible_matmul.matmul(None if keep is None else grid.vary(_by_group(grid, keep)), grid.precision, **inputs)


def load(tile: Tile, names: Iterable[str]) -> Arrays:
    """The tile's slices of the named arrays that the call has. All but captured arrays get the accumulator's dtype."""
    grid = tile.grid
    operands = {name: tile.take(name) for name in names if name in grid.arrays}
    captured = _captured(grid)
    return {name: x if name in captured else x.astype(grid.accumulator) for name, x in operands.items()}


def score_operands(grid: Grid) -> tuple[str, ...]:
    """The arrays that `scores` reads."""
    return ("query", "key", "bias", "scale", *_captured(grid))


def without_padding(tile: Tile, name: str, x: jax.Array) -> jax.Array:
    """Zeroes the padded rows of a query, key or value, because even a probability of zero would let NaN through."""
    axis = tile.grid.problem.axes(name)[0]
    return tile.keep(tile.is_unpadded(axis), axis, name, x)


def scores(tile: Tile, operands: Arrays) -> jax.Array:
    """The final scores, given the loaded `score_operands`. Hidden scores are minus infinity."""
    return from_raw_scores(tile, operands, raw_scores(tile, operands["query"], operands["key"]))


def raw_scores(tile: Tile, query: jax.Array, key: jax.Array) -> jax.Array:
    return qk_matmul(tile, without_padding(tile, "query", query), without_padding(tile, "key", key))


def from_raw_scores(tile: Tile, operands: Arrays, s: jax.Array) -> jax.Array:
    """Applies the scale, soft cap, score_mod, bias and masks to the raw scores `s`."""
    problem, keep = tile.grid.problem, masks.visible(tile)
    s = s * (operands["scale"][..., None, None, None] if problem.scale is None else problem.scale)
    if (cap := getattr(problem, "soft_cap", None)) is not None:
        s = cap * jnp.tanh(s / cap)
    if (modifier := getattr(problem, "score_mod", None)) is not None:
        # Selecting the input too keeps the modifier's derivative at hidden scores, which may be NaN, out of gradients.
        s = modifiers.apply(tile, modifier, operands, s if keep is None else jnp.where(keep, s, 0), keep=keep)
    if "bias" in operands:
        s = s + operands["bias"]
    if keep is not None:
        return jnp.where(keep, s, -jnp.inf)
    # A score of infinity makes its row NaN anyway. Both forms keep the scaling from being fused, unrounded, into the
    # softmax's subtraction, where the largest of very large scores would then differ from their maximum.
    return rounded(s) if are_only_scaled(tile) else jnp.where(jnp.isposinf(s), jnp.nan, s)


def are_only_scaled(tile: Tile) -> bool:
    """Whether the tile's scores are its raw scores times a constant."""
    problem = tile.grid.problem
    is_modified = any(getattr(problem, name, None) is not None for name in ("soft_cap", "score_mod"))
    return problem.scale is not None and not is_modified and masks.visible(tile) is None


def _captured(grid: Grid) -> tuple[str, ...]:
    modifier = getattr(grid.problem, "score_mod", None)
    return () if modifier is None else modifier.captured
