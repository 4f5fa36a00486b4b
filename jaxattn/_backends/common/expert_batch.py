"""Folds the batch axes of a matmul with experts into its tokens, and those of its weights into its experts."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._problems import Arrays, Call
from jaxattn._problems.quantized import ExpertMatmul


def fold(call: Call, arrays: Arrays) -> Arrays:
    """Returns the call's inputs without batch axes, with ids that count from the first expert that is here.

    The weights are only reshaped, and `expert_index` is left out.
    """
    batch = call.batch_shape(arrays)
    stacks, count = arrays["weights"].shape[:-3], arrays["weights"].shape[-3]
    # A stack that is whole starts at expert 0. Subtracting that would take a kernel of its own.
    is_whole = isinstance(call.problem, ExpertMatmul) and count == call.problem.all_experts
    ids = arrays["experts"] if is_whole or not count else arrays["experts"] - arrays["expert_index"][..., :1, None]
    if math.prod(stacks) != 1:
        first = count * jnp.arange(math.prod(stacks), dtype=np.int32).reshape(*stacks, 1, 1)
        ids = jnp.where((ids >= 0) & (ids < count), ids + first, -1)

    def folded(name: str, x: jax.Array) -> jax.Array:
        own = x.shape[len(batch) :]
        leading = stacks if call.axes(name)[0] == "experts" else batch
        return jnp.broadcast_to(x, leading + own).reshape(math.prod(leading) * own[0], *own[1:])

    inputs = arrays | {"experts": ids}
    return {name: folded(name, inputs[name]) for name in call.inputs if name != "expert_index"}


def unfold(call: Call, arrays: Arrays, x: jax.Array) -> jax.Array:
    """Gives `x [tokens, slots, features]` its batch axes back. `arrays` are the call's inputs before folding."""
    return x.reshape(*call.batch_shape(arrays), *arrays["experts"].shape[-2:], x.shape[-1])
