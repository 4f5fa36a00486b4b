"""Plans attention/sm90_large_head/forward.cu."""

import math

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.sm90 import tiles
from jaxattn._backends.cuda.attention.sm90_large_head.roles import BLOCK, THREADS, Roles
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer, Zero

KERNEL = EntryPoint("attention/sm90_large_head/forward.cu")
_L2_GROUP_BYTES = 16 << 20  # The tiles that run together read at most this much of K and V.


def plan(g: FlashGeometry, gpu: Gpu) -> Plan:
    roles = Roles.of(g.head_dim, g.value_dim, gpu, spare_registers=_spare_registers(g))
    block_lists = BlockLists(g, BLOCK, BLOCK)
    outputs = g.results() | block_lists.scratch() | {"claimed": jax.ShapeDtypeStruct((1,), np.uint32)}
    kv_heads_per_l2_group = max(1, _L2_GROUP_BYTES // (2 * g.kv_len * (g.head_dim + g.value_dim)))
    schedule = TileSchedule(g.batch, g.heads, math.ceil(g.q_len / BLOCK), kv_heads_per_l2_group * g.heads_per_kv)
    params = {
        "query": sm90.panel_map("query", g.inputs["query"], BLOCK),
        "key": tiles.load_map(g, "key", BLOCK),
        "value": tiles.load_map(g, "value", BLOCK),
        "out": sm90.panel_map("out", outputs["out"], sm90.WARP_ROWS),
        "lse": Pointer("lse"),
        "lse_lo": Pointer("lse_lo") if "lse_lo" in outputs else None,
        "claimed": Pointer("claimed"),
        "scores": g.options.params(),
        "block_lists": block_lists.params(),
        "schedule": schedule.params(),
        "heads_per_kv": g.heads_per_kv,
    }
    launch = KERNEL.launch(
        {**g.constants(), **roles.constants()},
        params,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=THREADS,
        shared_bytes=gpu.shared_bytes,
    )
    return Plan("flash_forward", g.inputs, outputs, [Zero("claimed"), *block_lists.steps(), launch])


def _spare_registers(g: FlashGeometry) -> int:
    """Returns the QK warpgroup's spare registers. Three slots leave room for 16 at head dim 512, and for none above."""
    if g.options.has_prepass or g.options.has_unbounded_scores or g.problem.dropout_rate:
        return 16
    return 8 if g.head_dim <= 512 else 0  # They let a plain softmax run 4% faster (H100, 8192 tokens).
