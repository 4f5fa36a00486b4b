"""`gguf.matmul` with experts: sorts the rows into tiles of one expert each, and multiplies a few tiles at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common import expert_batch
from jaxattn._backends.common.batch import summed_to
from jaxattn._backends.common.plain_product import plain_product
from jaxattn._backends.common.target import Target
from jaxattn._backends.xla import quant_matmul
from jaxattn._problems import Arrays, Call, Mode, accumulator_dtype
from jaxattn._problems.quantized import QuantizedMatmul

_STEP_WEIGHTS = 1 << 24
"""The most weights that one step gathers, unless one expert has more."""
_ROW_ALIGNMENT = 8
_SYMBOLIC_TILE_ROWS = 64


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    problem, inputs = call.problem, expert_batch.fold(call, arrays)
    x, ids, weights = inputs["x"], inputs["experts"], inputs["weights"]
    count, out_features, in_features = *weights.shape[:2], x.shape[-1]
    if any(isinstance(size, int) and size == 0 for size in (ids.size, count, out_features, in_features)):
        return {
            name: jnp.zeros_like(arrays["weights" if name == "d_weights" else "x"], shape=shape)
            for name, shape in call.output_shapes(arrays).items()
        }
    tiles = _Tiles(ids.ravel(), count, max(_STEP_WEIGHTS // (out_features * in_features), 1))

    def rows_of(name: str) -> jax.Array:
        features = inputs[name].shape[-1]
        return jnp.broadcast_to(inputs[name], (*ids.shape, features)).reshape(ids.size, features)

    def product(rows: str, stack: str, is_transposed: bool = False) -> jax.Array:
        def multiply(tile_rows: jax.Array, experts: jax.Array) -> jax.Array:
            picked = inputs[stack][experts]
            if isinstance(problem, QuantizedMatmul):
                matrix = quant_matmul.Matrix(problem, picked, x)
                return matrix.transposed_times(tile_rows) if is_transposed else matrix.times(tile_rows)
            subscripts = "mrn,mnk->mrk" if is_transposed else "mrk,mnk->mrn"
            return plain_product(subscripts, tile_rows, picked, problem.precision)

        return expert_batch.unfold(call, arrays, tiles.map(multiply, rows_of(rows)))

    if call.mode is Mode.FORWARD:
        return {"out": product("x", "weights").astype(x.dtype)}
    if call.mode is Mode.TANGENT:
        terms = [product(*pair) for pair in (("d_x", "weights"), ("x", "d_weights")) if inputs.keys() >= set(pair)]
        return {"d_out": functools.reduce(jnp.add, terms).astype(x.dtype)}
    gradients = {}
    if "d_x" in call.outputs:
        gradients["d_x"] = summed_to(product("d_out", "weights", is_transposed=True), arrays["x"])
    if "d_weights" in call.outputs:
        outer = functools.partial(plain_product, "rn,rk->nk", precision=problem.precision)
        zeros = jnp.zeros_like(weights, accumulator_dtype(weights.dtype))
        total = tiles.sum_by_expert(outer, zeros, rows_of("d_out"), rows_of("x"))
        gradients["d_weights"] = total.astype(weights.dtype).reshape(arrays["weights"].shape)
    return gradients


class _Tiles:
    """Rows sorted by expert and cut into tiles. An expert's last tile is padded, and rows without one are left out.

    There are as many tiles as the least favourable ids would fill. Those that stay empty come last, and are skipped.
    """

    def __init__(self, ids: jax.Array, count: int, most_per_step: int) -> None:
        (rows,) = ids.shape
        if isinstance(rows, int):
            # Tiles as tall as an expert's average share at most double the rows, and expand few experts twice.
            height = min(rows, -(-rows // (count * _ROW_ALIGNMENT)) * _ROW_ALIGNMENT)
            most = (rows + min(count, rows) * (height - 1)) // height
            steps = -(-most // min(most_per_step, max(count // 2, 1)))
            per_step = -(-most // steps)
        else:
            height, steps, per_step = _SYMBOLIC_TILE_ROWS, rows // _SYMBOLIC_TILE_ROWS + count, 1
        arange = functools.partial(jnp.arange, dtype=np.int32)
        self._has_expert = (ids >= 0) & (ids < count)
        ids = jnp.where(self._has_expert, ids, count)
        _, order = lax.sort_key_val(ids, arange(rows))
        _, ranks = lax.sort_key_val(order, arange(rows))
        sizes = (ids[None] == arange(count)[:, None]).sum(1, np.int32)
        tile_counts = (sizes + (height - 1)) // height
        first_rows, first_tiles = (jnp.cumsum(x, dtype=np.int32) - x for x in (sizes, tile_counts))

        tiles = arange(steps * per_step)
        experts = (tiles[:, None] >= first_tiles[None]).sum(1, np.int32) - 1
        within = ((tiles - first_tiles[experts]) * height)[:, None] + arange(height)[None]
        self._experts = experts.reshape(steps, per_step)
        self._is_filled = (within < sizes[experts][:, None]).reshape(steps, per_step, height)
        self._sources = order.at[first_rows[experts][:, None] + within].get(mode="clip").reshape(self._is_filled.shape)
        self._places = ranks + (first_tiles * height - first_rows).at[ids].get(mode="clip")

    def map(self, multiply: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Returns a result for each row of `x`, from `multiply(rows [tiles, height, features], experts [tiles])`."""

        # Differentiating the loop again would otherwise save every step's weights.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(tiles: tuple[jax.Array, ...]) -> jax.Array:
            experts, sources, is_filled = tiles
            rows = _gather(x, sources, is_filled)
            result = jax.eval_shape(multiply, rows, experts)

            def skip(rows: jax.Array, _: jax.Array) -> jax.Array:
                return jnp.zeros_like(rows, result.dtype, result.shape)

            return lax.cond(is_filled[0, 0], multiply, skip, rows, experts)

        results = lax.map(step, (self._experts, self._sources, self._is_filled))
        return _gather(results.reshape(-1, results.shape[-1]), self._places, self._has_expert)

    def sum_by_expert(self, term: Callable[..., jax.Array], total: jax.Array, *arrays: jax.Array) -> jax.Array:
        """Adds `term(*rows)` of each tile to its expert's entry of `total`. Going tile by tile fixes the order."""

        def step(total: jax.Array, tile: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
            expert, sources, is_filled = tile
            addend = term(*(_gather(x, sources, is_filled) for x in arrays))
            return total.at[expert].add(addend.astype(total.dtype)), None

        tiles = tuple(lax.collapse(x, 0, 2) for x in (self._experts, self._sources, self._is_filled))
        return lax.scan(step, total, tiles)[0]


def _gather(x: jax.Array, rows: jax.Array, is_wanted: jax.Array) -> jax.Array:
    """Picks rows of `x`, with zeros for the unwanted. They are selected away, because they may hold NaN."""
    return jnp.where(is_wanted[..., None], x.at[rows].get(mode="clip"), jnp.zeros((), x.dtype))
