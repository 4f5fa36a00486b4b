"""Plans sm90/wide/forward.cu."""

import math

import jax
import numpy as np

from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.cuda.routes import Routes
from jaxattn._backends.cuda.schedule import Schedule
from jaxattn._backends.cuda.sm90 import tiles
from jaxattn._backends.cuda.sm90.wide.roles import BLOCK, THREADS, Roles
from jaxattn._backends.target import Gpu
from jaxattn._plan import Plan, Pointer, Zero

_FORWARD = EntryPoint("sm90/wide/forward.cu", "jaxattn_sm90_wide_forward")
_SECTION_BYTES = 16 << 20  # Of keys and values that are in use at once.


def plan_forward(g: Geometry, gpu: Gpu) -> Plan:
    roles = Roles.of(g.head_dim, g.value_dim, gpu, spare_registers=_spare_registers(g))
    routes = Routes(g, BLOCK, BLOCK)
    outputs = g.results() | routes.scratch() | {"claimed": jax.ShapeDtypeStruct((1,), np.uint32)}
    kv_heads_per_section = max(1, _SECTION_BYTES // (2 * g.kv_len * (g.head_dim + g.value_dim)))
    schedule = Schedule(g.batch, g.heads, math.ceil(g.q_len / BLOCK), kv_heads_per_section * g.heads_per_kv)
    params = {
        "query": tiles.panel_map("query", g.inputs["query"], BLOCK),
        "key": tiles.load_map(g, "key", BLOCK),
        "value": tiles.load_map(g, "value", BLOCK),
        "out": tiles.panel_map("out", outputs["out"], tiles.WARP_ROWS),
        "lse": Pointer("lse"),
        "lse_rest": Pointer("lse_rest") if "lse_rest" in outputs else None,
        "claimed": Pointer("claimed"),
        "scores": g.scoring.params(),
        "routes": routes.params(),
        "schedule": schedule.params(),
        "heads_per_kv": g.heads_per_kv,
    }
    launch = _FORWARD.launch(
        {**g.constants(), **roles.constants()},
        params,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=THREADS,
        shared_bytes=gpu.shared_bytes,
    )
    return Plan("flash_forward", g.inputs, outputs, [Zero("claimed"), *routes.steps(), launch])


def _spare_registers(g: Geometry) -> int:
    """Three slots leave room for sixteen at width 512, and for none above."""
    if g.scoring.has_pattern or g.scoring.may_be_huge or g.problem.dropout_rate:
        return 16
    return 8 if g.head_dim <= 512 else 0  # They let a plain softmax run 4% faster (H100, 8192 tokens).
