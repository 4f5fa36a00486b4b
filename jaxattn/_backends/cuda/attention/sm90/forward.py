"""Plans attention/sm90/forward.cu."""

import math

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.sm90 import rotary, tiles
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer, Zero

KERNEL = EntryPoint("attention/sm90/forward.cu")
_L2_GROUP_BYTES = 16 << 20
"""The most bytes of K and V that should be in use at once. An H100's L2 is two halves of 25 MB."""
_STEP_TIMES = {192: 1.0, 128: 0.82}
"""The relative time of a step, by the rows of a tile, at head dim 64 on an H100."""


def plan(g: FlashGeometry, gpu: Gpu) -> Plan:
    t = tiles.forward_tiles(g)
    rows = _tile_rows(g, t, gpu)
    block_lists = BlockLists(g, rows, t.block_kv, packs_mask=True)
    outputs = g.results() | block_lists.scratch()
    schedule = _schedule(g, rows)
    # Tiles stay aligned with the key blocks where they can, or each would have two on the diagonal. Options that read
    # arrays by the query's row cannot have the first tile start before row 0.
    alignment = rows if g.options.has_prepass else math.gcd(rows, t.block_kv)
    params = {
        "query": sm90.panel_map("query", g.inputs["query"], rows),
        "key": tiles.load_map(g, "key", t.block_kv),
        "query_pe": sm90.panel_map("query_pe", g.inputs["query_pe"], rows) if "query_pe" in g.inputs else None,
        "key_pe": rotary.load_map(g, "key", t.block_kv),
        "value": tiles.load_map(g, "value", t.block_kv),
        "out": sm90.panel_map("out", outputs["out"], sm90.WARP_ROWS),
        "lse": Pointer("lse"),
        "lse_lo": Pointer("lse_lo") if "lse_lo" in outputs else None,
        "tile_counter": Pointer("tile_counter") if g.tile_work_varies else None,
        "scores": g.options.params(),
        "block_lists": block_lists.params(),
        "schedule": schedule.params(),
        "heads_per_kv": g.heads_per_kv,
        "q_end": math.ceil(g.q_len / alignment) * alignment,
        "packed_mask": block_lists.packed_mask.params(),
        "warpgroups": rows // sm90.WARPGROUP_ROWS,
        "bias": sm90.matrix_map("bias", g.inputs["bias"]) if t.stages_bias else None,
    }
    launch = KERNEL.launch(
        {**g.constants(), **block_lists.packed_mask.constants(), **rotary.constants(g), **t.constants()},
        params,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=sm90.WARPGROUP_THREADS * (1 + t.block_q // sm90.WARPGROUP_ROWS),
        shared_bytes=gpu.shared_bytes,
    )
    if not g.tile_work_varies:
        return Plan("flash_forward", g.inputs, outputs, [launch])
    outputs["tile_counter"] = jax.ShapeDtypeStruct((1,), np.uint32)
    return Plan("flash_forward", g.inputs, outputs, [Zero("tile_counter"), *block_lists.steps(), launch])


def _tile_rows(g: FlashGeometry, t: tiles.ForwardTiles, gpu: Gpu) -> int:
    """Chooses the queries per tile.

    Three warpgroups have the best throughput, but two waste less of a short sequence or of the last wave.
    """

    def time(rows: int) -> float:
        waves = g.batch * g.heads * math.ceil(g.q_len / rows) / gpu.sm_count
        return (max(waves, 1) if g.tile_work_varies else math.ceil(waves)) * _STEP_TIMES[rows]

    return min((rows for rows in _STEP_TIMES if rows <= t.block_q), key=time)


def _schedule(g: FlashGeometry, rows: int) -> TileSchedule:
    tiles_per_head = math.ceil(g.q_len / rows)
    kv_heads_that_fit = max(1, _L2_GROUP_BYTES // (2 * g.kv_len * (g.head_dim + g.value_dim)))
    if g.options.shares_bias_across_batch:
        return TileSchedule(g.batch, g.heads, tiles_per_head, min(kv_heads_that_fit, g.batch), across_batch=True)
    # Equal tiles have nothing to gain from being sorted by length.
    return TileSchedule(
        g.batch, g.heads, tiles_per_head, kv_heads_that_fit * g.heads_per_kv if g.tile_work_varies else 1
    )
