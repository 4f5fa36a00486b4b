"""Rearranges a widely shared bias into the order in which kernels read it; see attention/packed_bias.cuh."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._problems import Arrays

_MIN_READS = 16
"""How many sequences and heads must read each element, so that the copy is repaid."""


def added(g: FlashGeometry, inputs: Arrays) -> tuple[FlashGeometry, Arrays]:
    """Adds the packed bias to a pass's inputs, if that pays. Only backward kernels have keys as their rows."""
    bias = inputs.get("bias")
    if bias is None or min(bias.shape[2:]) == 1 or g.batch * g.heads < _MIN_READS * math.prod(bias.shape[:2]):
        return g, inputs
    matrices = {"bias_by_query": bias} | ({"bias_by_key": bias.swapaxes(2, 3)} if "d_out" in inputs else {})
    inputs = inputs | {name: _packed(x) for name, x in matrices.items()}
    if "bias_indices" in inputs:
        inputs |= {f"{name}_indices": inputs["bias_indices"] for name in matrices}
    return dataclasses.replace(g, inputs=inputs), inputs


def _packed(bias: jax.Array) -> jax.Array:
    padded = jnp.pad(bias, [(0, 0), (0, 0), *((0, -size % 16) for size in bias.shape[2:])])
    batch, heads, rows, columns = padded.shape
    tiles_per_chunk = 4 // bias.dtype.itemsize
    # A row is (row tile, half, quad), and a column is (chunk, MMA tile within the chunk, lane of the quad, element).
    split = padded.reshape(batch * heads * rows // 16, 2, 8, -1, tiles_per_chunk, 4, 2)
    return split.transpose(0, 3, 2, 5, 4, 1, 6).reshape(batch, heads, rows // 16, 16 * columns)
