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
    """Returns the call's inputs, each with exactly one batch axis.

    Args:
      call: The call, which names the inputs.
      arrays: The inputs by name.
      broadcast: The inputs that a kernel broadcasts over the batch by itself, so that they are never copied. If such
        an input lacks only some of the batch axes, `<name>_indices` is added, which maps batch indices to its own.
      padded: The inputs whose last axis is padded with zeros to `aligned_size`.
    """
    batch = call.batch_shape(arrays)
    inputs: Arrays = {}
    for name in call.inputs:
        x = arrays[name]
        own, core = x.shape[: len(batch)], x.shape[len(batch) :]
        if primal(name) == "bias" and x.dtype.name not in _BIAS_DTYPES:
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
    """Restores the batch axes and head dims of `outputs`. `arrays` are the call's inputs before folding."""
    batch, shapes = call.batch_shape(arrays), call.output_shapes(arrays)
    unfolded: Arrays = {}
    for name, shape in shapes.items():
        x = outputs[name][..., : shape[-1]] if call.axes(name) else outputs[name]
        # A kernel may or may not have summed a gradient over the axes along which its operand is broadcast.
        x = x.reshape(shape if x.size == math.prod(shape) else batch + x.shape[1:])
        unfolded[name] = summed_to(x, arrays[primal(name)]) if call.mode is Mode.BACKWARD else x
    return unfolded


def aligned_size(size: int, dtype: np.dtype) -> int:
    """Rounds `size` elements up to a positive multiple of `ROW_ALIGNMENT_BYTES`."""
    multiple = ROW_ALIGNMENT_BYTES // dtype.itemsize
    return math.ceil(max(size, 1) / multiple) * multiple


def summed_to(gradient: jax.Array, operand: Shaped) -> jax.Array:
    """Sums the gradient of a broadcast copy of `operand` down to the operand's own shape and dtype."""
    shared = [axis for axis, size in enumerate(operand.shape) if size != gradient.shape[axis]]
    if shared:
        gradient = gradient.sum(shared, accumulator_dtype(operand.dtype), keepdims=True)
    return gradient.astype(operand.dtype)
