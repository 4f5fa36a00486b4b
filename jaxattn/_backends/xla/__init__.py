"""The `jax.numpy` implementation of every op. JAX can differentiate each pass again, forward and in reverse."""

import jax
import jax.numpy as jnp

from jaxattn._backends import rotary
from jaxattn._backends.xla import attention, decode, quantized, sparse, weights
from jaxattn._backends.xla.tiles import Grid
from jaxattn._problems import Arrays, Attention, Call, Mode, Scores, derivative, primal
from jaxattn._problems.decode import Decode
from jaxattn._problems.mla import MlaAttention, SparseMla
from jaxattn._problems.quantized import QuantizedMatmul


def run(call: Call, arrays: Arrays) -> Arrays:
    problem = call.problem
    if isinstance(problem, MlaAttention):
        return rotary.run_joined(call, arrays, run)
    if isinstance(problem, QuantizedMatmul):
        return quantized.run(call, arrays)
    assert isinstance(problem, Scores)
    op = attention if isinstance(problem, Attention) else weights
    batch = call.batch_shape(arrays)

    def grid(changed: Arrays) -> Grid:
        return Grid(problem, arrays | changed, batch, *op.blocks(arrays["query"].shape[-3]))

    def forward(changed: Arrays) -> Arrays:
        if isinstance(problem, Decode):
            return decode.forward(problem, arrays | changed, batch)
        if isinstance(problem, SparseMla):
            return sparse.forward(problem, arrays | changed, batch)
        return op.forward(grid(changed))

    # The program must not depend on the settings of whoever happens to lower it.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        if call.mode is Mode.FORWARD:
            return forward({})
        if call.mode is Mode.BACKWARD and isinstance(problem, Decode):
            return decode.backward(problem, arrays, batch, [primal(name) for name in call.outputs])
        if call.mode is Mode.BACKWARD and isinstance(problem, SparseMla):
            return sparse.backward(problem, arrays, batch, [primal(name) for name in call.outputs])
        if call.mode is Mode.BACKWARD:
            sums = op.backward(grid({}), [primal(name) for name in call.outputs])
            return {derivative(name): x.astype(arrays[name].dtype) for name, x in sums.items()}
        primals, tangents = {}, {}
        for name in call.inputs:
            if name != primal(name):  # Under vmap, either of the two may lack an axis that the other has.
                primals[primal(name)], tangents[primal(name)] = jnp.broadcast_arrays(arrays[primal(name)], arrays[name])
        _, moved = jax.jvp(forward, (primals,), (tangents,))
        return {name: moved[primal(name)] for name in call.outputs}
