"""Assembles the plans of the portable FlashAttention kernels, from the launches of sm80 or of sm80_large_head."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention import stored_ds
from jaxattn._backends.cuda.attention.sm80.tiles import Pass, Tiles
from jaxattn._backends.cuda.attention.sm80.work import Work
from jaxattn._plan import Launch, Plan, Pointer


class Launches(Protocol):
    """What the `launches` modules of sm80 and sm80_large_head both provide."""

    def tiles(self, kernel: Pass, g: FlashGeometry, gpu: Gpu) -> Tiles: ...
    def forward(self, work: Work, lse: Mapping[str, Any]) -> list[Launch]: ...
    def backward_dq(self, work: Work, stats: Mapping[str, Any]) -> list[Launch]: ...
    def backward_dkv(self, work: Work, stats: Mapping[str, Any]) -> list[Launch]: ...


def plan_forward(launches: Launches, g: FlashGeometry, gpu: Gpu) -> Plan:
    work = Work.with_resident_queries(g, launches.tiles(Pass.FORWARD, g, gpu))
    lse = {name: Pointer(name) if name in g.results() else None for name in ("lse", "lse_lo")}
    steps = work.block_lists.steps() + launches.forward(work, lse)
    return Plan("flash_forward", g.inputs, g.results() | work.block_lists.scratch(), steps)


def plan_backward(dq: Launches, dkv: Launches, g: FlashGeometry, gpu: Gpu, stores_ds: bool = False) -> Plan:
    """dQ runs first and saves the row statistics for dK and dV. The two halves may come from different modules.

    Only the dQ kernel of sm80 can store dS.
    """
    stats = {
        **{name: g.optional(name) for name in ("out", "lse", "lse_lo", "d_lse")},
        "deltas": Pointer("deltas") if g.outputs_deltas else None,
        "saved": Pointer("saved_stats"),
    }
    queries = Work.with_resident_queries(g, dq.tiles(Pass.BACKWARD_DQ, g, gpu))
    keys = Work.with_resident_keys(g, dkv.tiles(Pass.BACKWARD_DKV, g, gpu), gpu)
    steps = queries.block_lists.steps() + keys.block_lists.steps()
    outputs = g.gradients() | {"saved_stats": jax.ShapeDtypeStruct((g.batch, g.heads, g.q_len, 3), np.float32)}
    outputs |= queries.block_lists.scratch() | keys.block_lists.scratch() | keys.gqa_split.scratch()
    if stores_ds:
        outputs[stored_ds.NAME] = stored_ds.scratch(g, key_multiple=queries.tiles.block_kv)
        steps.append(stored_ds.zero_unvisited(queries.block_lists, outputs[stored_ds.NAME]))
        queries = dataclasses.replace(queries, stores_ds=True)
    steps += dq.backward_dq(queries, stats) + dkv.backward_dkv(keys, stats) + keys.gqa_split.steps()
    return Plan("flash_backward", g.inputs, outputs, steps)
