"""`gguf.matmul`: dequantises a slice of the matrix at a time, and multiplies by that."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common.stacking import Stacking
from jaxattn._backends.common.target import Target
from jaxattn._backends.xla.factors import never_a_scalar
from jaxattn._problems import Arrays, Call, Mode, accumulator_dtype
from jaxattn._problems.quantized import QuantizedMatmul
from jaxattn._quants import packing

_SLICE_WEIGHTS = 1 << 24
_SLICE_ALIGNMENT = 128


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    problem = call.problem
    assert isinstance(problem, QuantizedMatmul)
    stacking = Stacking(call, arrays)
    matrix = _Matrix(problem, stacking.stack_weights(arrays["weights"]), arrays["x"])
    if call.mode is Mode.BACKWARD:
        d_x = stacking.unstack(matrix.transposed_times(stacking.stack(never_a_scalar(arrays["d_out"]))))
        shared = [axis for axis, size in enumerate(arrays["x"].shape) if size != d_x.shape[axis]]
        return {"d_x": d_x.sum(shared, keepdims=True).astype(arrays["x"].dtype)}
    (result,) = call.outputs
    x = arrays["x" if call.mode is Mode.FORWARD else "d_x"]
    return {result: stacking.unstack(matrix.times(stacking.stack(never_a_scalar(x))))}


class _Matrix:
    """A stack of quantised matrices. Its products take and give `[matrices, rows, features]`."""

    def __init__(self, problem: QuantizedMatmul, weights: jax.Array, x: jax.Array) -> None:
        self._problem, self._weights, self._in_features = problem, weights, x.shape[-1]
        self._accumulator = accumulator_dtype(x.dtype)
        # A weight may lie outside float16's range. On a GPU, float32's default products are as precise as float16's.
        may_round = x.dtype == jnp.bfloat16 and problem.precision != lax.Precision.HIGHEST
        self._dtype = np.dtype(x.dtype) if may_round else self._accumulator

    def times(self, x: jax.Array) -> jax.Array:
        def visit(start: Any, part: jax.Array, out: jax.Array) -> jax.Array:
            product = self._dot("mrk,mnk->mrn", x, part)
            return lax.dynamic_update_slice_in_dim(out, product.astype(out.dtype), start, axis=2)

        return self._over_slices(visit, jnp.zeros_like(x, shape=(*x.shape[:2], self._weights.shape[1])))

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """In the accumulator's dtype."""

        def visit(start: Any, part: jax.Array, total: jax.Array) -> jax.Array:
            return total + self._dot("mrn,mnk->mrk", lax.dynamic_slice_in_dim(y, start, part.shape[1], axis=2), part)

        return self._over_slices(visit, jnp.zeros_like(y, self._accumulator, (*y.shape[:2], self._in_features)))

    def _dot(self, subscripts: str, x: jax.Array, part: jax.Array) -> jax.Array:
        precision = self._problem.precision
        x = x.astype(self._dtype)
        return jnp.einsum(subscripts, x, part, precision=precision, preferred_element_type=self._accumulator)

    def _over_slices(self, visit: Callable[[Any, jax.Array, jax.Array], jax.Array], result: jax.Array) -> jax.Array:
        """Folds `visit(first row, dequantised rows, result)` over the matrix."""
        matrices, out_features, _ = self._weights.shape
        size = max(_SLICE_WEIGHTS // max(matrices * self._in_features, 1), 1)
        if size > _SLICE_ALIGNMENT:
            size -= size % _SLICE_ALIGNMENT

        def step(start: Any, count: int, result: jax.Array) -> jax.Array:
            rows = lax.dynamic_slice_in_dim(self._weights, start, count, axis=1)
            return visit(start, packing.dequantize(rows, self._problem.format, self._in_features, self._dtype), result)

        whole, rest = divmod(out_features, size)
        if whole:
            # Differentiating the loop again would otherwise save every slice.
            body = jax.checkpoint(lambda i, result: step(i * size, size, result), prevent_cse=False)
            result = lax.fori_loop(0, whole, body, result)
        return step(whole * size, rest, result) if rest else result
