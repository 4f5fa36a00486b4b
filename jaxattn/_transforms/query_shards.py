"""Attention on a device that holds only some of the queries, and gathers all the keys and values."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._problems import Arrays, Attention, Call, Mode, Scores


def starting_at(first: jax.Array, call: Call, arrays: Arrays) -> tuple[Call, Arrays]:
    """Returns the call on a shard of the queries, which begins at `first`, a multiple of its length.

    Arrays with a `q_len` axis hold the shard's rows already. This moves all that is counted from the first query.
    """
    problem, (*batch, q_len, _, _) = call.problem, arrays["query"].shape
    assert isinstance(problem, Scores)
    offset = arrays["q_offset"] if problem.q_offset is None else np.full((1,) * len(batch), problem.q_offset, np.int32)
    problem, arrays = dataclasses.replace(problem, q_offset=None), arrays | {"q_offset": first + offset}
    if "q_lengths" in arrays:
        arrays["q_lengths"] = jnp.clip(arrays["q_lengths"] - first, 0, q_len)
    if isinstance(problem, Attention) and problem.block_size and arrays["block_mask"].shape[-2] != 1:
        # A shard may begin inside a block. Blocks of `finer` rows lie within one shard and within one given block.
        rows, columns = problem.block_size
        finer = math.gcd(rows, q_len)
        blocks = (first + jnp.arange(0, q_len, finer, dtype=np.int32)) // rows
        problem = dataclasses.replace(problem, block_size=(finer, columns))
        arrays["block_mask"] = jnp.take(arrays["block_mask"], blocks, -2, mode="clip")
    return dataclasses.replace(call, problem=problem, inputs=tuple(dict.fromkeys((*call.inputs, "q_offset")))), arrays


def gathering_anew(call: Call, arrays: Arrays) -> Arrays:
    """Makes a backward pass gather its keys and values itself.

    XLA would otherwise reuse what the forward pass gathered, and so keep every layer's whole sequence on every device.
    """
    if call.mode is not Mode.BACKWARD or "q_len" not in call.problem.independent_axes:
        return arrays
    tied = {name: x for name, x in arrays.items() if name in ("key", "key_pe", "value", "d_out")}
    return arrays | lax.optimization_barrier(tied)
