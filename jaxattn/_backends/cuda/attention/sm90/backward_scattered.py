"""Plans a second backward pass beside the fused kernel, for a mask whose blocks turn out to be scattered.

The fused kernel's key tiles add to dQ in turn, which costs nothing under a band, a triangle or documents. With blocks
at random they wait for 40% of the time, and with a few global tokens for most of it. Two kernels that own dK and dV,
and dQ, then win although they run seven GEMMs for five. Only the device knows the mask, so it chooses; see
attention/sm90/choose_backward.cu.
"""

import dataclasses

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import backward, backward_split, tiles, zero_skipped
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer, Zero
from jaxattn._problems import Shapes

DKV = EntryPoint("attention/sm90/backward_dkv_small_head.cu")
_CHOOSE = EntryPoint("attention/sm90/choose_backward.cu")

LEAST_KEYS, LEAST_PAIRS = 4096, 2**30
"""Fewer keys have too few tiles to wait long. With fewer pairs of a query and a key, the further launches would cost a
band more than 4%."""
COUNTERS = 2
_CHOOSE_WARPS = 32


def may_pay(g: FlashGeometry) -> bool:
    """Whether to plan both passes. A bias or a dense mask rules that out: its pre-pass is too long to repeat."""
    may_scatter = "block_mask" in g.inputs or g.problem.mask_mod is not None
    has_matrix = "bias" in g.inputs or ("mask" in g.inputs and not g.options.mask_is_per_key)
    is_large = g.kv_len >= LEAST_KEYS and g.batch * g.heads * g.q_len * g.kv_len >= LEAST_PAIRS
    return may_scatter and is_large and not has_matrix


def around(
    fused: backward.Pass, g: FlashGeometry, gpu: Gpu, split: GqaSplit, first_counter: int
) -> tuple[Shapes, list[Zero | Launch]]:
    """Returns the further scratch, and the steps that replace the fused kernel's launch.

    They share its block lists, and take COUNTERS tile counters from `first_counter` on.
    """
    key_lists, fused_launch = fused
    counters = {"fused_counter": 0, "dkv_counter": first_counter, "dq_counter": first_counter + 1}
    t = tiles.small_head_dkv_tiles(key_lists.block_q)
    _, dkv = backward_split.dkv_pass(DKV, g, gpu, t, split, {"tile_counter": counters["dkv_counter"]})
    query_lists, dq = backward_split.dq_pass(g, gpu, counters["dq_counter"])
    query_lists = dataclasses.replace(query_lists, cancelled=Pointer("keeps_fused"))
    steps = [*query_lists.steps(), *zero_skipped.zero(query_lists, backward.query_gradients(g, split))]
    scratch = query_lists.scratch() | {"keeps_fused": jax.ShapeDtypeStruct((1,), np.uint32)}
    return scratch, [_choose(key_lists, gpu, counters), *steps, fused_launch, dkv, dq]


def _choose(key_lists: BlockLists, gpu: Gpu, counters: dict[str, int]) -> Launch:
    lists = key_lists.params()
    matrices, tile_count = key_lists.scratch()[lists["lists"].buffer].shape[:2]
    params = {
        "lists": lists["lists"],
        "list_count": matrices * tile_count,
        "tiles": tile_count,
        "list_stride": lists["tile_stride"],
        "concurrent_tiles": min(tile_count, gpu.sm_count),
        "upward": key_lists.turns < 0,
        "counters": Pointer("counters"),
        "keeps_fused": Pointer("keeps_fused"),
        **counters,
    }
    return _CHOOSE.launch({}, params, blocks=1, threads=32 * _CHOOSE_WARPS, shared_bytes=4 * _CHOOSE_WARPS)
