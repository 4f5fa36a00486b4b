"""Plans Hopper's backward pass: a kernel for the statistics, then one for all gradients or, for wide heads, two."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.cuda.head_parts import HeadParts
from jaxattn._backends.cuda.routes import Routes
from jaxattn._backends.cuda.schedule import Schedule
from jaxattn._backends.cuda.sm90 import bias_terms, rotary, tiles, unvisited
from jaxattn._backends.target import Gpu
from jaxattn._plan import Launch, Plan, Pointer, Zero

_PREPARE = EntryPoint("sm90/backward_prepare.cu", "jaxattn_sm90_backward_prepare")
_FUSED = EntryPoint("sm90/backward_fused.cu", "jaxattn_sm90_backward_fused")
_KEYS = EntryPoint("sm90/backward_keys.cu", "jaxattn_sm90_backward_keys")
_QUERIES = EntryPoint("sm90/backward_queries.cu", "jaxattn_sm90_backward_queries")

_PREPARE_THREADS = 256
_PADDING_ROWS = 128  # Every kernel's block of queries divides this.
_TILE_COUNTERS = 2
_MIB = 1 << 20
_UPWARD_BYTES = 32 * _MIB

_Pass = tuple[Routes, Launch]


def plan_backward(g: Geometry, gpu: Gpu, wants_d_bias: bool = False) -> Plan:
    fused = tiles.fused_tiles(g)
    if fused and wants_d_bias and bias_terms.can_be_stored(g):
        fused = dataclasses.replace(fused, stores_ds=True)
    key_tiles = fused or tiles.key_tiles()
    parts = HeadParts.choose(g, block_kv=key_tiles.held_rows, resident_blocks=gpu.sm_count, cuts_queries=True)
    padded_queries = g.batch * g.heads * padded_q_len(g)
    counters = _TILE_COUNTERS + (padded_queries // fused.step_rows if fused else 0)
    outputs = g.gradients() | rotary.gradients(g, parts) | parts.scratch()
    outputs["statistics"] = jax.ShapeDtypeStruct((padded_queries, 8), jnp.bfloat16)
    outputs["counters"] = jax.ShapeDtypeStruct((counters,), np.uint32)

    steps: list[Zero | Launch] = [prepare(g, counters)]
    if fused:
        width = tiles.panels(g.head_dim) * tiles.PANEL_COLUMNS
        outputs["dq_sum"] = jax.ShapeDtypeStruct((padded_queries, width), np.float32)
        passes = [_fused(g, gpu, fused, parts)]
    else:
        passes = [_keys(g, gpu, key_tiles, parts), _queries(g, gpu)]
    of_queries: list[str] = [name for name in ("d_query", "d_query_pe") if name in outputs]
    of_keys = list(parts.scratch()) or [name for name in ("d_key", "d_key_pe", "d_value") if name in outputs]
    steps += [step for routes, _ in passes for step in routes.steps()]
    for routes, launch in passes:
        outputs |= routes.scratch()
        written = of_queries * bool(fused or not routes.holds_keys) + of_keys * routes.holds_keys
        steps += unvisited.zero(routes, {name: outputs[name] for name in written})
        if fused and fused.stores_ds:
            outputs |= bias_terms.scratch(g)
            steps.append(bias_terms.zero_unvisited(routes))
        steps.append(launch)
    return Plan("flash_backward", g.inputs, outputs, steps + parts.steps())


def padded_q_len(g: Geometry) -> int:
    return math.ceil(g.q_len / _PADDING_ROWS) * _PADDING_ROWS


def prepare(g: Geometry, counters: int) -> Launch:
    """Writes `statistics` and `deltas`, and zeroes so many `counters`."""
    rows = 64 if g.value_dim <= 256 else 32  # A block holds them all in registers.
    params = {
        **{name: Pointer(name) for name in ("out", "d_out", "lse", "statistics", "counters")},
        **{name: g.optional(name) for name in ("lse_rest", "d_lse", "q_lengths")},
        "deltas": Pointer("deltas") if g.gives_deltas else None,
        "plain_weights": g.scoring.plain_weights,
        "counter_count": counters,
        "q_len": g.q_len,
        "padded_q_len": padded_q_len(g),
        "heads": g.heads,
        "scale": g.problem.scale or 0.0,
    }
    return _PREPARE.launch(
        {"Element": g.dtype, "VALUE_DIM": g.value_dim, "BLOCK_Q": rows},
        params,
        blocks=g.batch * g.heads * padded_q_len(g) // rows,
        threads=_PREPARE_THREADS,
    )


def _goes_upward(g: Geometry, gpu: Gpu, tile_count: int, streamed_bytes: int) -> bool:
    """Whether key tiles start at their diagonal.

    Going down, causal tiles all start at the last queries, and each must trail the one before by the time that a signal
    takes. Going up, the tile waited for is ahead from the outset, but the longest tiles are claimed last. That pays
    when every SM has several tiles to work through, and never when a tile takes several heads (H100: twice the time).
    Tiles that go up also drift apart, so what they stream must stay in L2 (H100, 128k tokens: 38% more time).
    """
    left, right = g.problem.window
    may_be_causal = right is not None or g.problem.mask_mod is not None
    return left is None and may_be_causal and tile_count >= 4 * gpu.sm_count and streamed_bytes <= _UPWARD_BYTES


def _fused(g: Geometry, gpu: Gpu, t: tiles.FusedTiles, parts: HeadParts) -> _Pass:
    members, tiles_per_head = parts.members, math.ceil(g.kv_len / t.held_rows)
    streamed_bytes = members * g.q_len // parts.query_parts * (2 * g.head_dim + 2 * g.value_dim + 4 * g.head_dim)
    upward = members == 1 and _goes_upward(g, gpu, g.batch * g.heads * tiles_per_head, streamed_bytes)
    section_bytes = 8 * _MIB if upward else 32 * _MIB if g.has_edges and members > 1 else 16 * _MIB
    schedule = Schedule(g.batch, g.kv_heads * parts.count, tiles_per_head, section_bytes // streamed_bytes)
    if g.scoring.shares_bias_across_batch:
        sharing = min(g.batch, 4 * max(schedule.heads_per_section, 1))  # A bias outweighs what else a head streams.
        schedule = dataclasses.replace(schedule, heads_per_section=sharing, across_batch=True)
    share_rows = t.step_rows // 2 if tiles.panels(g.head_dim) == 1 else t.step_rows
    params = _holding_keys(g, t, parts) | {
        "d_query": tiles.panel_map("d_query", g.inputs["query"], share_rows),
        "d_query_pe": rotary.store_map(g, "query", share_rows),
        "dq_sum": Pointer("dq_sum"),
        "upward": upward,
        "d_scores": bias_terms.store_map(g) if t.stores_ds else None,
    }
    return _launch(_FUSED, g, gpu, t, schedule, params)


def _keys(g: Geometry, gpu: Gpu, t: tiles.BackwardTiles, parts: HeadParts) -> _Pass:
    streamed_bytes = parts.members * g.q_len // parts.query_parts * 2 * (g.head_dim + g.value_dim)
    tiles_per_head = math.ceil(g.kv_len / t.held_rows)
    schedule = Schedule(g.batch, g.kv_heads * parts.count, tiles_per_head, 16 * _MIB // streamed_bytes)
    return _launch(_KEYS, g, gpu, t, schedule, _holding_keys(g, t, parts))


def _queries(g: Geometry, gpu: Gpu) -> _Pass:
    t = tiles.query_tiles(g.head_dim, g.value_dim)
    kv_heads_per_section = max(1, 16 * _MIB // (g.kv_len * 2 * (g.head_dim + g.value_dim)))
    schedule = Schedule(g.batch, g.heads, math.ceil(g.q_len / t.held_rows), kv_heads_per_section * g.heads_per_kv)
    params = _tile_maps(g, t, held=("query", "d_out"), streamed=("key", "value")) | {
        "d_query": tiles.panel_map("d_query", g.inputs["query"], tiles.WARP_ROWS),
        "d_query_pe": rotary.store_map(g, "query", tiles.WARP_ROWS),
        "upward": True,  # The last queries see the most keys.
    }
    return _launch(_QUERIES, g, gpu, t, schedule, params)


def _tile_maps(g: Geometry, t: tiles.BackwardTiles, held: tuple[str, str], streamed: tuple[str, str]) -> dict[str, Any]:
    maps: dict[str, Any] = {}
    for role, (score, value), rows in (("held", held, t.held_rows), ("streamed", streamed, t.step_rows)):
        maps[f"{role}_score"], maps[f"{role}_value"] = tiles.load_map(g, score, rows), tiles.load_map(g, value, rows)
        maps[f"{role}_pe"] = rotary.load_map(g, score, rows)
    return maps


def _holding_keys(g: Geometry, t: tiles.BackwardTiles, parts: HeadParts) -> dict[str, Any]:
    return _tile_maps(g, t, held=("key", "value"), streamed=("query", "d_out")) | {
        "d_key": tiles.panel_map("d_key", g.inputs["key"], tiles.WARP_ROWS),
        "d_key_pe": None if parts.are_kept else rotary.store_map(g, "key", tiles.WARP_ROWS),
        "d_value": tiles.panel_map("d_value", g.inputs["value"], tiles.WARP_ROWS),
        "d_key_parts": parts.pointer("d_key_parts"),
        "d_value_parts": parts.pointer("d_value_parts"),
        "parts": parts.count,
        "members": parts.members,
        "query_parts": parts.query_parts,
    }


def _launch(
    entry: EntryPoint, g: Geometry, gpu: Gpu, t: tiles.BackwardTiles, schedule: Schedule, params: dict[str, Any]
) -> _Pass:
    block_q, block_kv = (t.step_rows, t.held_rows) if t.holds_keys else (t.held_rows, t.step_rows)
    turns = 0 if entry is not _FUSED else -1 if params["upward"] else 1
    routes = Routes(g, block_q, block_kv, t.holds_keys, turns, packs_mask=True)
    defaults = {
        **dict.fromkeys(("d_query", "d_key", "d_value", "d_key_parts", "d_value_parts", "dq_sum")),
        **dict.fromkeys(("d_query_pe", "d_key_pe", "d_scores")),
        "statistics": Pointer("statistics"),
        "counters": Pointer("counters"),
        "scores": g.scoring.params(),
        "routes": routes.params(),
        "schedule": schedule.params(),
        "padded_q_len": padded_q_len(g),
        "heads": g.heads,
        "heads_per_kv": g.heads_per_kv,
        "parts": 1,
        "members": 1,
        "query_parts": 1,
        "packed_mask": routes.packed_mask.params(),
        "upward": False,
    }
    return routes, entry.launch(
        {**g.constants(), **routes.packed_mask.constants(), **rotary.constants(g), **t.constants()},
        defaults | params,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=3 * tiles.WARPGROUP_THREADS,
        shared_bytes=gpu.shared_bytes,
    )
