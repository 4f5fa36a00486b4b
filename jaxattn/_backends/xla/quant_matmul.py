"""`gguf.matmul`: dequantises a slice of the matrix at a time, and multiplies by that."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common.batch import summed_to
from jaxattn._backends.common.plain_product import plain_product
from jaxattn._backends.common.stacking import Stacking
from jaxattn._backends.common.target import Target
from jaxattn._backends.xla.matmul_guard import never_a_scalar
from jaxattn._problems import Arrays, Call, Mode, accumulator_dtype
from jaxattn._problems.quantized import QuantizedMatmul
from jaxattn._quants import packing

_SLICE_WEIGHTS = 1 << 24
"""The most weights that are dequantised at once, unless one row of each matrix already has more."""
_SLICE_ALIGNMENT = 128


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    problem = call.problem
    assert isinstance(problem, QuantizedMatmul)
    stacking = Stacking(call, arrays)
    matrix = Matrix(problem, stacking.stack_weights(arrays["weights"]), arrays["x"])
    if call.mode is Mode.BACKWARD:
        d_x = stacking.unstack(matrix.transposed_times(stacking.stack(never_a_scalar(arrays["d_out"]))))
        return {"d_x": summed_to(d_x, arrays["x"])}
    (result,) = call.outputs
    x = arrays["x" if call.mode is Mode.FORWARD else "d_x"]
    return {result: stacking.unstack(matrix.times(stacking.stack(never_a_scalar(x))))}


class Matrix:
    """A stack of quantised matrices. Its matmuls take and give `[matrices, rows, features]`."""

    def __init__(self, problem: QuantizedMatmul, weights: jax.Array, x: jax.Array) -> None:
        self._problem, self._weights, self._in_features = problem, weights, x.shape[-1]
        self._accumulator = accumulator_dtype(x.dtype)
        # A weight may lie outside float16's range. On a GPU, float32's default matmuls are as precise as float16's.
        may_round = x.dtype == jnp.bfloat16 and problem.precision != lax.Precision.HIGHEST
        self._dtype = np.dtype(x.dtype) if may_round else self._accumulator

    def times(self, x: jax.Array) -> jax.Array:
        def visit(start: Any, weights: jax.Array, out: jax.Array) -> jax.Array:
            result = self._dot("mrk,mnk->mrn", x, weights)
            return lax.dynamic_update_slice_in_dim(out, result.astype(out.dtype), start, axis=2)

        return self._over_slices(visit, jnp.zeros_like(x, shape=(*x.shape[:2], self._weights.shape[1])))

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """The matmul of the backward pass. Its result has the accumulator's dtype."""

        def visit(start: Any, weights: jax.Array, total: jax.Array) -> jax.Array:
            y_slice = lax.dynamic_slice_in_dim(y, start, weights.shape[1], axis=2)
            return total + self._dot("mrn,mnk->mrk", y_slice, weights)

        return self._over_slices(visit, jnp.zeros_like(y, self._accumulator, (*y.shape[:2], self._in_features)))

    def _dot(self, subscripts: str, x: jax.Array, weights: jax.Array) -> jax.Array:
        return plain_product(subscripts, x.astype(self._dtype), weights, self._problem.precision)

    def _over_slices(self, visit: Callable[[Any, jax.Array, jax.Array], jax.Array], result: jax.Array) -> jax.Array:
        """Folds `visit(first row, dequantised rows, result)` over the matrix."""
        matrices, out_features, _ = self._weights.shape
        size = max(_SLICE_WEIGHTS // max(matrices * self._in_features, 1), 1)
        if size > _SLICE_ALIGNMENT:
            size -= size % _SLICE_ALIGNMENT

        def step(start: Any, count: int, result: jax.Array) -> jax.Array:
            rows = lax.dynamic_slice_in_dim(self._weights, start, count, axis=1)
            return visit(start, packing.dequantize(rows, self._problem.format, self._in_features, self._dtype), result)

        full_slices, remainder = divmod(out_features, size)
        if full_slices:
            # Differentiating the loop again would otherwise save every slice.
            body = jax.checkpoint(lambda i, result: step(i * size, size, result), prevent_cse=False)
            result = lax.fori_loop(0, full_slices, body, result)
        return step(full_slices * size, remainder, result) if remainder else result
