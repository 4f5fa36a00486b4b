"""`attention_with_weights`, a block of whole rows at a time, so that only the weights take quadratic memory."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jaxattn._backends.xla import gradients, scores
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._problems import Arrays, AttentionWithWeights, derivative

_BLOCK_Q = 128


def forward(problem: AttentionWithWeights, arrays: Arrays, batch: tuple[int, ...]) -> Arrays:
    return _forward(Grid(problem, arrays, batch, *blocks(arrays["query"].shape[-3])))


def backward(problem: AttentionWithWeights, arrays: Arrays, batch: tuple[int, ...], wanted: Sequence[str]) -> Arrays:
    sums = _backward(Grid(problem, arrays, batch, *blocks(arrays["query"].shape[-3])), wanted)
    return {derivative(name): x.astype(arrays[name].dtype) for name, x in sums.items()}


def blocks(q_len: int) -> tuple[int | None, int | None]:
    return _BLOCK_Q, None


def _forward(grid: Grid) -> Arrays:
    def visit(rows: Tile, results: Arrays) -> Arrays:
        s = scores.scores(rows, scores.load(rows, scores.score_operands(grid)))
        peak = lax.stop_gradient(s).max(-1, keepdims=True, initial=-jnp.inf)
        weights = jnp.exp(s - jnp.where(jnp.isneginf(peak), 0, peak))
        total = weights.sum(-1, keepdims=True)
        no_keys = total == 0  # The peak cannot tell: on a CPU, a maximum may pass over NaN.
        weights = jnp.where(jnp.isneginf(s), 0, weights / jnp.where(no_keys, 1, total))  # Even in a row that is NaN.
        out = jnp.where(no_keys, 0, scores.mix_values(rows, weights, scores.load(rows, ["value"])["value"]))
        parts = {"out": jnp.swapaxes(out, -3, -2), "weights": weights}
        return {name: rows.add(name, x, parts[name]) for name, x in results.items()}

    out = grid.zeros(grid.q_len, grid.heads, grid.value_dim, dtype=grid.dtype)
    weights = grid.zeros(grid.heads, grid.q_len, grid.kv_len, dtype=grid.dtype)
    return grid.over_rows(visit, {"out": out, "weights": weights})


def _backward(grid: Grid, wanted: Sequence[str]) -> Arrays:
    def visit(rows: Tile, sums: Arrays) -> Arrays:
        parts = scores.load(rows, ["value", "weights", "d_out", "d_weights"])
        weights = rows.keep(rows.is_new("q_len"), "q_len", "weights", parts["weights"])
        d_weights = scores.dot_keys(rows, parts["d_out"], parts["value"])
        if "d_weights" in parts:
            # The cotangent of a hidden weight is often infinite, as that of an entropy is.
            d_weights += jnp.where(weights == 0, 0, parts["d_weights"])
        _, pullback = gradients.score_pullback(rows, wanted)
        terms = pullback(weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)))
        if "value" in wanted:
            terms["value"] = gradients.over_queries(rows, "value", weights, parts["d_out"])
        return gradients.add(rows, sums, terms)

    return grid.over_rows(visit, gradients.zeros(grid, wanted))
