"""`attention_with_weights`, a block of whole rows at a time, so that only the weights take quadratic memory."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jaxattn._backends.xla import gradients, scores
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._problems import Arrays, AttentionWithWeights, derivative

_BLOCK_Q = 128


def forward(problem: AttentionWithWeights, arrays: Arrays, batch: tuple[int, ...]) -> Arrays:
    return _forward(Grid(problem, arrays, batch, _BLOCK_Q, None))


def backward(problem: AttentionWithWeights, arrays: Arrays, batch: tuple[int, ...], wanted: Sequence[str]) -> Arrays:
    sums = _backward(Grid(problem, arrays, batch, _BLOCK_Q, None), wanted)
    return {derivative(name): x.astype(arrays[name].dtype) for name, x in sums.items()}


def _forward(grid: Grid) -> Arrays:
    def visit(rows: Tile, results: Arrays) -> Arrays:
        s = scores.scores(rows, scores.load(rows, scores.score_operands(grid)))
        row_max = lax.stop_gradient(s).max(-1, keepdims=True, initial=-jnp.inf)
        weights = jnp.exp(s - jnp.where(jnp.isneginf(row_max), 0, row_max))
        row_sum = weights.sum(-1, keepdims=True)
        no_keys = row_sum == 0  # row_max cannot tell: on a CPU, a maximum may pass over NaN.
        # A hidden score's weight is zero even in a row that is otherwise NaN.
        weights = jnp.where(jnp.isneginf(s), 0, weights / jnp.where(no_keys, 1, row_sum))
        out = jnp.where(no_keys, 0, scores.pv_matmul(rows, weights, scores.load(rows, ["value"])["value"]))
        tile_results = {"out": jnp.swapaxes(out, -3, -2), "weights": weights}
        return {name: rows.add(name, x, tile_results[name]) for name, x in results.items()}

    out = grid.zeros(grid.q_len, grid.heads, grid.value_dim, dtype=grid.dtype)
    weights = grid.zeros(grid.heads, grid.q_len, grid.kv_len, dtype=grid.dtype)
    return grid.over_query_blocks(visit, {"out": out, "weights": weights})


def _backward(grid: Grid, wanted: Sequence[str]) -> Arrays:
    def visit(rows: Tile, sums: Arrays) -> Arrays:
        operands = scores.load(rows, ["value", "weights", "d_out", "d_weights"])
        weights = rows.keep(rows.is_new("q_len"), "q_len", "weights", operands["weights"])
        d_weights = scores.qk_matmul(rows, operands["d_out"], operands["value"])
        if "d_weights" in operands:
            # The cotangent of a hidden weight is often infinite, as that of an entropy is.
            d_weights += jnp.where(weights == 0, 0, operands["d_weights"])
        _, pullback = gradients.score_pullback(rows, wanted)
        addends = pullback(weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)))
        if "value" in wanted:
            addends["value"] = scores.gradient_matmul(rows, "value", weights, operands["d_out"])
        return gradients.add(rows, sums, addends)

    return grid.over_query_blocks(visit, gradients.zeros(grid, wanted))
