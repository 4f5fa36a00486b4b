"""Plans sm90/forward.cu."""

import math

import jax
import numpy as np

from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.cuda.routes import Routes
from jaxattn._backends.cuda.schedule import Schedule
from jaxattn._backends.cuda.sm90 import rotary, tiles
from jaxattn._backends.target import Gpu
from jaxattn._plan import Plan, Pointer, Zero

_FORWARD = EntryPoint("sm90/forward.cu", "jaxattn_sm90_forward")
# Of keys and values that are in use at once. An H100's L2 is two halves of 25 MB.
_SECTION_BYTES = 16 << 20
_STEP_TIMES = {192: 1.0, 128: 0.82}
"""By the rows of a tile, at width 64 on an H100."""


def plan_forward(g: Geometry, gpu: Gpu) -> Plan:
    t = tiles.forward_tiles(g)
    routes = Routes(g, t.block_q, t.block_kv, packs_mask=True)
    outputs = g.results() | routes.scratch()
    rows = _tile_rows(g, t, gpu)
    schedule = _schedule(g, rows)
    # Tiles stay aligned with the key blocks where they can, or each would have two on the diagonal. Options that read
    # arrays by the query's row cannot have the first tile start before row 0.
    alignment = rows if g.scoring.has_pattern else math.gcd(rows, t.block_kv)
    params = {
        "query": tiles.panel_map("query", g.inputs["query"], rows),
        "key": tiles.load_map(g, "key", t.block_kv),
        "query_pe": tiles.panel_map("query_pe", g.inputs["query_pe"], rows) if "query_pe" in g.inputs else None,
        "key_pe": rotary.load_map(g, "key", t.block_kv),
        "value": tiles.load_map(g, "value", t.block_kv),
        "out": tiles.panel_map("out", outputs["out"], tiles.WARP_ROWS),
        "lse": Pointer("lse"),
        "lse_rest": Pointer("lse_rest") if "lse_rest" in outputs else None,
        "claimed": Pointer("claimed") if g.tiles_differ else None,
        "scores": g.scoring.params(),
        "routes": routes.params(),
        "schedule": schedule.params(),
        "heads_per_kv": g.heads_per_kv,
        "q_end": math.ceil(g.q_len / alignment) * alignment,
        "packed_mask": routes.packed_mask.params(),
        "warpgroups": rows // tiles.WARPGROUP_ROWS,
    }
    launch = _FORWARD.launch(
        {**g.constants(), **routes.packed_mask.constants(), **rotary.constants(g), **t.constants()},
        params,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=tiles.WARPGROUP_THREADS * (1 + t.block_q // tiles.WARPGROUP_ROWS),
        shared_bytes=gpu.shared_bytes,
    )
    if not g.tiles_differ:
        return Plan("flash_forward", g.inputs, outputs, [launch])
    outputs["claimed"] = jax.ShapeDtypeStruct((1,), np.uint32)
    return Plan("flash_forward", g.inputs, outputs, [Zero("claimed"), *routes.steps(), launch])


def _tile_rows(g: Geometry, t: tiles.ForwardTiles, gpu: Gpu) -> int:
    """Three warpgroups do the most work in a given time, but two waste less of a short sequence or of the last wave."""

    def time(rows: int) -> float:
        waves = g.batch * g.heads * math.ceil(g.q_len / rows) / gpu.sm_count
        return (max(waves, 1) if g.tiles_differ else math.ceil(waves)) * _STEP_TIMES[rows]

    return min((rows for rows in _STEP_TIMES if rows <= t.block_q), key=time)


def _schedule(g: Geometry, rows: int) -> Schedule:
    tiles_per_head = math.ceil(g.q_len / rows)
    kv_heads_that_fit = max(1, _SECTION_BYTES // (2 * g.kv_len * (g.head_dim + g.value_dim)))
    if g.scoring.shares_bias_across_batch:
        return Schedule(g.batch, g.heads, tiles_per_head, min(kv_heads_that_fit, g.batch), across_batch=True)
    # Equal tiles have nothing to gain from being sorted by length.
    return Schedule(g.batch, g.heads, tiles_per_head, kv_heads_that_fit * g.heads_per_kv if g.tiles_differ else 1)
