"""Plans sm90/forward.cu."""

import math

import jax
import numpy as np

from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.cuda.flash import Geometry
from jaxattn._backends.cuda.schedule import Schedule
from jaxattn._backends.cuda.sm90 import tiles
from jaxattn._backends.target import Gpu
from jaxattn._plan import Plan, Pointer, Zero

_FORWARD = EntryPoint("sm90/forward.cu", "jaxattn_sm90_forward")
# Of keys and values that are in use at once. An H100's L2 is two halves of 25 MB.
_SECTION_BYTES = 16 << 20


def plan_forward(g: Geometry, gpu: Gpu) -> Plan:
    t = tiles.forward_tiles(g.head_dim, g.value_dim)
    outputs = g.results()
    # Equal tiles have nothing to gain from being sorted by length.
    kv_heads_per_section = max(1, _SECTION_BYTES // (2 * g.kv_len * (g.head_dim + g.value_dim)))
    heads_per_section = kv_heads_per_section * g.heads_per_kv if g.has_edges else 1
    schedule = Schedule(g.batch, g.heads, math.ceil(g.q_len / t.block_q), heads_per_section)
    # Tiles stay aligned with the key blocks where they can, or each would have two on the diagonal.
    alignment = math.gcd(t.block_q, t.block_kv)
    params = {
        "query": tiles.panel_map("query", g.inputs["query"], t.block_q),
        "key": tiles.panel_map("key", g.inputs["key"], t.block_kv),
        "value": tiles.panel_map("value", g.inputs["value"], t.block_kv),
        "out": tiles.panel_map("out", outputs["out"], tiles.WARP_ROWS),
        "lse": Pointer("lse"),
        "claimed": Pointer("claimed") if g.has_edges else None,
        "mask": g.mask_params(),
        "schedule": schedule.params(),
        "heads_per_kv": g.heads_per_kv,
        "q_end": math.ceil(g.q_len / alignment) * alignment,
        "scale_log2": g.scale_log2,
    }
    launch = _FORWARD.launch(
        {**g.constants(), **t.constants()},
        params,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=tiles.WARPGROUP_THREADS * (1 + t.block_q // tiles.WARPGROUP_ROWS),
        shared_bytes=gpu.shared_bytes,
    )
    if not g.has_edges:
        return Plan("flash_forward", g.inputs, outputs, [launch])
    outputs["claimed"] = jax.ShapeDtypeStruct((1,), np.uint32)
    return Plan("flash_forward", g.inputs, outputs, [Zero("claimed"), launch])
