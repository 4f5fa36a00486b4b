"""The launches of the portable flash kernels."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.cuda.flash import Geometry
from jaxattn._backends.cuda.head_parts import HeadParts
from jaxattn._backends.cuda.schedule import Schedule
from jaxattn._backends.cuda.sm80.tiles import Pass, Tiles, choose, is_true_float32, shared_bytes
from jaxattn._backends.target import Gpu
from jaxattn._plan import Launch, Plan, Pointer

_SECTION_BYTES = 32 << 20
"""What the heads in progress may stream together. On an H100, half as much is 1% slower and twice as much no faster."""


def plan_forward(g: Geometry, gpu: Gpu) -> Plan:
    buffers = _pointers("query", "key", "value", "out", "lse")
    return Plan("flash_forward", g.inputs, g.results(), [_over_queries(Pass.FORWARD, g, gpu, buffers)])


def plan_backward(g: Geometry, gpu: Gpu) -> Plan:
    common = _pointers("query", "key", "value", "d_out", "row_terms")
    buffers = {**common, **_pointers("out", "lse", "d_query"), "d_lse": g.optional("d_lse")}
    d_query = _over_queries(Pass.BACKWARD_Q, g, gpu, buffers)

    tiles = choose(Pass.BACKWARD_KV, g, gpu)
    parts = HeadParts.choose(g, block_kv=tiles.block_kv, resident_blocks=gpu.sm_count * tiles.blocks_per_sm)
    heads_per_part = g.heads_per_kv // parts.count
    params = {
        **common,
        **_pointers("d_key", "d_value"),
        **{name: parts.pointer(name) for name in ("d_key_parts", "d_value_parts")},
        "heads": g.heads,
        "parts": parts.count,
        "heads_per_part": heads_per_part,
    }
    section = _heads_per_section(g, g.q_len * heads_per_part)
    schedule = Schedule(g.batch, g.kv_heads * parts.count, math.ceil(g.kv_len / tiles.block_kv), section)
    d_key_and_value = _launch(Pass.BACKWARD_KV, g, tiles, schedule.tiles, params | _work(g, schedule))

    row_terms = jax.ShapeDtypeStruct((g.batch, g.heads, g.q_len, 2), np.float32)
    outputs = {**g.gradients(), "row_terms": row_terms, **parts.scratch()}
    return Plan("flash_backward", g.inputs, outputs, [d_query, d_key_and_value, *parts.steps()])


def _over_queries(kernel: Pass, g: Geometry, gpu: Gpu, buffers: Mapping[str, Pointer | None]) -> Launch:
    tiles = choose(kernel, g, gpu)
    section = _heads_per_section(g, g.kv_len) * g.heads_per_kv
    schedule = Schedule(g.batch, g.heads, math.ceil(g.q_len / tiles.block_q), section)
    work = {**_work(g, schedule), "heads_per_kv": g.heads_per_kv}
    return _launch(kernel, g, tiles, schedule.tiles, {**buffers, "work": work})


def _work(g: Geometry, schedule: Schedule) -> dict[str, Any]:
    scores = {"mask": g.mask_params(), "scale": g.scale, "scale_log2": g.scale_log2}
    return {"scores": scores, "schedule": schedule.params(), "kv_heads": g.kv_heads}


def _heads_per_section(g: Geometry, streamed_rows: int) -> int:
    return max(_SECTION_BYTES // (streamed_rows * (g.head_dim + g.value_dim) * g.dtype.itemsize), 1)


def _launch(kernel: Pass, g: Geometry, tiles: Tiles, blocks: int, params: Mapping[str, Any]) -> Launch:
    constants = {
        **g.constants(),
        "TRUE_FLOAT32": is_true_float32(g),
        "BLOCK_Q": tiles.block_q,
        "BLOCK_KV": tiles.block_kv,
        "STAGES": tiles.stages,
        "BLOCKS_PER_SM": tiles.blocks_per_sm,
    }
    return EntryPoint(f"sm80/{kernel.value}.cu", kernel.value).launch(
        constants,
        params,
        blocks=blocks,
        threads=32 * tiles.warps,
        shared_bytes=shared_bytes(kernel, tiles, g),
    )


def _pointers(*names: str) -> dict[str, Pointer]:
    return {name: Pointer(name) for name in names}
