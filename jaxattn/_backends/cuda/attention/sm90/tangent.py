"""Plans attention/sm90/tangent.cu."""

import dataclasses
import math

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention import tangent
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.sm90.tiles import load_map
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, TensorMap, Zero
from jaxattn._problems import derivative

KERNEL = EntryPoint("attention/sm90/tangent.cu")
_BLOCK_Q = 2 * sm90.WARPGROUP_ROWS
_PANEL_ROW_BYTES, _HEADER_BYTES = 128, 1024
_L2_GROUP_BYTES = 16 << 20
"""The most bytes of keys, values and their tangents that should be in use at once."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles(sm90.Config):
    block_kv: int
    key_stages: int
    value_stages: int


_TILES = [
    Tiles(block_kv=block_kv, key_stages=key_stages, value_stages=value_stages)
    for block_kv, key_stages, value_stages in ((96, 3, 3), (64, 3, 3), (64, 2, 2), (32, 2, 2), (32, 1, 2), (32, 1, 1))
]
"""The order is fastest first, as measured on an H100."""


def plan(g: FlashGeometry, gpu: Gpu) -> Plan:
    tiles = _choose(g, gpu)
    block_lists = BlockLists(g, _BLOCK_Q, tiles.block_kv, packs_mask=True)
    outputs = tangent.results(g) | block_lists.scratch()
    schedule = _schedule(g)
    steps: list[Zero | Launch] = []
    if g.tile_work_varies:
        outputs["tile_counter"] = jax.ShapeDtypeStruct((1,), np.uint32)
        steps = [Zero("tile_counter"), *block_lists.steps()]
    params = {
        "query": _dual_map(g, "query", _BLOCK_Q),
        **{name: _dual_map(g, name, tiles.block_kv) for name in ("key", "value")},
        "out": sm90.panel_map("out", g.inputs["out"], _BLOCK_Q),
        "d_out": sm90.panel_map("d_out", outputs["d_out"], sm90.WARP_ROWS),
        "tangents": tangent.params(g),
        "tile_counter": Pointer("tile_counter") if g.tile_work_varies else None,
        "scores": g.options.params(),
        "block_lists": block_lists.params(),
        "schedule": schedule.params(),
        "heads_per_kv": g.heads_per_kv,
        "packed_mask": block_lists.packed_mask.params(),
    }
    launch = KERNEL.launch(
        {**g.constants(), **block_lists.packed_mask.constants(), **tangent.constants(g), **tiles.constants()},
        params,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=3 * sm90.WARPGROUP_THREADS,
        shared_bytes=gpu.shared_bytes,
    )
    return Plan("flash_tangent", g.inputs, outputs, [*steps, launch])


def _dual_map(g: FlashGeometry, name: str, rows: int) -> dict[str, TensorMap | None]:
    """The fields of `DualMap`."""
    moves = derivative(name) in g.inputs
    return {"primal": load_map(g, name, rows), "tangent": load_map(g, derivative(name), rows) if moves else None}


def _choose(g: FlashGeometry, gpu: Gpu) -> Tiles:
    """Returns the first tiles that fit both the registers and the shared memory."""
    q_panels, key_panels, value_panels = (
        tangent.copies(g, name) * sm90.panels(g.inputs[name].shape[-1]) for name in ("query", "key", "value")
    )
    # The queries and one panel to stage the result leave this many rows of a panel.
    rows = (gpu.shared_bytes - _HEADER_BYTES) // _PANEL_ROW_BYTES - (q_panels + 1) * _BLOCK_Q
    if g.value_dim <= sm90.PANEL_COLUMNS and g.options.is_plain_softmax and not g.options.has_prepass:
        most_keys = 96
    else:  # With 64 keys, 96 registers are left for the result and for a block of the bias and of its tangent.
        bias_bytes = tangent.copies(g, "bias") * g.options.bias_bytes
        most_keys = 64 if g.value_dim // 2 + 8 * bias_bytes <= 96 else 32
    return next(
        t
        for t in _TILES
        if t.block_kv <= most_keys and t.block_kv * (t.key_stages * key_panels + t.value_stages * value_panels) <= rows
    )


def _schedule(g: FlashGeometry) -> TileSchedule:
    tiles_per_head = math.ceil(g.q_len / _BLOCK_Q)
    kv_heads = max(_L2_GROUP_BYTES // (4 * g.kv_len * (g.head_dim + g.value_dim)), 1)
    if g.options.shares_bias_across_batch:
        return TileSchedule(g.batch, g.heads, tiles_per_head, min(kv_heads, g.batch), across_batch=True)
    return TileSchedule(g.batch, g.heads, tiles_per_head, kv_heads * g.heads_per_kv if g.tile_work_varies else 1)
