"""Takes the gradient of a bias from the dS that attention/sm90/backward_fused.cu computes anyway.

Storing dS spares another kernel from recomputing the scores.
"""

import itertools
import math

import jax
import jax.numpy as jnp

from jaxattn._backends.common import score_options
from jaxattn._backends.common.batch import aligned_size
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.sm90 import chunks
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer, TensorMap

NAME = "stored_ds"
_ZERO = EntryPoint("attention/sm90/zero_skipped_ds.cu")
_WARPS = 4
_SCRATCH_BYTES = 1 << 30
"""The most scratch memory for dS, where sequences or heads share the bias and dS must be summed over them."""


def can_be_stored(g: FlashGeometry) -> bool:
    return _gives_bias_gradient(g) and (_bias_is_unshared(g) or _bytes(g, g.batch, g.kv_heads) <= _SCRATCH_BYTES)


def chunk_size(g: FlashGeometry) -> chunks.Size | None:
    """If only its size keeps dS from being stored, returns the best chunk of the call whose dS can be."""
    if not _gives_bias_gradient(g) or can_be_stored(g) or any(name.endswith("_indices") for name in g.inputs):
        return None
    bias_batch, bias_heads = g.inputs["bias"].shape[:2]

    def addends(size: chunks.Size) -> int:
        """How many elements of a chunk's dS sum into each of dBias. The more, the fewer chunks must add to it."""
        return (size.batch if bias_batch == 1 else 1) * (size.kv_heads * g.heads_per_kv if bias_heads == 1 else 1)

    # Smaller chunks might not fill the GPU.
    pairs = itertools.product(_divisors(g.batch), _divisors(g.kv_heads))
    sizes = [chunks.Size(*pair) for pair in pairs if _SCRATCH_BYTES / 4 <= _bytes(g, *pair) <= _SCRATCH_BYTES]
    best = max(sizes, key=lambda size: (addends(size), size.batch * size.kv_heads), default=None)
    return best if best and addends(best) > 1 else None


def _divisors(n: int) -> list[int]:
    return sorted({x for d in range(1, math.isqrt(n) + 1) if n % d == 0 for x in (d, n // d)})


def _row_length(g: FlashGeometry) -> int:
    """The rows are padded, because TMA's must start at multiples of 16 bytes."""
    return aligned_size(g.kv_len, g.dtype)


def _bytes(g: FlashGeometry, batch: int, kv_heads: int) -> int:
    return 2 * batch * kv_heads * g.heads_per_kv * g.q_len * _row_length(g)


def _bias_is_unshared(g: FlashGeometry) -> bool:
    return g.inputs["bias"].shape[:2] == (g.batch, g.heads)


def _gives_bias_gradient(g: FlashGeometry) -> bool:
    """Whether the kernel's dS, summed over the axes that share the bias, would be the gradient of the bias."""
    bias = g.inputs["bias"]
    return (
        not g.options.has_slope  # With a slope, the kernel's dS is with respect to the raw score.
        and bias.shape[2:] == (g.q_len, g.kv_len)
        # Small elements of dS underflow in float16, which must not show in their sum or in a wider dtype.
        and (g.dtype == jnp.bfloat16 or (_bias_is_unshared(g) and bias.dtype == g.dtype))
    )


def scratch(g: FlashGeometry) -> dict[str, jax.ShapeDtypeStruct]:
    return {NAME: jax.ShapeDtypeStruct((g.batch, g.heads, g.q_len, _row_length(g)), g.dtype)}


def store_map(g: FlashGeometry) -> TensorMap:
    sizes = (_row_length(g), g.q_len, g.heads, g.batch)
    strides = tuple(2 * math.prod(sizes[:axis]) for axis in (1, 2, 3))
    return TensorMap(NAME, 2, sizes, strides, (sm90.PANEL_COLUMNS, sm90.WARP_ROWS, 1, 1))


def zero_unvisited(block_lists: BlockLists) -> Launch:
    """The launch that zeroes dS in the blocks that the kernel skips. It must follow the block lists' pre-pass."""
    g = block_lists.geometry
    warps = g.batch * g.heads * math.ceil(g.q_len / block_lists.block_q) * math.ceil(g.kv_len / block_lists.block_kv)
    params = {
        "d_scores": Pointer(NAME),
        "kinds": block_lists.kind_params(),
        "warps": warps,
        **{name: getattr(g, name) for name in ("heads", "q_len")},
        "kv_len": _row_length(g),
        **{name: getattr(block_lists, name) for name in ("heads_per_list", "block_q", "block_kv")},
    }
    constants = {**dict.fromkeys(score_options.mask_constants(g.problem, g.inputs), False), "HAS_BLOCK_MASK": True}
    return _ZERO.launch(constants, params, blocks=math.ceil(warps / _WARPS), threads=32 * _WARPS)
