"""Brings one tensor from a file's bytes to its devices, each of which gets only its own shard."""

import functools
import math
from collections.abc import Callable

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxattn._ops.arguments import BadValue
from jaxattn._quants.formats import FORMATS
from jaxattn.gguf._header import Tensor
from jaxattn.gguf._matrix import QuantizedMatrix
from jaxattn.gguf._parts import Part

_DTYPES = {
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
}
_EXPANDED = np.dtype(jnp.bfloat16)
_DECODED_WEIGHTS = 1 << 22
"""The most weights that are held in float32 while a tensor is expanded, unless one row has more."""


def is_supported(kind: str) -> bool:
    """Whether a type loads as it is stored."""
    return kind in FORMATS or kind in _DTYPES


@functools.cache
def can_expand(kind: str) -> bool:
    """Whether the gguf package decodes a type. It has no list of those, so it is given one block."""
    try:
        qtype = gguf.GGMLQuantizationType[kind]
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[qtype][1]), np.uint8), qtype)
    except (KeyError, NotImplementedError):
        return False
    return True


def expanded_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * _EXPANDED.itemsize


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """The shape once loaded. A quantised vector becomes a matrix of one row."""
    return (1, *tensor.shape) if tensor.kind in FORMATS and len(tensor.shape) == 1 else tensor.shape


def check_sharding(tensor: Tensor, sharding: Sharding) -> None:
    shape = shape_of(tensor)
    problem = f"{tensor.name}, a {tensor.kind} tensor of shape {shape}, cannot have the sharding {sharding}"
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
        raise BadValue(f"{problem}, which has more axes.")
    try:
        shard = sharding.shard_shape(shape)
    except ValueError:
        raise BadValue(f"{problem}, which does not divide it evenly.") from None
    if tensor.kind in FORMATS and shard[-1] != shape[-1]:
        raise BadValue(f"{problem}: the last axis of a quantised matrix stays whole.")


def to_device(part: Part, tensor: Tensor, sharding: Sharding | None) -> QuantizedMatrix | jax.Array:
    shape, data = shape_of(tensor), part.bytes_of(tensor)
    if tensor.kind in _DTYPES:
        stored = data.view(_DTYPES[tensor.kind]).reshape(shape)
        return _put(shape, sharding, lambda index: _narrowed(part, tensor, stored[*index, ...]))
    qtype = gguf.GGMLQuantizationType[tensor.kind]
    rows = data.reshape(gguf.quant_shape_to_byte_shape(shape, qtype))
    if tensor.kind not in FORMATS:
        return _put(shape, sharding, lambda index: _expanded(rows[index], qtype))
    # Waiting keeps one tensor's bytes on the device at a time, beside the results.
    if sharding is None:
        return jax.block_until_ready(QuantizedMatrix.from_bytes(rows, tensor.kind))
    with jax.set_mesh(None):  # The caller's mesh may have other devices.
        raw = _put(rows.shape, sharding.with_memory_kind("device"), rows.__getitem__)
        return jax.block_until_ready(jax.device_put(QuantizedMatrix.from_bytes(raw, tensor.kind), sharding))


def _put(
    shape: tuple[int, ...], sharding: Sharding | None, read: Callable[[tuple[slice, ...]], np.ndarray]
) -> jax.Array:
    """Makes an array by `read`, which takes slices of all axes but the last. Shards of the same rows share a call."""
    if sharding is None:
        return jax.device_put(read(()))
    read_once = functools.cache(lambda *bounds: read(tuple(slice(*pair) for pair in bounds)))

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        rows = read_once(*((axis.start, axis.stop) for axis in index[:-1]))
        return rows[..., index[-1]] if index else rows

    return jax.make_array_from_callback(shape, sharding, shard)


def _narrowed(part: Part, tensor: Tensor, stored: np.ndarray) -> np.ndarray:
    """Returns the values in a dtype that JAX allows. It copies, or else a CPU's array could share the file's pages."""
    with np.errstate(over="ignore"):
        values = stored.astype(jax.dtypes.canonicalize_dtype(stored.dtype))
    if values.dtype != stored.dtype:
        is_lost = values != stored if tensor.kind == "I64" else np.isinf(values) != np.isinf(stored)
        if is_lost.any():
            raise BadValue(
                f"{part.path} has {stored[is_lost][0]} in its {tensor.kind} tensor {tensor.name}, which {values.dtype} "
                "cannot hold. Load it under jax.enable_x64()."
            )
    return values


def _expanded(rows: np.ndarray, qtype: gguf.GGMLQuantizationType) -> np.ndarray:
    values = np.empty(gguf.quant_shape_from_byte_shape(rows.shape, qtype), _EXPANDED)
    if values.size:
        sources, targets = rows.reshape(-1, rows.shape[-1]), values.reshape(-1, values.shape[-1])
        step = max(_DECODED_WEIGHTS // values.shape[-1], 1)
        for start in range(0, len(sources), step):
            targets[start : start + step] = gguf.dequantize(sources[start : start + step], qtype)
    return values
