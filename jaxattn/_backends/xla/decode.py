"""The decoding ops: `dot_product_attention`'s forward pass, over tiles that fetch their own keys from the KV cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.xla import attention
from jaxattn._backends.xla.passes import Forward
from jaxattn._backends.xla.tiles import Grid, State, Tile
from jaxattn._problems import MAX_LENGTH, Arrays, Attention, accumulator_dtype, derivative
from jaxattn._problems.decode import CACHES, Decode

_BLOCK_Q, _BLOCK_KV = 256, 256
_FAN_OUT = 16
"""A loop over more blocks of keys than this is nested, so that one test skips a whole run of unused blocks."""


def forward(problem: Decode, arrays: Arrays, batch: tuple[int, ...]) -> Arrays:
    results = attention.forward_on(_CacheGrid(problem, arrays, batch))
    out = _scaled(results["out"], arrays.get("value_scale"))
    return {"out": out.astype(problem.result_dtypes(arrays)["out"]), "lse": jnp.swapaxes(results["lse"], -1, -2)}


def backward(
    problem: Decode, arrays: Arrays, batch: tuple[int, ...], wanted: Sequence[str], forward: Forward = forward
) -> Arrays:
    primals = {name: arrays[name] for name in wanted}
    results, pullback = jax.vjp(lambda primals: forward(problem, arrays | primals, batch), primals)
    cotangents = {
        name: jnp.broadcast_to(arrays.get(derivative(name), jnp.zeros_like(x)), x.shape) for name, x in results.items()
    }
    return {derivative(name): x for name, x in pullback(cotangents)[0].items()}


def _scaled(x: jax.Array, scales: jax.Array | None) -> jax.Array:
    """Multiplies `x [..., T, H, D]` by one scale for each key/value head, `[..., G]`."""
    if scales is None or 0 in x.shape:
        return x
    grouped = x.reshape(*x.shape[:-2], scales.shape[-1], -1, x.shape[-1]) * scales[..., None, :, None, None]
    return grouped.reshape(*grouped.shape[:-3], *x.shape[-2:])


def _precision(problem: Decode, arrays: Arrays) -> lax.Precision:
    """A precision at which the matmuls lose no bit of a 16-bit query, even after `key_scale` has scaled it.

    `Grid` cannot choose it from the dtype: it gets the query in the accumulator's dtype, so that the output has it too.
    """
    dtype = arrays["query"].dtype
    if dtype.itemsize == 2 and "key_scale" in arrays:
        return lax.Precision.HIGHEST
    return lax.Precision.HIGH if dtype == np.float16 else problem.precision


class _CacheGrid(Grid):
    """Dense attention over keys and values that are gathered from the KV cache one tile at a time.

    A split of the keys counts their positions from its own `first_key`. `ragged_paged_attention` adds two operands:
    `tree_mask [..., T, W]` masks the keys from position `tree_start [...]` on.
    """

    def __init__(self, problem: Decode, arrays: Arrays, batch: tuple[int, ...]) -> None:
        # XLA may give axes of size 1 one layout outside the loop and another inside, and then copies the whole cache.
        self.unit_axes = {name: _unit_axes(arrays[name]) for name in CACHES if name in arrays}
        self.caches = {name: jnp.squeeze(arrays[name], axes) for name, axes in self.unit_axes.items()}
        query, capacity = arrays["query"], problem.capacity(arrays)
        kv_len = capacity if problem.split_length is None else jax.core.min_dim(problem.split_length, capacity)
        lengths = arrays.get("lengths", jnp.full((1,) * len(batch), capacity, np.int32))
        ends = jnp.clip(lengths, 0, MAX_LENGTH) - arrays.get("first_key", 0)
        self.is_fused, self.query_dtype = problem.is_fused, query.dtype
        sequence = (*batch, kv_len, arrays["key"].shape[-2], arrays.get("value", query).shape[-1])
        dense_arrays: dict[str, Any] = {
            "query": _scaled(_with_rotary(arrays, "query", accumulator_dtype(query.dtype)), arrays.get("key_scale")),
            "q_offset": ends - query.shape[-3],
            "kv_lengths": jnp.clip(ends, 0, jnp.minimum(kv_len, capacity - arrays.get("first_key", 0))),
            "value": jax.ShapeDtypeStruct(sequence, query.dtype),
        }
        if "q_lengths" in arrays:
            dense_arrays["q_offset"] = ends - jnp.clip(arrays["q_lengths"], 0, MAX_LENGTH)
            dense_arrays["q_lengths"] = jnp.clip(arrays["q_lengths"], 0, query.shape[-3])
        if "tree_mask" in arrays:
            dense_arrays["mask"] = arrays["tree_mask"]
        dense = Attention(
            implementation="xla",
            precision=_precision(problem, arrays),
            scale=problem.scale,
            q_offset=None,
            window=problem.window,
            soft_cap=problem.soft_cap,
            score_mod=problem.score_mod,
        )
        super().__init__(dense, arrays | dense_arrays, batch, _BLOCK_Q, _BLOCK_KV)

    def over_key_blocks(self, rows: Tile, visit: Callable[[Tile, State], State], state: State) -> State:
        # Differentiating the loop would otherwise save a widened copy of every tile's keys.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(block_index: dict[str, Any], state: State) -> State:
            return visit(_CacheTile(self, block_index), state)

        keys, left = self.blocks["kv_len"], self.problem.window[0]
        if keys.count <= _FAN_OUT:
            return super().over_key_blocks(rows, lambda tile, state: step(tile.block_index, state), state)
        first = 0 if left is None else (self.arrays["q_offset"].min() - left) // keys.size
        end = -(-self.arrays["kv_lengths"].max() // keys.size)
        return _over_range(
            first, end, keys.count, lambda i, state: step(rows.block_index | {"kv_len": i}, state), state
        )


def _unit_axes(x: jax.Array) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(x.shape) if size == 1)


def _over_range(first: Any, end: Any, count: int, step: Callable[[Any, State], State], state: State) -> State:
    """Folds `step` over the traced range `first .. end` within `0 .. count`, in a time that follows the range's length.

    A loop with traced bounds would do that too, but has no transpose.
    """

    def run(start: Any, size: int, state: State) -> State:
        if size == 1:
            return step(start, state)
        part = 1
        while part * _FAN_OUT < size:
            part *= _FAN_OUT

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def visit(state: State, at: jax.Array) -> tuple[State, None]:
            is_needed = (at < end) & (at + part > first)
            return lax.cond(is_needed, functools.partial(run, at, part), lambda state: state, state), None

        return lax.scan(visit, state, start + jnp.arange(0, size, part, dtype=np.int32))[0]

    return run(0, count, state)


class _CacheTile(Tile):
    """A tile that takes its keys and values from a contiguous or paged KV cache."""

    grid: _CacheGrid

    def take(self, name: str, whole: jax.Array | None = None) -> jax.Array:
        grid = self.grid
        if name == "mask" and "tree_mask" in grid.arrays:
            columns = (self._positions() - grid.per_sequence("tree_start", None, trailing=1))[..., None, :]
            entries = jnp.take_along_axis(grid.arrays["tree_mask"], jnp.maximum(columns, 0), axis=-1, mode="clip")
            return (entries | (columns < 0))[..., None, :, :]
        if name not in CACHES:
            return super().take(name, whole)
        if grid.is_fused:
            rows = jnp.split(self._fetch("key"), 2, axis=-1)[name == "value"].astype(grid.accumulator)
        elif name == "key":
            parts = {name: self._dequantized(name) for name in grid.caches if name in ("key", "key_pe")}
            rows = _with_rotary(parts, "key", grid.accumulator)
        else:
            rows = self._dequantized("value" if "value" in grid.caches else "key").astype(grid.accumulator)
        if (left := grid.problem.window[0]) is None:
            return rows
        # Pages that the sliding window has left behind may have been given to another sequence.
        in_window = self.along(self.indices("kv_len"), 0) >= grid.per_sequence("q_offset", None, trailing=1) - left
        return self.keep(in_window, "kv_len", name, rows)

    def is_unpadded(self, axis: str) -> jax.Array | None:
        """The keys of a page that is not in the pool count as padding."""
        rows = super().is_unpadded(axis)
        if axis != "kv_len" or "page_table" not in self.grid.arrays:
            return rows
        page = self._pages()
        assert rows is not None  # Keys always have lengths here.
        return (page >= 0) & (page < self.grid.arrays["key"].shape[-4]) & rows

    def _positions(self) -> jax.Array:
        return self.along(self.indices("kv_len"), 0) + self.grid.per_sequence("first_key", 0, trailing=1)

    def _pages(self) -> jax.Array:
        entries = self._positions() // self.grid.arrays["key"].shape[-3]
        return jnp.take_along_axis(self.grid.arrays["page_table"], entries, axis=-1, mode="clip")

    def _dequantized(self, name: str) -> jax.Array:
        """The tile's rows of a cache. A latent is multiplied by its scales, and rounded to the query's precision."""
        grid = self.grid
        rows = self._fetch(name)
        if name != "key" or "latent_scale" not in grid.caches:
            return rows
        scales = self._fetch("latent_scale")
        rows = rows.astype(scales.dtype) * jnp.repeat(scales, rows.shape[-1] // scales.shape[-1], axis=-1)
        return lax.reduce_precision(rows, jnp.finfo(scales.dtype).nexp, jnp.finfo(grid.query_dtype).nmant)

    def _fetch(self, name: str) -> jax.Array:
        """Gathers the tile's rows of a cache, as `[..., keys, G, head_dim]`."""
        positions, cache = self._positions(), jnp.expand_dims(self.grid.caches[name], self.grid.unit_axes[name])
        if "page_table" in self.grid.arrays:
            *batch, pages, page_size, kv_heads, head_dim = cache.shape
            positions = jnp.clip(self._pages(), 0, pages - 1) * page_size + positions % page_size
            cache = cache.reshape(*batch, pages * page_size, kv_heads, head_dim)
        # A slice would let the layout that a matmul prefers spread to the whole cache, which XLA would then copy.
        return jnp.take_along_axis(cache, positions[..., None, None], axis=-3, mode="clip")


def _with_rotary(arrays: Arrays, name: str, dtype: np.dtype) -> jax.Array:
    """Appends MLA's rotary columns, if there are any, to a query or key."""
    parts = [arrays[part].astype(dtype) for part in (name, f"{name}_pe") if part in arrays]
    rows = jnp.broadcast_shapes(*(x.shape[:-3] for x in parts))
    return jnp.concatenate([jnp.broadcast_to(x, rows + x.shape[-3:]) for x in parts], axis=-1)
