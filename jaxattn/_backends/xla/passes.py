"""Makes an op's forward, backward and tangent passes from two functions. JAX derives the tangent pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._backends.common.support import Run
from jaxattn._backends.common.target import Target
from jaxattn._backends.xla import tile_sizes
from jaxattn._problems import Arrays, Call, Mode, derivative, primal

Forward = Callable[[Any, Arrays, tuple[int, ...]], Arrays]
"""Takes a problem, its operands and the batch shape, and gives the results."""
Backward = Callable[[Any, Arrays, tuple[int, ...], Sequence[str]], Arrays]
"""Also takes the results, their cotangents and the names of the operands to differentiate. Gives each `d_<operand>`."""


def running(forward: Forward, backward: Backward) -> Run:
    """Makes the registry's `run` for all passes of an op."""

    def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
        batch = call.batch_shape(arrays)
        # The program must not depend on the settings of whoever happens to lower it.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), tile_sizes.chosen_for(target):
            if call.mode is Mode.FORWARD:
                return forward(call.problem, arrays, batch)
            if call.mode is Mode.BACKWARD:
                return backward(call.problem, arrays, batch, [primal(name) for name in call.outputs])
            primals, tangents = {}, {}
            for name in (primal(name) for name in call.inputs if name != primal(name)):
                # Under vmap, either of the two may lack an axis that the other has.
                primals[name], tangents[name] = jnp.broadcast_arrays(arrays[name], arrays[derivative(name)])
            _, out_tangents = jax.jvp(
                lambda varied: forward(call.problem, arrays | varied, batch), (primals,), (tangents,)
            )
            return {name: out_tangents[primal(name)] for name in call.outputs}

    return run
