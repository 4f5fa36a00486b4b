"""Takes the gradient of a bias from the dS that a backward kernel computes anyway, and that XLA then sums.

Storing dS spares another kernel from recomputing the scores. Hopper's fused kernel and the portable dQ kernel can.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxattn._backends.common import score_options
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.attention import chunks, flash, score_gradient
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer
from jaxattn._problems import Arrays, Call

Planner = Callable[[FlashGeometry, Gpu, bool], Plan]
"""Its last argument says whether the plan stores dS."""

NAME = "stored_ds"
_ZERO = EntryPoint("attention/zero_skipped_ds.cu")
_WARPS = 4
_CHUNK_BYTES = 16
_SCRATCH_BYTES = 1 << 30
"""The most scratch memory for dS, where sequences or heads share the bias and dS must be summed over them."""


def run(planner: Planner, bias_layouts: Sequence[str], call: Call, arrays: Arrays, target: Target) -> Arrays:
    """Runs a backward pass, and has it store dS where that is the quickest way to the gradient of a bias."""

    def run_whole(g: FlashGeometry, inputs: Arrays, gpu: Gpu, stores_ds: bool) -> Arrays:
        outputs = flash.run_plan(lambda g, gpu: planner(g, gpu, stores_ds), g, inputs, gpu, bias_layouts)
        if stores_ds:
            outputs["d_bias"] = score_gradient.bias_gradient_from_ds(outputs[NAME], inputs["bias"])
        return outputs

    def execute(g: FlashGeometry, inputs: Arrays, gpu: Gpu) -> Arrays:
        is_wanted = "d_bias" in call.outputs and _gives_bias_gradient(g)
        if is_wanted and not _fits(g) and (size := _chunk_size(g)):
            return chunks.run(g, inputs, size, lambda g, inputs: run_whole(g, inputs, gpu, stores_ds=True))
        return run_whole(g, inputs, gpu, stores_ds=is_wanted and _fits(g))

    return flash.run(call, arrays, target, execute)


def scratch(g: FlashGeometry, key_multiple: int) -> jax.ShapeDtypeStruct:
    """The array for dS. Its rows are padded to the multiple that the kernel needs, of 16 bytes or more."""
    keys = math.ceil(g.kv_len / key_multiple) * key_multiple
    return jax.ShapeDtypeStruct((g.batch, g.heads, g.q_len, keys), g.dtype)


def zero_unvisited(block_lists: BlockLists, ds: jax.ShapeDtypeStruct) -> Launch:
    """The launch that zeroes dS in the blocks that the kernel skips. It must follow the block lists' pre-pass."""
    g = block_lists.geometry
    warps = g.batch * g.heads * math.ceil(g.q_len / block_lists.block_q) * math.ceil(g.kv_len / block_lists.block_kv)
    params = {
        "d_scores": Pointer(NAME),
        "kinds": block_lists.kind_params(),
        "warps": warps,
        **{name: getattr(g, name) for name in ("heads", "q_len")},
        **{name: getattr(block_lists, name) for name in ("heads_per_list", "block_q")},
        "row_chunks": ds.shape[-1] * g.dtype.itemsize // _CHUNK_BYTES,
        "block_chunks": block_lists.block_kv * g.dtype.itemsize // _CHUNK_BYTES,
    }
    constants = {**dict.fromkeys(score_options.mask_constants(g.problem, g.inputs), False), "HAS_PREPASS": True}
    return _ZERO.launch(constants, params, blocks=math.ceil(warps / _WARPS), threads=32 * _WARPS)


def _fits(g: FlashGeometry) -> bool:
    return _bias_is_unshared(g) or _bytes(g, g.batch, g.kv_heads) <= _SCRATCH_BYTES


def _chunk_size(g: FlashGeometry) -> chunks.Size | None:
    """Returns the best chunk of the call whose dS fits, if there is one."""
    if any(name.endswith("_indices") for name in g.inputs):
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


def _bytes(g: FlashGeometry, batch: int, kv_heads: int) -> int:
    return batch * kv_heads * g.heads_per_kv * g.q_len * g.kv_len * g.dtype.itemsize


def _bias_is_unshared(g: FlashGeometry) -> bool:
    return g.inputs["bias"].shape[:2] == (g.batch, g.heads)


def _gives_bias_gradient(g: FlashGeometry) -> bool:
    """Whether the kernel's dS, summed over the axes that share the bias, would be the gradient of the bias."""
    bias = g.inputs["bias"]
    return (
        not g.options.has_slope  # With a slope, the kernel's dS is with respect to the raw score.
        and bias.shape[2:] == (g.q_len, g.kv_len)
        # Small elements of dS underflow in float16, which must not show in their sum or in a wider dtype.
        and (g.dtype != jnp.float16 or (_bias_is_unshared(g) and bias.dtype == g.dtype))
    )
