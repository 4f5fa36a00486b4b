"""Assembles the plans of the portable flash kernels, from the launches of sm80 or of sm80_large_head."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention.sm80.tiles import Pass, Tiles
from jaxattn._backends.cuda.attention.sm80.work import Work
from jaxattn._plan import Launch, Plan, Pointer


class Launches(Protocol):
    """The `launches` module of either folder."""

    def tiles(self, kernel: Pass, g: FlashGeometry, gpu: Gpu) -> Tiles: ...
    def forward(self, work: Work, lse: Mapping[str, Any]) -> list[Launch]: ...
    def backward_q(self, work: Work, terms: Mapping[str, Any]) -> list[Launch]: ...
    def backward_kv(self, work: Work, terms: Mapping[str, Any]) -> list[Launch]: ...


def plan_forward(launches: Launches, g: FlashGeometry, gpu: Gpu) -> Plan:
    work = Work.holding_queries(g, launches.tiles(Pass.FORWARD, g, gpu))
    lse = {name: Pointer(name) if name in g.results() else None for name in ("lse", "lse_lo")}
    steps = work.block_lists.steps() + launches.forward(work, lse)
    return Plan("flash_forward", g.inputs, g.results() | work.block_lists.scratch(), steps)


def plan_backward(dq: Launches, dkv: Launches, g: FlashGeometry, gpu: Gpu) -> Plan:
    terms = {
        **{name: g.optional(name) for name in ("out", "lse", "lse_lo", "d_lse")},
        "deltas": Pointer("deltas") if g.gives_deltas else None,
        "saved": Pointer("saved_terms"),
    }
    queries = Work.holding_queries(g, dq.tiles(Pass.BACKWARD_Q, g, gpu))
    keys = Work.holding_keys(g, dkv.tiles(Pass.BACKWARD_KV, g, gpu), gpu)
    steps = queries.block_lists.steps() + keys.block_lists.steps()
    steps += dq.backward_q(queries, terms) + dkv.backward_kv(keys, terms) + keys.parts.steps()
    outputs = g.gradients() | {"saved_terms": jax.ShapeDtypeStruct((g.batch, g.heads, g.q_len, 3), np.float32)}
    outputs |= queries.block_lists.scratch() | keys.block_lists.scratch() | keys.parts.scratch()
    return Plan("flash_backward", g.inputs, outputs, steps)
