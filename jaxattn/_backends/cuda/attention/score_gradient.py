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
_CTAS_PER_SM = 4
"""The addends of a sum are split over more CTAs until each SM gets about this many."""


@dataclasses.dataclass(frozen=True)
class _Axis:
    """An axis of the scores: the result has `kept` indices along it, and each is a sum over `summed`."""

    kept: int
    summed: int


def bias_gradient(g: FlashGeometry, arrays: Arrays, gpu: Gpu) -> jax.Array:
    """Computes dBias in the bias's shape. `arrays` are the inputs of the backward pass and its `deltas`."""
    bias = arrays["bias"]
    if "bias_indices" in arrays:  # Sorting brings together the sequences that share a slice of the bias.
        arrays = arrays | {"batch_order": jnp.argsort(arrays["bias_indices"], stable=True).astype(np.int32)}
    return _run(g, arrays, gpu, jax.ShapeDtypeStruct(bias.shape, bias.dtype), is_scale=False)


def bias_gradient_from_ds(ds: jax.Array, bias: jax.Array) -> jax.Array:
    """Computes dBias from a stored dS, by summing over the heads and the batch where the bias has a size of 1."""
    shared = [axis for axis in (0, 1) if bias.shape[axis] == 1 < ds.shape[axis]]
    return ds.sum(shared, np.float32, keepdims=True) if shared else ds


def scale_gradient(g: FlashGeometry, arrays: Arrays, gpu: Gpu) -> jax.Array:
    """Computes dScale, with one value for each sequence. `arrays` are as for `bias_gradient`."""
    return _run(g, arrays, gpu, jax.ShapeDtypeStruct((g.batch, 1, 1, 1), np.float32), is_scale=True).reshape(-1)


def _run(g: FlashGeometry, arrays: Arrays, gpu: Gpu, operand: jax.ShapeDtypeStruct, is_scale: bool) -> jax.Array:
    """Runs the kernel for an operand `[batch, heads, rows, columns]`, and does the sums that it leaves."""
    batch, heads, rows, columns = operand.shape
    q_blocks, kv_blocks = math.ceil(g.q_len / _BLOCK_Q), math.ceil(g.kv_len / _BLOCK_KV)
    axes = {
        "batch": _Axis(batch, g.batch // batch),
        "heads": _Axis(heads, g.heads // heads),
        "q_blocks": _Axis(q_blocks, 1) if rows > 1 else _Axis(1, q_blocks),
        "kv_blocks": _Axis(kv_blocks, 1) if columns > 1 else _Axis(1, kv_blocks),
    }
    tiles, addends = math.prod(x.kept for x in axes.values()), math.prod(x.summed for x in axes.values())
    if max(tiles, addends) >= 2**31:
        raise ValueError(f"{g.problem.op}: the gradient of a bias or scale takes fewer than 2^31 blocks of scores.")
    splits = max(1, min(addends, _CTAS_PER_SM * gpu.sm_count // tiles))
    matrix = (rows if rows > 1 else min(g.q_len, _BLOCK_Q), columns if columns > 1 else min(g.kv_len, _BLOCK_KV))
    is_final = splits == 1 and matrix == (rows, columns)
    sums = jax.ShapeDtypeStruct((splits, batch, heads, *matrix), operand.dtype if is_final else np.float32)

    block_lists = BlockLists(g, _BLOCK_Q, _BLOCK_KV, has_lists=False)
    inputs = {name: x for name, x in arrays.items() if name not in ("out", "d_lse")}
    params = {
        **{name: Pointer(name) for name in ("query", "key", "value", "d_out", "lse", "deltas", "sums")},
        **{name: Pointer(name) if name in inputs else None for name in ("lse_lo", "batch_order")},
        **{name: dataclasses.asdict(axis) for name, axis in axes.items()},
        "scores": g.options.params(),
        "kinds": block_lists.kind_params(),
        "splits": splits,
        "rows": matrix[0],
        "columns": matrix[1],
        "heads_per_kv": g.heads_per_kv,
    }
    slices = [_slice_bytes(dim * g.dtype.itemsize) for dim in (g.head_dim, g.value_dim)]
    constants = {
        **g.constants(),
        "TRUE_FLOAT32": g.is_true_float32,
        "HEAD_SLICE": slices[0] // g.dtype.itemsize,
        "VALUE_SLICE": slices[1] // g.dtype.itemsize,
        "BLOCK_Q": _BLOCK_Q,
        "BLOCK_KV": _BLOCK_KV,
        "IS_SCALE_GRADIENT": is_scale,
        "Sum": np.dtype(sums.dtype),
    }
    shared_bytes = sum((_BLOCK_Q + _BLOCK_KV) * (size + 16 * (size < 128)) for size in slices)
    launch = _KERNEL.launch(constants, params, blocks=splits * tiles, threads=2 * _BLOCK_Q, shared_bytes=shared_bytes)
    plan = Plan("flash_backward", inputs, {"sums": sums, **block_lists.scratch()}, [*block_lists.steps(), launch])
    unsummed = [0, *(axis for axis, size in ((3, rows), (4, columns)) if size == 1)]
    result = handler.run(plan, inputs, gpu)["sums"]
    return (result if is_final else result.sum(unsummed)).reshape(operand.shape)


def _slice_bytes(row_bytes: int) -> int:
    """The bytes of a row that are loaded at a time. Two pairs of buffers with slices of 256 bytes just fit 99 KB."""
    return 256 if row_bytes > 128 else math.ceil(row_bytes / 32) * 32
