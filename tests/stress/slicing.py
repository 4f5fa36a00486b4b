"""Makes the CUDA kernels' operands slices of larger arrays, and writes their results back over them.

XLA's GPU compiler may then hand a kernel addresses inside those arrays, at any alignment.
"""

import contextlib
from unittest import mock

import jax.numpy as jnp
from jax import lax

from jaxattn._backends.cuda.runtime import handler


@contextlib.contextmanager
def operands_as_slices():
    """Acts on the calls that are lowered in the context."""
    run = handler.run

    def run_on_slices(plan, arrays, gpu):
        stacks = {name: _between_junk(arrays[name]) for name in plan.inputs}
        results = run(plan, {name: x[1] for name, x in stacks.items()}, gpu)
        for name, x in results.items():
            if over := next((y for y in stacks if (stacks[y].shape[1:], stacks[y].dtype) == (x.shape, x.dtype)), None):
                results[name] = lax.optimization_barrier(stacks.pop(over).at[1].set(x))[1]
        return results

    with mock.patch.object(handler, "run", run_on_slices):
        yield


def _between_junk(x):
    if jnp.issubdtype(x.dtype, jnp.floating):
        junk = jnp.full_like(x, jnp.nan)
    else:
        junk = jnp.full_like(x, True if x.dtype == bool else jnp.iinfo(x.dtype).max)
    return lax.optimization_barrier(jnp.stack([junk, x, junk]))
