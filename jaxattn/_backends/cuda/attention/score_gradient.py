"""Plans attention/score_gradient.cu: the gradients of a bias and of a traced scale, for both families."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Arrays

_KERNEL = EntryPoint("attention/score_gradient.cu")
_BLOCK_Q, _BLOCK_KV = 128, 64
_BLOCKS_PER_SM = 4
"""Runs of terms are cut until each SM gets about this many."""


@dataclasses.dataclass(frozen=True)
class _Axis:
    kept: int
    summed: int


def of_bias(g: FlashGeometry, arrays: Arrays, gpu: Gpu) -> jax.Array:
    """`arrays` are the inputs of the backward pass and its `deltas`. The result has the bias's shape."""
    bias = arrays["bias"]
    if "bias_indices" in arrays:
        arrays = arrays | {"members": jnp.argsort(arrays["bias_indices"], stable=True).astype(np.int32)}
    return _run(g, arrays, gpu, jax.ShapeDtypeStruct(bias.shape, bias.dtype), of_scale=False)


def of_bias_from_terms(terms: jax.Array, bias: jax.Array) -> jax.Array:
    """Sums all of dS over the heads if they share the bias, and over the batch if all of it does."""
    shared = [axis for axis in (0, 1) if bias.shape[axis] == 1 < terms.shape[axis]]
    return terms.sum(shared, np.float32, keepdims=True) if shared else terms


def of_scale(g: FlashGeometry, arrays: Arrays, gpu: Gpu) -> jax.Array:
    """As `of_bias`, with one value for each batch item."""
    return _run(g, arrays, gpu, jax.ShapeDtypeStruct((g.batch, 1, 1, 1), np.float32), of_scale=True).reshape(-1)


def _run(g: FlashGeometry, arrays: Arrays, gpu: Gpu, operand: jax.ShapeDtypeStruct, of_scale: bool) -> jax.Array:
    items, heads, rows, columns = operand.shape
    q_blocks, kv_blocks = math.ceil(g.q_len / _BLOCK_Q), math.ceil(g.kv_len / _BLOCK_KV)
    axes = {
        "batch": _Axis(items, g.batch // items),
        "heads": _Axis(heads, g.heads // heads),
        "q_blocks": _Axis(q_blocks, 1) if rows > 1 else _Axis(1, q_blocks),
        "kv_blocks": _Axis(kv_blocks, 1) if columns > 1 else _Axis(1, kv_blocks),
    }
    blocks, terms = math.prod(x.kept for x in axes.values()), math.prod(x.summed for x in axes.values())
    if max(blocks, terms) >= 2**31:
        raise ValueError(f"{g.problem.op}: 2^31 blocks of scores are more than the gradient of a bias or scale takes.")
    parts = max(1, min(terms, _BLOCKS_PER_SM * gpu.sm_count // blocks))
    plane = (rows if rows > 1 else min(g.q_len, _BLOCK_Q), columns if columns > 1 else min(g.kv_len, _BLOCK_KV))
    is_final = parts == 1 and plane == (rows, columns)
    sums = jax.ShapeDtypeStruct((parts, items, heads, *plane), operand.dtype if is_final else np.float32)

    block_lists = BlockLists(g, _BLOCK_Q, _BLOCK_KV, has_lists=False)
    inputs = {name: x for name, x in arrays.items() if name not in ("out", "d_lse")}
    params = {
        **{name: Pointer(name) for name in ("query", "key", "value", "d_out", "lse", "deltas", "sums")},
        **{name: Pointer(name) if name in inputs else None for name in ("lse_lo", "members")},
        **{name: dataclasses.asdict(axis) for name, axis in axes.items()},
        "scores": g.options.params(),
        "kinds": block_lists.kind_params(),
        "parts": parts,
        "rows": plane[0],
        "columns": plane[1],
        "heads_per_kv": g.heads_per_kv,
    }
    slices = [_slice_bytes(width * g.dtype.itemsize) for width in (g.head_dim, g.value_dim)]
    constants = {
        **g.constants(),
        "TRUE_FLOAT32": g.is_true_float32,
        "HEAD_SLICE": slices[0] // g.dtype.itemsize,
        "VALUE_SLICE": slices[1] // g.dtype.itemsize,
        "BLOCK_Q": _BLOCK_Q,
        "BLOCK_KV": _BLOCK_KV,
        "OF_SCALE": of_scale,
        "Sum": np.dtype(sums.dtype),
    }
    shared_bytes = sum((_BLOCK_Q + _BLOCK_KV) * (size + 16 * (size < 128)) for size in slices)
    launch = _KERNEL.launch(constants, params, blocks=parts * blocks, threads=2 * _BLOCK_Q, shared_bytes=shared_bytes)
    plan = Plan("flash_backward", inputs, {"sums": sums, **block_lists.scratch()}, [*block_lists.steps(), launch])
    left = [0, *(axis for axis, size in ((3, rows), (4, columns)) if size == 1)]
    result = handler.run(plan, inputs, gpu)["sums"]
    return (result if is_final else result.sum(left)).reshape(operand.shape)


def _slice_bytes(row_bytes: int) -> int:
    """Two pairs of buffers with slices of 256 bytes just fit 99 KB."""
    return 256 if row_bytes > 128 else math.ceil(row_bytes / 32) * 32
