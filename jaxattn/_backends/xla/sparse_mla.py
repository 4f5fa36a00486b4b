"""`sparse_mla_attention`, a block of queries at a time, so that only that block's keys are ever gathered."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.xla import gradients
from jaxattn._backends.xla.matmul_guard import never_a_scalar
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._problems import Arrays, derivative
from jaxattn._problems.mla import SparseMla

_BLOCK_ELEMENTS = 1 << 24
"""The most elements in a block's gathered rows and scores, unless one query alone needs more."""

_GATHERED = ("key", "key_pe", "value")
_OPERANDS = ("query", "query_pe", "scale", *_GATHERED)


def forward(problem: SparseMla, arrays: Arrays, batch: tuple[int, ...]) -> Arrays:
    grid = _grid(problem, arrays, batch)

    def visit(rows: Tile, results: Arrays) -> Arrays:
        block = _Block(rows)
        block_results = block.attend(block.load())
        return {name: rows.add(name, x, block_results[name]) for name, x in results.items()}

    out = grid.zeros(grid.q_len, grid.heads, grid.value_dim, dtype=grid.dtype)
    results = {"out": out, "lse": grid.zeros(grid.q_len, grid.heads)}
    return grid.over_query_blocks(visit, results) if grid.kv_len != 0 else results | {"lse": results["lse"] - jnp.inf}


def backward(problem: SparseMla, arrays: Arrays, batch: tuple[int, ...], wanted: Sequence[str]) -> Arrays:
    grid = _grid(problem, arrays, batch)

    def visit(rows: Tile, sums: Arrays) -> Arrays:
        block = _Block(rows)
        operands = block.load()
        primals = {name: operands[name] for name in wanted}
        results, pullback = jax.vjp(lambda primals: block.attend(operands | primals), primals)
        cotangents = {name: jnp.zeros_like(x) for name, x in results.items()}
        for name in results:
            if derivative(name) in arrays:
                cotangents[name] += rows.take(derivative(name))
        (addends,) = pullback(cotangents)
        return {
            name: block.rows_of(x).add(addends[name], mode="drop")
            if name in _GATHERED
            else rows.add(name, x, addends[name])
            for name, x in sums.items()
        }

    sums = gradients.zeros(grid, wanted)
    sums = grid.over_query_blocks(visit, sums) if grid.kv_len != 0 else sums
    return {derivative(name): x.astype(arrays[name].dtype) for name, x in sums.items()}


def _grid(problem: SparseMla, arrays: Arrays, batch: tuple[int, ...]) -> Grid:
    kv_heads, topk = arrays["indices"].shape[-2:]
    gathered = kv_heads * sum(arrays[name].shape[-1] for name in _GATHERED if name in arrays)
    per_query = math.prod(batch) * topk * (gathered + arrays["query"].shape[-2])
    block_q = max(_BLOCK_ELEMENTS // max(per_query, 1), 1) if isinstance(per_query, int) else 16
    return Grid(problem, {"value": arrays["key"]} | arrays, batch, block_q, None)


class _Block:
    """A block of queries, and the keys that their top-k indices select."""

    def __init__(self, rows: Tile) -> None:
        self._rows, self._grid = rows, rows.grid
        grid, problem = rows.grid, rows.grid.problem
        assert isinstance(problem, SparseMla)
        self._value = "key" if problem.key_is_value else "value"
        indices = rows.take("indices")
        valid = (indices >= 0) & (indices < grid.kv_len)
        if problem.is_causal:
            offset = grid.per_sequence("q_offset", problem.q_offset, trailing=3)
            valid &= indices <= rows.along(rows.indices("q_len"), trailing=2) + offset
        if (new := rows.is_new("q_len")) is not None:
            valid &= rows.along(new, trailing=2)
        self._valid = valid[..., None, :]  # [..., T, G, 1, topk]
        self._indices = jnp.where(valid, indices, grid.kv_len)

    def rows_of(self, x: jax.Array) -> Any:
        """`x.at[...]` for the selected rows of `x [..., S, G, dim]`. Invalid indices point out of bounds."""
        *batch, _, heads, _ = jnp.ix_(*(jnp.arange(n, dtype=np.int32) for n in (*x.shape[:-3], 1, x.shape[-2], 1)))
        return x.at[(*batch, self._indices, heads)]

    def load(self) -> Arrays:
        """The block's operands, in the accumulator's dtype. Keys and values are `[..., T, G, topk, dim]`."""
        arrays = self._grid.arrays
        names = [name for name in _OPERANDS if name in arrays and (name != "value" or self._value == "value")]
        operands = {
            name: self.rows_of(arrays[name]).get(mode="fill", fill_value=0)
            if name in _GATHERED
            else self._rows.take(name)
            for name in names
        }
        return {name: x.astype(self._grid.accumulator) for name, x in operands.items()}

    def attend(self, operands: Arrays) -> Arrays:
        grid, sees_keys = self._grid, self._valid.any(-1, keepdims=True)

        def qk(suffix: str) -> jax.Array:
            query = operands[f"query{suffix}"]
            query = query.reshape(*query.shape[:-2], grid.kv_heads, grid.heads // grid.kv_heads, query.shape[-1])
            return self._matmul("...hd,...kd->...hk", jnp.where(sees_keys, query, 0), operands[f"key{suffix}"])

        scale = operands["scale"][..., None, None, None, None] if grid.problem.scale is None else grid.problem.scale
        scores = jnp.where(self._valid, (qk("") + qk("_pe")) * scale, -jnp.inf)
        row_max = jnp.where(sees_keys, lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf), 0)
        probs = jnp.exp(scores - row_max)
        row_sum = jnp.where(sees_keys, probs.sum(-1, keepdims=True), 1)
        # Selecting keeps the cotangents of a query that sees no key, which may be NaN, out of the gradients.
        out = jnp.where(sees_keys, self._matmul("...hk,...kd->...hd", probs, operands[self._value]) / row_sum, 0)
        lse = jnp.where(sees_keys, row_max + jnp.log(row_sum), -jnp.inf)
        shape = (*grid.batch, self._rows.size("q_len"), grid.heads)
        lse = jnp.broadcast_to(lse, (*out.shape[:-1], 1))
        return {"out": out.reshape(*shape, grid.value_dim), "lse": lse.reshape(shape)}

    def _matmul(self, spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
        grid = self._grid
        x, y = (jnp.broadcast_to(z, grid.batch + z.shape[len(grid.batch) :]) for z in (x, y))
        return jnp.einsum(spec, never_a_scalar(x), never_a_scalar(y), precision=grid.precision)
