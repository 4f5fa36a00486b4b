"""`dot_product_attention`, tile by tile, with a running softmax. Memory is linear in both passes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._backends.common.sinks import sink_gradient
from jaxattn._backends.xla import dropout, gradients, scores
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._problems import Arrays, Attention, derivative

_Running = tuple[jax.Array, jax.Array, jax.Array]
"""For each row: its greatest score so far, and its sums of weights and of weighted values, relative to that."""


def forward(problem: Attention, arrays: Arrays, batch: tuple[int, ...]) -> Arrays:
    return forward_on(Grid(problem, arrays, batch, *blocks(arrays["query"].shape[-3])))


def backward(problem: Attention, arrays: Arrays, batch: tuple[int, ...], wanted: Sequence[str]) -> Arrays:
    sums = _backward(Grid(problem, arrays, batch, *blocks(arrays["query"].shape[-3])), wanted)
    return {derivative(name): x.astype(arrays[name].dtype) for name, x in sums.items()}


def blocks(q_len: int) -> tuple[int | None, int | None]:
    """The most queries and keys in a tile. Small tiles follow a mask more closely; large ones cost fewer steps."""
    if not isinstance(q_len, int):
        return None, 256
    side = 512 if q_len > 2048 else 256
    return side, side * max(side // max(q_len, 16), 1)


def forward_on(grid: Grid) -> Arrays:
    def attend(tile: Tile, running: _Running) -> _Running:
        return scores.unless_hidden(tile, lambda: _absorb(tile, running), lambda: running)

    def visit(rows: Tile, results: Arrays) -> Arrays:
        parts = _finish(grid, grid.over_keys(rows, attend, _begin(rows)))
        return {name: rows.add(name, x, parts[name]) for name, x in results.items()}

    out = grid.zeros(grid.q_len, grid.heads, grid.value_dim, dtype=grid.dtype)
    lse = grid.zeros(grid.heads, grid.q_len)
    empty = {"out": out, "lse": lse, "lse_lo": lse}
    return grid.over_rows(visit, {name: empty[name] for name in grid.problem.result_dtypes(grid.arrays)})


def _backward(grid: Grid, wanted: Sequence[str]) -> Arrays:
    delta = _delta(Tile(grid, {}))
    from_tiles = [name for name in wanted if name != "sinks"]

    def visit(tile: Tile, sums: Arrays) -> Arrays:
        def nothing() -> Arrays:
            return {name: grid.vary(jnp.zeros(x.shape, x.dtype)) for name, x in scores.load(tile, from_tiles).items()}

        # The sums stay outside the conditional, which would copy them.
        return gradients.add(tile, sums, scores.unless_hidden(tile, lambda: _terms(tile, delta, from_tiles), nothing))

    sums = grid.over_rows(lambda rows, sums: grid.over_keys(rows, visit, sums), gradients.zeros(grid, from_tiles))
    if "sinks" in wanted:
        sinks = grid.arrays["sinks"]
        terms = sink_gradient(grid.arrays, delta)
        sums["sinks"] = terms.sum([i for i, size in enumerate(sinks.shape) if size == 1], keepdims=True)
    return sums


def _begin(rows: Tile) -> _Running:
    grid = rows.grid
    total = grid.zeros(grid.heads, rows.size("q_len"))
    mixed = grid.zeros(grid.heads, rows.size("q_len"), grid.value_dim)
    if "sinks" not in grid.arrays:
        return total - jnp.inf, total, mixed
    sinks = total + grid.arrays["sinks"][..., None]
    sinks = jnp.where(jnp.isposinf(sinks), jnp.finfo(sinks.dtype).max, sinks)
    peak = lax.stop_gradient(sinks)
    if (real := rows.is_real("q_len")) is not None:
        sinks = jnp.where(real[..., None, :], sinks, peak)  # No derivative passes through a padded row.
    return peak, jnp.exp(sinks - _finite(peak)), mixed


def _absorb(tile: Tile, running: _Running) -> _Running:
    old_peak, total, mixed = running
    s = scores.scores(tile, scores.load(tile, scores.score_operands(tile.grid)))
    peak = jnp.maximum(old_peak, lax.stop_gradient(s).max(-1))
    weights, decay = jnp.exp(s - _finite(peak)[..., None]), jnp.exp(old_peak - _finite(peak))
    added = scores.mix_values(tile, _drop(tile, weights), _value(tile))
    return peak, decay * total + weights.sum(-1), decay[..., None] * mixed + added


def _finish(grid: Grid, running: _Running) -> Arrays:
    peak, total, mixed = running
    no_keys = total == 0  # The peak cannot tell: on a CPU, a maximum may pass over NaN.
    total = jnp.where(no_keys, 1, total)
    lse = peak + jnp.log(total)
    rest = lax.stop_gradient(jnp.where(no_keys, 0, (peak - lse) + jnp.log(total)))
    if "sinks" in grid.arrays:
        sinks = grid.arrays["sinks"][..., None]
        lse = jnp.where(jnp.isposinf(sinks), sinks, lse)
    return {
        "out": jnp.swapaxes(jnp.where(no_keys[..., None], 0, mixed / total[..., None]), -3, -2),
        "lse": lse,
        "lse_lo": rest,
    }


def _cotangent(tile: Tile, name: str) -> jax.Array:
    """`d_out` or `d_lse`, without the rows that are padding or see nothing: those may hold NaN."""
    counts = ~jnp.isneginf(tile.take("lse"))
    if (real := tile.is_real("q_len")) is not None:
        counts &= real[..., None, :]
    counts = counts if name == "d_lse" else jnp.swapaxes(counts, -1, -2)[..., None]
    return jnp.where(counts, scores.load(tile, [name])[name], 0)


def _delta(tile: Tile) -> jax.Array:
    """`[..., H, T]`: what the softmax's derivative subtracts from the cotangent of each weight in a row."""
    delta = jnp.swapaxes((_cotangent(tile, "d_out") * scores.load(tile, ["out"])["out"]).sum(-1), -1, -2)
    return delta - _cotangent(tile, "d_lse") if "d_lse" in tile.grid.arrays else delta


def _terms(tile: Tile, delta: jax.Array, wanted: Sequence[str]) -> Arrays:
    s, pullback = gradients.score_pullback(tile, wanted)
    weights, d_out = _weights(tile, s), _cotangent(tile, "d_out")
    d_weights = _drop(tile, scores.dot_keys(tile, d_out, _value(tile)))
    terms = pullback(weights * (d_weights - tile.take("lse", delta)[..., None]))
    if "value" in wanted:
        terms["value"] = gradients.over_queries(tile, "value", _drop(tile, weights), d_out)
    return terms


def _weights(tile: Tile, s: jax.Array) -> jax.Array:
    s = s - _finite(tile.take("lse"))[..., None]
    s = s - tile.take("lse_lo")[..., None] if "lse_lo" in tile.grid.arrays else s
    # A huge score may come out an ulp higher than it did in the forward pass.
    return jnp.exp(s - lax.stop_gradient(jnp.maximum(s, 0)))


def _value(tile: Tile) -> jax.Array:
    return scores.without_padding(tile, "value", scores.load(tile, ["value"])["value"])


def _drop(tile: Tile, x: jax.Array) -> jax.Array:
    problem = tile.grid.problem
    assert isinstance(problem, Attention)
    if not problem.dropout_rate:
        return x
    batch, head, q_pos, kv_pos = scores.counters(tile)
    seed = tile.grid.arrays["dropout_seed"][..., None, None, None, :]
    row = [q_pos] if problem.dropout_broadcast else [batch, head, q_pos]
    return jnp.where(dropout.keeps(seed, problem.dropout_rate, row, kv_pos), x * (1 / (1 - problem.dropout_rate)), 0)


def _finite(peak: jax.Array) -> jax.Array:
    """What to subtract from a row's scores: minus infinity less itself would be NaN."""
    return jnp.where(jnp.isneginf(peak), 0, peak)
