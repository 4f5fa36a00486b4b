"""Turns the batch axes of a quantised matmul into a stack of weight matrices, each with the rows that it multiplies."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._problems import Call, Shapes


class Stacking:
    """The batch axes that the weights have count `matrices`; those over which they are broadcast count `rows`."""

    def __init__(self, call: Call, shapes: Shapes) -> None:
        self._batch = call.batch_shape(shapes)
        own = [axis for axis, size in enumerate(shapes["weights"].shape[:-2]) if size != 1]
        shared = [axis for axis in range(len(self._batch)) if axis not in own]
        self._order = (*own, *shared)
        self.matrices = math.prod(self._batch[axis] for axis in own)
        self.rows = math.prod(self._batch[axis] for axis in shared)

    def stack_weights(self, weights: jax.Array) -> jax.Array:
        """Reshapes the weights to `[matrices, out_features, packed]`."""
        return weights.reshape(self.matrices, *weights.shape[-2:])

    def stack(self, x: jax.Array) -> jax.Array:
        """Rearranges `[..., features]` to `[matrices, rows, features]`."""
        x = jnp.broadcast_to(x, (*self._batch, x.shape[-1]))
        return x.transpose(*self._order, -1).reshape(self.matrices, self.rows, x.shape[-1])

    def unstack(self, x: jax.Array) -> jax.Array:
        """The inverse of `stack`."""
        x = x.reshape(*(self._batch[axis] for axis in self._order), x.shape[-1])
        return x.transpose(*np.argsort(self._order), -1)
