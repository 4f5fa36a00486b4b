"""Plans the portable flash kernels. Each pass takes the ordinary kernel if it has tiles, or else the wide one."""

import jax
import numpy as np

from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.cuda.sm80 import narrow, tiles, wide
from jaxattn._backends.cuda.sm80.tiles import Pass
from jaxattn._backends.cuda.sm80.work import Work
from jaxattn._backends.target import Gpu
from jaxattn._plan import Plan, Pointer


def plan_forward(g: Geometry, gpu: Gpu) -> Plan:
    work, is_wide = _divide(Pass.FORWARD, g, gpu)
    lse = {name: Pointer(name) if name in g.results() else None for name in ("lse", "lse_rest")}
    launches = (wide if is_wide else narrow).forward(work, lse)
    return Plan("flash_forward", g.inputs, g.results() | work.routes.scratch(), work.routes.steps() + launches)


def plan_backward(g: Geometry, gpu: Gpu) -> Plan:
    terms = {
        **{name: g.optional(name) for name in ("out", "lse", "lse_rest", "d_lse")},
        "deltas": Pointer("deltas") if g.gives_deltas else None,
        "saved": Pointer("saved_terms"),
    }
    outputs = g.gradients() | {"saved_terms": jax.ShapeDtypeStruct((g.batch, g.heads, g.q_len, 3), np.float32)}

    queries, is_wide = _divide(Pass.BACKWARD_Q, g, gpu)
    steps = (wide if is_wide else narrow).backward_q(queries, terms)
    keys, is_wide = _divide(Pass.BACKWARD_KV, g, gpu)
    steps += (wide if is_wide else narrow).backward_kv(keys, terms) + keys.parts.steps()
    outputs |= queries.routes.scratch() | keys.routes.scratch() | keys.parts.scratch()
    return Plan("flash_backward", g.inputs, outputs, queries.routes.steps() + keys.routes.steps() + steps)


def _divide(kernel: Pass, g: Geometry, gpu: Gpu) -> tuple[Work, bool]:
    """Also tells whether the work is for the wide kernel."""
    ordinary = tiles.choose(kernel, g, gpu)
    chosen = ordinary or wide.tiles(kernel, g)
    work = Work.holding_keys(g, chosen, gpu) if kernel is Pass.BACKWARD_KV else Work.holding_queries(g, chosen)
    return work, ordinary is None
