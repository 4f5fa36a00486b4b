"""Folds the batch axes of a matmul with experts into its tokens, and those of its weights into its experts."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._problems import Arrays, Call


def fold(call: Call, arrays: Arrays) -> Arrays:
    """Returns the call's inputs without batch axes. The weights are only reshaped."""
    batch = call.batch_shape(arrays)
    ids, weights = arrays["experts"], arrays["weights"]
    stacks, count = weights.shape[:-3], weights.shape[-3]
    if math.prod(stacks) != 1:
        first = count * jnp.arange(math.prod(stacks), dtype=np.int32).reshape(*stacks, 1, 1)
        ids = jnp.where((ids >= 0) & (ids < count), ids + first, -1)

    def folded(name: str, x: jax.Array) -> jax.Array:
        own = x.shape[len(batch) :]
        leading = stacks if call.axes(name)[0] == "experts" else batch
        return jnp.broadcast_to(x, leading + own).reshape(math.prod(leading) * own[0], *own[1:])

    return {name: folded(name, ids if name == "experts" else arrays[name]) for name in call.inputs}


def unfold(call: Call, arrays: Arrays, x: jax.Array) -> jax.Array:
    """Gives `x [tokens, slots, features]` its batch axes back. `arrays` are the call's inputs before folding."""
    return x.reshape(*call.batch_shape(arrays), *arrays["experts"].shape[-2:], x.shape[-1])
