"""Plans attention/score_gradient.cu: the gradients of a bias and of a traced scale, for both families."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention import packed_bias
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.sm80.tiles import tile_bytes
from jaxattn._backends.cuda.attention.tile_scheduler import split_count
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Arrays

KERNEL = EntryPoint("attention/score_gradient.cu")
_BLOCK_Q, _BLOCK_KV = 128, 64
_MAX_SLICE_BYTES = 128
"""The most bytes of a row that are loaded at a time. Two stages of such slices just fit 99 KB."""
_K_STEP_BYTES = 32
_SETUP_ADDENDS = 3
"""What it costs to start a CTA and to store and add up its sums, as a number of addends."""


@dataclasses.dataclass(frozen=True)
class _Axis:
    """An axis of the scores: the result has `kept` indices along it, and each is a sum over `summed`."""

    kept: int
    summed: int


def bias_gradient(g: FlashGeometry, arrays: Arrays, gpu: Gpu) -> jax.Array:
    """Computes dBias in the bias's shape. `arrays` are the inputs of the backward pass and its `deltas`."""
    bias = arrays["bias"]
    return _run(g, with_batch_order(arrays), gpu, jax.ShapeDtypeStruct(bias.shape, bias.dtype), is_scale=False)


def with_batch_order(arrays: Arrays) -> Arrays:
    """Adds `batch_order`, which lists the sequences by the slice of the bias that they share, unless they are so."""
    if "bias_indices" not in arrays:
        return arrays
    return arrays | {"batch_order": jnp.argsort(arrays["bias_indices"], stable=True).astype(np.int32)}


def bias_gradient_from_ds(ds: jax.Array, bias: jax.Array) -> jax.Array:
    """Computes dBias from a stored dS, by summing over the heads and the batch where the bias has a size of 1."""
    shared = [axis for axis in (0, 1) if bias.shape[axis] == 1 < ds.shape[axis]]
    return (ds.sum(shared, np.float32, keepdims=True) if shared else ds)[..., : bias.shape[-1]]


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
    splits = split_count(tiles, addends, gpu.sm_count, _SETUP_ADDENDS)
    matrix = (rows if rows > 1 else min(g.q_len, _BLOCK_Q), columns if columns > 1 else min(g.kv_len, _BLOCK_KV))
    is_final = splits == 1 and matrix == (rows, columns)
    sums = jax.ShapeDtypeStruct((splits, batch, heads, *matrix), operand.dtype if is_final else np.float32)

    inputs = {name: x for name, x in arrays.items() if name not in ("out", "d_lse")}
    plan = packed_bias.planned(
        lambda g: _plan(g, axes, sums, is_scale), dataclasses.replace(g, inputs=inputs), [packed_bias.BY_QUERY]
    )
    unsummed = [0, *(axis for axis, size in ((3, rows), (4, columns)) if size == 1)]
    result = handler.run(plan, inputs, gpu)["sums"]
    return (result if is_final else result.sum(unsummed)).reshape(operand.shape)


def _plan(g: FlashGeometry, axes: dict[str, _Axis], sums: jax.ShapeDtypeStruct, is_scale: bool) -> Plan:
    splits, _, _, rows, columns = sums.shape
    block_lists = BlockLists(g, _BLOCK_Q, _BLOCK_KV, has_lists=False)
    params = {
        **{name: Pointer(name) for name in ("query", "key", "value", "d_out", "lse", "deltas", "sums")},
        **{name: g.optional(name) for name in ("lse_lo", "batch_order")},
        **{name: dataclasses.asdict(axis) for name, axis in axes.items()},
        "scores": g.options.params(),
        "kinds": block_lists.kind_params(),
        "splits": splits,
        "rows": rows,
        "columns": columns,
        "kv_heads": g.kv_heads,
        "heads_per_kv": g.heads_per_kv,
    }
    slices = math.ceil(max(g.head_dim, g.value_dim) * g.dtype.itemsize / _MAX_SLICE_BYTES)
    step = _K_STEP_BYTES // g.dtype.itemsize
    widths = [math.ceil(dim / slices / step) * step for dim in (g.head_dim, g.value_dim)]
    constants = {
        **g.constants(),
        "TRUE_FLOAT32": g.is_true_float32,
        "HEAD_SLICE": widths[0],
        "VALUE_SLICE": widths[1],
        "SLICES": slices,
        "BLOCK_Q": _BLOCK_Q,
        "BLOCK_KV": _BLOCK_KV,
        "IS_SCALE_GRADIENT": is_scale,
        "Sum": np.dtype(sums.dtype),
    }
    shared_bytes = 2 * sum(tile_bytes(_BLOCK_Q + _BLOCK_KV, width, g.dtype) for width in widths)
    ctas = splits * math.prod(axis.kept for axis in axes.values())
    launch = KERNEL.launch(constants, params, blocks=ctas, threads=2 * _BLOCK_Q, shared_bytes=shared_bytes)
    return Plan("flash_backward", g.inputs, {"sums": sums, **block_lists.scratch()}, [*block_lists.steps(), launch])
