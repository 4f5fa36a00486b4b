"""Folds a call's batch axes into the one that kernels take, and unfolds their results."""

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._problems import Arrays, Call, Mode, Shaped, accumulator_dtype, primal

ROW_ALIGNMENT_BYTES = 16
"""TMA and cp.async both move rows that start at multiples of this. Other head dims are padded in a copy."""

_BIAS_DTYPES = ("bfloat16", "float16", "float32")


def fold(call: Call, arrays: Arrays, *, broadcast: Collection[str] = (), padded: Collection[str] = ()) -> Arrays:
    """The call's inputs, each with exactly one batch axis.

    Args:
      call: Names the inputs.
      arrays: Holds them.
      broadcast: The inputs that a kernel broadcasts over the batch by itself, so that they are never copied. If such
        an input lacks only some of the batch axes, `<name>_indices` is added, which maps batch indices to its own.
      padded: The inputs whose last axis is padded with zeros to `aligned_size`.
    """
    batch = call.batch_shape(arrays)
    inputs: Arrays = {}
    for name in call.inputs:
        x = arrays[name]
        own, core = x.shape[: len(batch)], x.shape[len(batch) :]
        if name == "bias" and x.dtype.name not in _BIAS_DTYPES:
            x = x.astype(np.float32)  # float32 holds every 8-bit value.
        if name not in broadcast:
            x, own = jnp.broadcast_to(x, batch + core), batch
        x = x.reshape(math.prod(own), *core)
        if name in padded and (padding := aligned_size(core[-1], x.dtype) - core[-1]):
            x = jnp.pad(x, [(0, 0)] * len(core) + [(0, padding)])
        inputs[name] = x
        if math.prod(own) not in (1, math.prod(batch)):
            indices = jnp.arange(math.prod(own), dtype=np.int32).reshape(own)
            inputs[f"{name}_indices"] = jnp.broadcast_to(indices, batch).reshape(-1)
    return inputs


def unfold(call: Call, arrays: Arrays, outputs: Arrays) -> Arrays:
    """The call's outputs in their own shapes, given its unfolded inputs and what ran on the folded ones."""
    batch, shapes = call.batch_shape(arrays), call.output_shapes(arrays)
    unfolded: Arrays = {}
    for name, shape in shapes.items():
        x = outputs[name][..., : shape[-1]] if call.axes(name) else outputs[name]
        # A kernel may or may not have summed a gradient over the axes along which its operand is broadcast.
        x = x.reshape(shape if x.size == math.prod(shape) else batch + x.shape[1:])
        unfolded[name] = summed_to(x, arrays[primal(name)]) if call.mode is Mode.BACKWARD else x
    return unfolded


def aligned_size(size: int, dtype: np.dtype) -> int:
    """The least positive number of elements, from `size` on, that is a multiple of `ROW_ALIGNMENT_BYTES`."""
    multiple = ROW_ALIGNMENT_BYTES // dtype.itemsize
    return math.ceil(max(size, 1) / multiple) * multiple


def summed_to(gradient: jax.Array, operand: Shaped) -> jax.Array:
    """The gradient of an operand, given that of a broadcast copy of it."""
    shared = [axis for axis, size in enumerate(operand.shape) if size != gradient.shape[axis]]
    if shared:
        gradient = gradient.sum(shared, accumulator_dtype(operand.dtype), keepdims=True)
    return gradient.astype(operand.dtype)
