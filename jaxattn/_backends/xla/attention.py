"""`dot_product_attention`, tile by tile with an online softmax. Both passes take memory linear in the lengths.

A tile that holds all the keys needs only a plain softmax, which both passes compute alike. XLA can then fuse it with a
matmul, and compute it once where it sees both passes.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._backends.common.sinks import sink_gradient
from jaxattn._backends.xla import dropout, gradients, masks, modifiers, scores, tile_sizes
from jaxattn._backends.xla.tiles import Grid, Tile
from jaxattn._problems import Arrays, Attention, derivative

_SoftmaxState = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]
"""The online softmax's state for each row: the largest score so far, the sum of P, and the unnormalised output.

Last, if the call returns it, comes the largest score without the sink.
"""


def forward(problem: Attention, arrays: Arrays, batch: tuple[int, ...]) -> Arrays:
    grid = _grid(problem, arrays, batch)
    return _gather_rows(grid, _attend_whole_rows) if _has_plain_softmax(grid) else forward_on(grid)


def backward(problem: Attention, arrays: Arrays, batch: tuple[int, ...], wanted: Sequence[str]) -> Arrays:
    sums = _backward(_grid(problem, arrays, batch), wanted)
    return {derivative(name): x.astype(arrays[name].dtype) for name, x in sums.items()}


def _grid(problem: Attention, arrays: Arrays, batch: tuple[int, ...]) -> Grid:
    q_len, kv_len = (arrays[name].shape[-3] for name in ("query", "key"))
    # Every mask but the window has an operand of its own, and the backward pass has the results.
    is_dense_forward = problem.window == (None, None) and arrays.keys() <= {"query", "key", "value", "bias", "scale"}
    sides = tile_sizes.for_attention(q_len, kv_len, problem.window[0] is not None, is_dense_forward)
    return Grid(problem, arrays, batch, *sides)


def _has_plain_softmax(grid: Grid) -> bool:
    """Whether each tile holds all the terms of its rows' softmax, and the masks alone tell which rows have none."""
    problem = grid.problem
    assert isinstance(problem, Attention)
    has_other_terms = problem.is_merged or "sinks" in grid.arrays
    return grid.blocks["kv_len"].count == 1 and grid.kv_len != 0 and not has_other_terms and problem.score_mod is None


def forward_on(grid: Grid) -> Arrays:
    """The forward pass over any grid. Decoding passes one whose tiles read a KV cache."""

    def attend(tile: Tile, state: _SoftmaxState) -> _SoftmaxState:
        return masks.unless_hidden(tile, lambda: _online_softmax(tile, state), lambda: state)

    return _gather_rows(grid, lambda rows: _epilogue(grid, grid.over_key_blocks(rows, attend, _initial_state(rows))))


def _gather_rows(grid: Grid, attend: Callable[[Tile], Arrays]) -> Arrays:
    """The call's results, given a function that computes those of one block of queries."""

    def visit(rows: Tile, results: Arrays) -> Arrays:
        tile_results = attend(rows)
        return {name: rows.add(name, x, tile_results[name]) for name, x in results.items()}

    out = grid.zeros(grid.q_len, grid.heads, grid.value_dim, dtype=grid.dtype)
    lse = grid.zeros(grid.heads, grid.q_len)
    empty = {"out": out, "lse": lse, "lse_lo": lse, "max_logit": lse}
    return grid.over_query_blocks(visit, {name: empty[name] for name in grid.problem.result_dtypes(grid.arrays)})


def _backward(grid: Grid, wanted: Sequence[str]) -> Arrays:
    delta = _delta(Tile(grid, {}))
    from_tiles = [name for name in wanted if name != "sinks"]

    def visit(tile: Tile, sums: Arrays) -> Arrays:
        def nothing() -> Arrays:
            return {name: grid.vary(jnp.zeros(x.shape, x.dtype)) for name, x in scores.load(tile, from_tiles).items()}

        # The sums stay outside the conditional, which would copy them.
        addends = masks.unless_hidden(tile, lambda: _tile_gradients(tile, delta, from_tiles), nothing)
        return gradients.add(tile, sums, addends)

    zeros = gradients.zeros(grid, from_tiles)
    sums = grid.over_query_blocks(lambda rows, sums: grid.over_key_blocks(rows, visit, sums), zeros)
    if "sinks" in wanted:
        sinks = grid.arrays["sinks"]
        d_sinks = sink_gradient(grid.arrays, delta)
        sums["sinks"] = d_sinks.sum([i for i, size in enumerate(sinks.shape) if size == 1], keepdims=True)
    return sums


def _attend_whole_rows(rows: Tile) -> Arrays:
    """`out` depends on neither the rows' maxima nor their sums but through P, so XLA drops those if `lse` is unused."""
    probs, row_max, row_sum = _softmax(scores.scores(rows, scores.load(rows, scores.score_operands(rows.grid))))
    out = scores.pv_matmul(rows, _apply_dropout(rows, probs), _value(rows))
    statistics = _epilogue(rows.grid, (row_max, row_sum, out, row_max))
    return statistics | {"out": jnp.swapaxes(jnp.where(_sees_keys(rows)[..., None], out, 0), -3, -2)}


def _softmax(s: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """P, and each row's maximum and sum. A row without keys gets zeros, but by no select, which would end a fusion."""
    floats = jnp.finfo(s.dtype)
    row_max = lax.stop_gradient(s).max(-1)
    terms = jnp.exp(s - jnp.maximum(row_max, floats.min)[..., None])
    row_sum = terms.sum(-1)  # It is 0 or at least 1, and only 0 is changed by the addition below.
    return terms / (row_sum + floats.eps / 4)[..., None], row_max, row_sum


def _sees_keys(tile: Tile) -> jax.Array:
    """Which of the tile's rows see any key, in a shape that broadcasts to `[..., H, T]`."""
    if not _has_plain_softmax(tile.grid):
        return ~jnp.isneginf(tile.take("lse"))
    keep = None if masks.all_rows_see_the_first_key(tile) else masks.visible(tile)
    return jnp.ones((1, 1), bool) if keep is None else keep.any(-1)


def _initial_state(rows: Tile) -> _SoftmaxState:
    """The state before any key. An attention sink counts as a first score whose value is zero."""
    grid = rows.grid
    row_sum = grid.zeros(grid.heads, rows.size("q_len"))
    acc = grid.zeros(grid.heads, rows.size("q_len"), grid.value_dim)
    max_logit = row_sum - jnp.inf if getattr(grid.problem, "returns_max_logit", False) else None
    if "sinks" not in grid.arrays:
        return row_sum - jnp.inf, row_sum, acc, max_logit
    sinks = row_sum + grid.arrays["sinks"][..., None]
    sinks = jnp.where(jnp.isposinf(sinks), jnp.finfo(sinks.dtype).max, sinks)
    row_max = lax.stop_gradient(sinks)
    if (is_valid := rows.is_unpadded("q_len")) is not None:
        sinks = jnp.where(is_valid[..., None, :], sinks, row_max)  # No derivative passes through a padded row.
    return row_max, jnp.exp(sinks - _finite(row_max)), acc, max_logit


def _online_softmax(tile: Tile, state: _SoftmaxState) -> _SoftmaxState:
    old_max, row_sum, acc, max_logit = state
    s = scores.scores(tile, scores.load(tile, scores.score_operands(tile.grid)))
    tile_max = lax.stop_gradient(s).max(-1)
    row_max, max_logit = jnp.maximum(old_max, tile_max), None if max_logit is None else jnp.maximum(max_logit, tile_max)
    probs, rescale = jnp.exp(s - _finite(row_max)[..., None]), jnp.exp(old_max - _finite(row_max))
    pv = scores.pv_matmul(tile, _apply_dropout(tile, probs), _value(tile))
    return row_max, rescale * row_sum + probs.sum(-1), rescale[..., None] * acc + pv, max_logit


def _epilogue(grid: Grid, state: _SoftmaxState) -> Arrays:
    row_max, row_sum, acc, max_logit = state
    no_keys = row_sum == 0  # row_max cannot tell: on a CPU, a maximum may pass over NaN.
    row_sum = jnp.where(no_keys, 1, row_sum)
    lse = row_max + jnp.log(row_sum)
    lse_lo = lax.stop_gradient(jnp.where(no_keys, 0, (row_max - lse) + jnp.log(row_sum)))
    if "sinks" in grid.arrays:
        sinks = grid.arrays["sinks"][..., None]
        lse = jnp.where(jnp.isposinf(sinks), sinks, lse)
    return {
        "out": jnp.swapaxes(jnp.where(no_keys[..., None], 0, acc / row_sum[..., None]), -3, -2),
        "lse": lse,
        "lse_lo": lse_lo,
    } | ({} if max_logit is None else {"max_logit": jnp.where(jnp.isnan(row_sum), jnp.nan, max_logit)})


def _cotangent(tile: Tile, name: str) -> jax.Array:
    """Loads `d_out` or `d_lse`, with zeros in the rows that are padding or see no key, because those may hold NaN."""
    is_used = _sees_keys(tile)
    if (is_valid := tile.is_unpadded("q_len")) is not None:
        is_used &= is_valid[..., None, :]
    is_used = is_used if name == "d_lse" else jnp.swapaxes(is_used, -1, -2)[..., None]
    return jnp.where(is_used, scores.load(tile, [name])[name], 0)


def _delta(tile: Tile) -> jax.Array:
    """Each row's delta = d_out·out - d_lse, as `[..., H, T]`, for dS = P (dP - delta)."""
    delta = jnp.swapaxes((_cotangent(tile, "d_out") * scores.load(tile, ["out"])["out"]).sum(-1), -1, -2)
    return delta - _cotangent(tile, "d_lse") if "d_lse" in tile.grid.arrays else delta


def _tile_gradients(tile: Tile, delta: jax.Array, wanted: Sequence[str]) -> Arrays:
    """What one tile adds to the gradient of each operand in `wanted`."""
    s, pullback = gradients.score_pullback(tile, wanted)
    probs, d_out = _probs(tile, s), _cotangent(tile, "d_out")
    d_probs = _apply_dropout(tile, scores.qk_matmul(tile, d_out, _value(tile)))
    if _has_plain_softmax(tile.grid) and scores.are_only_scaled(tile) and "d_lse" not in tile.grid.arrays:
        delta = (probs * d_probs).sum(-1)  # This is the same, and XLA fuses it with the matmul and with dS.
    else:
        delta = tile.take("lse", delta)
    addends = pullback(probs * (d_probs - delta[..., None]))
    if "value" in wanted:
        addends["value"] = scores.gradient_matmul(tile, "value", _apply_dropout(tile, probs), d_out)
    return addends


def _probs(tile: Tile, s: jax.Array) -> jax.Array:
    """Recomputes P from the scores and, unless they are whole rows, the saved log-sum-exp."""
    if _has_plain_softmax(tile.grid):
        return _softmax(s)[0]
    s = s - _finite(tile.take("lse"))[..., None]
    s = s - tile.take("lse_lo")[..., None] if "lse_lo" in tile.grid.arrays else s
    # A very large score may come out an ulp higher than it did in the forward pass, so P is clamped to 1.
    return jnp.exp(s - lax.stop_gradient(jnp.maximum(s, 0)))


def _value(tile: Tile) -> jax.Array:
    return scores.without_padding(tile, "value", scores.load(tile, ["value"])["value"])


def _apply_dropout(tile: Tile, x: jax.Array) -> jax.Array:
    problem = tile.grid.problem
    assert isinstance(problem, Attention)
    if not problem.dropout_rate:
        return x
    batch, head, q_pos, kv_pos = modifiers.coordinates(tile)
    seed = tile.grid.arrays["dropout_seed"][..., None, None, None, :]
    row = [q_pos] if problem.dropout_broadcast else [batch, head, q_pos]
    return jnp.where(dropout.keeps(seed, problem.dropout_rate, row, kv_pos), x * (1 / (1 - problem.dropout_rate)), 0)


def _finite(row_max: jax.Array) -> jax.Array:
    """What to subtract from a row's scores. Minus infinity becomes 0, because subtracting it from itself gives NaN."""
    return jnp.where(jnp.isneginf(row_max), 0, row_max)
