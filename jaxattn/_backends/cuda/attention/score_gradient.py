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
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Arrays

KERNEL = EntryPoint("attention/score_gradient.cu")
_CTAS_PER_SM = 4
"""The addends of a sum are split over more CTAs until each SM gets about this many."""


_K_STEP_BYTES = 32


@dataclasses.dataclass(frozen=True)
class _Tiles:
    block_q: int = 128
    block_kv: int = 64
    warp_rows: int = 32
    warp_columns: int = 32
    blocks_per_sm: int = 1
    slice_bytes: int = 128

    @property
    def threads(self) -> int:
        return 32 * self.block_q // self.warp_rows * self.block_kv // self.warp_columns


def _tiles(g: FlashGeometry, gpu: Gpu) -> _Tiles:
    return _Tiles()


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
    g, arrays = packed_bias.added(g, arrays)
    t, (batch, heads, rows, columns) = _tiles(g, gpu), operand.shape
    q_blocks, kv_blocks = math.ceil(g.q_len / t.block_q), math.ceil(g.kv_len / t.block_kv)
    axes = {
        "batch": _Axis(batch, g.batch // batch),
        "heads": _Axis(heads, g.heads // heads),
        "q_blocks": _Axis(q_blocks, 1) if rows > 1 else _Axis(1, q_blocks),
        "kv_blocks": _Axis(kv_blocks, 1) if columns > 1 else _Axis(1, kv_blocks),
    }
    tiles, addends = math.prod(x.kept for x in axes.values()), math.prod(x.summed for x in axes.values())
    if max(tiles, addends) >= 2**31:
        raise ValueError(f"{g.problem.op}: the gradient of a bias or scale takes fewer than 2^31 blocks of scores.")
    splits = max(1, min(addends, _CTAS_PER_SM * t.blocks_per_sm * gpu.sm_count // tiles))
    matrix = (rows if rows > 1 else min(g.q_len, t.block_q), columns if columns > 1 else min(g.kv_len, t.block_kv))
    is_final = splits == 1 and matrix == (rows, columns)
    sums = jax.ShapeDtypeStruct((splits, batch, heads, *matrix), operand.dtype if is_final else np.float32)

    block_lists = BlockLists(g, t.block_q, t.block_kv, has_lists=False)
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
        "kv_heads": g.kv_heads,
        "heads_per_kv": g.heads_per_kv,
    }
    slices = math.ceil(max(g.head_dim, g.value_dim) * g.dtype.itemsize / t.slice_bytes)
    step = _K_STEP_BYTES // g.dtype.itemsize
    widths = [math.ceil(dim / slices / step) * step for dim in (g.head_dim, g.value_dim)]
    constants = {
        **g.constants(),
        "TRUE_FLOAT32": g.is_true_float32,
        "HEAD_SLICE": widths[0],
        "VALUE_SLICE": widths[1],
        "SLICES": slices,
        "WARP_ROWS": t.warp_rows,
        "WARP_COLUMNS": t.warp_columns,
        "BLOCKS_PER_SM": t.blocks_per_sm,
        "BLOCK_Q": t.block_q,
        "BLOCK_KV": t.block_kv,
        "IS_SCALE_GRADIENT": is_scale,
        "Sum": np.dtype(sums.dtype),
    }
    shared_bytes = 2 * sum(tile_bytes(t.block_q + t.block_kv, width, g.dtype) for width in widths)
    launch = KERNEL.launch(constants, params, blocks=splits * tiles, threads=t.threads, shared_bytes=shared_bytes)
    plan = Plan("flash_backward", inputs, {"sums": sums, **block_lists.scratch()}, [*block_lists.steps(), launch])
    unsummed = [0, *(axis for axis, size in ((3, rows), (4, columns)) if size == 1)]
    result = handler.run(plan, inputs, gpu)["sums"]
    return (result if is_final else result.sum(unsummed)).reshape(operand.shape)
