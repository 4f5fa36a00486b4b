"""Plans Hopper's backward pass: a kernel for the statistics, then one for all gradients or, for wide heads, two."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention import flash, score_gradient
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import chunks, rotary, stored_ds, tiles, zero_skipped
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Arrays, Call

_PREPROCESS = EntryPoint("attention/sm90/backward_preprocess.cu")
FUSED = EntryPoint("attention/sm90/backward_fused.cu")
DKV = EntryPoint("attention/sm90/backward_dkv.cu")
_DQ = EntryPoint("attention/sm90/backward_dq.cu")

_PREPARE_THREADS = 256
_PADDING_ROWS = 128  # Every kernel's block of queries divides this.
_TILE_COUNTERS = 2
_MIB = 1 << 20
_UPWARD_BYTES = 32 * _MIB

_Pass = tuple[BlockLists, Launch]


def run_fused(call: Call, arrays: Arrays, target: Target) -> Arrays:
    """The fused kernel also writes out dS where that is the quickest way to the gradient of a bias."""

    def with_stored_ds(gpu: Gpu, g: FlashGeometry, inputs: Arrays) -> Arrays:
        stores_ds = stored_ds.can_be_stored(g)
        outputs = flash.run_plan(functools.partial(plan_fused, stores_ds=stores_ds), g, inputs, gpu)
        if stores_ds:
            outputs["d_bias"] = score_gradient.of_bias_from_terms(outputs[stored_ds.NAME], inputs["bias"])
        return outputs

    def execute(g: FlashGeometry, inputs: Arrays, gpu: Gpu) -> Arrays:
        if "d_bias" not in call.outputs:
            return flash.run_plan(plan_fused, g, inputs, gpu)
        size, run_chunk = stored_ds.round_size(g), functools.partial(with_stored_ds, gpu)
        return chunks.run(g, inputs, size, run_chunk) if size else run_chunk(g, inputs)

    return flash.run(call, arrays, target, execute)


def plan_fused(g: FlashGeometry, gpu: Gpu, stores_ds: bool = False) -> Plan:
    """One kernel gives dQ, dK and dV."""
    return _plan(g, gpu, dataclasses.replace(tiles.fused_tiles(g), stores_ds=stores_ds))


def plan_split(g: FlashGeometry, gpu: Gpu) -> Plan:
    """One kernel gives dK and dV, and another dQ."""
    return _plan(g, gpu, None)


def _plan(g: FlashGeometry, gpu: Gpu, fused: tiles.FusedTiles | None) -> Plan:
    key_tiles = fused or tiles.key_tiles()
    parts = GqaSplit.choose(g, block_kv=key_tiles.resident_rows, resident_blocks=gpu.sm_count, cuts_queries=True)
    padded_queries = g.batch * g.heads * padded_q_len(g)
    counters = _TILE_COUNTERS + (padded_queries // fused.step_rows if fused else 0)
    outputs = g.gradients() | rotary.gradients(g, parts) | parts.scratch()
    outputs["statistics"] = jax.ShapeDtypeStruct((padded_queries, 8), jnp.bfloat16)
    outputs["counters"] = jax.ShapeDtypeStruct((counters,), np.uint32)

    steps: list[Zero | Launch] = [prepare(g, counters)]
    if fused:
        width = sm90.panels(g.head_dim) * sm90.PANEL_COLUMNS
        outputs["dq_sum"] = jax.ShapeDtypeStruct((padded_queries, width), np.float32)
        passes = [_fused(g, gpu, fused, parts)]
    else:
        passes = [_keys(g, gpu, key_tiles, parts), _queries(g, gpu)]
    of_queries: list[str] = [name for name in ("d_query", "d_query_pe") if name in outputs]
    of_keys = list(parts.scratch()) or [name for name in ("d_key", "d_key_pe", "d_value") if name in outputs]
    steps += [step for block_lists, _ in passes for step in block_lists.steps()]
    for block_lists, launch in passes:
        outputs |= block_lists.scratch()
        written = of_queries * bool(fused or not block_lists.kv_is_resident) + of_keys * block_lists.kv_is_resident
        steps += zero_skipped.zero(block_lists, {name: outputs[name] for name in written})
        if fused and fused.stores_ds:
            outputs |= stored_ds.scratch(g)
            steps.append(stored_ds.zero_unvisited(block_lists))
        steps.append(launch)
    return Plan("flash_backward", g.inputs, outputs, steps + parts.steps())


def padded_q_len(g: FlashGeometry) -> int:
    return math.ceil(g.q_len / _PADDING_ROWS) * _PADDING_ROWS


def prepare(g: FlashGeometry, counters: int) -> Launch:
    """Writes `statistics` and `deltas`, and zeroes so many `counters`."""
    rows = 64 if g.value_dim <= 256 else 32  # A block holds them all in registers.
    params = {
        **{name: Pointer(name) for name in ("out", "d_out", "lse", "statistics", "counters")},
        **{name: g.optional(name) for name in ("lse_lo", "d_lse", "q_lengths")},
        "deltas": Pointer("deltas") if g.gives_deltas else None,
        "plain_weights": g.options.plain_weights,
        "counter_count": counters,
        "q_len": g.q_len,
        "padded_q_len": padded_q_len(g),
        "heads": g.heads,
        "scale": g.problem.scale or 0.0,
    }
    return _PREPROCESS.launch(
        {"Element": g.dtype, "VALUE_DIM": g.value_dim, "BLOCK_Q": rows},
        params,
        blocks=g.batch * g.heads * padded_q_len(g) // rows,
        threads=_PREPARE_THREADS,
    )


def _goes_upward(g: FlashGeometry, gpu: Gpu, tile_count: int, streamed_bytes: int) -> bool:
    """Whether key tiles start at their diagonal.

    Going down, causal tiles all start at the last queries, and each must trail the one before by the time that a signal
    takes. Going up, the tile waited for is ahead from the outset, but the longest tiles are claimed last. That pays
    when every SM has several tiles to work through, and never when a tile takes several heads (H100: twice the time).
    Tiles that go up also drift apart, so what they stream must stay in L2 (H100, 128k tokens: 38% more time).
    """
    left, right = g.problem.window
    may_be_causal = right is not None or g.problem.mask_mod is not None
    return left is None and may_be_causal and tile_count >= 4 * gpu.sm_count and streamed_bytes <= _UPWARD_BYTES


def _fused(g: FlashGeometry, gpu: Gpu, t: tiles.FusedTiles, parts: GqaSplit) -> _Pass:
    heads_per_split, tiles_per_head = parts.heads_per_split, math.ceil(g.kv_len / t.resident_rows)
    streamed_bytes = (
        heads_per_split * g.q_len // parts.query_splits * (2 * g.head_dim + 2 * g.value_dim + 4 * g.head_dim)
    )
    upward = heads_per_split == 1 and _goes_upward(g, gpu, g.batch * g.heads * tiles_per_head, streamed_bytes)
    section_bytes = 8 * _MIB if upward else 32 * _MIB if g.has_edges and heads_per_split > 1 else 16 * _MIB
    schedule = TileSchedule(g.batch, g.kv_heads * parts.count, tiles_per_head, section_bytes // streamed_bytes)
    if g.options.shares_bias_across_batch:
        sharing = min(g.batch, 4 * max(schedule.heads_per_l2_group, 1))  # A bias outweighs what else a head streams.
        schedule = dataclasses.replace(schedule, heads_per_l2_group=sharing, across_batch=True)
    share_rows = t.step_rows // 2 if sm90.panels(g.head_dim) == 1 else t.step_rows
    params = _holding_keys(g, t, parts) | {
        "d_query": sm90.panel_map("d_query", g.inputs["query"], share_rows),
        "d_query_pe": rotary.store_map(g, "query", share_rows),
        "dq_sum": Pointer("dq_sum"),
        "upward": upward,
        "d_scores": stored_ds.store_map(g) if t.stores_ds else None,
    }
    return _launch(FUSED, g, gpu, t, schedule, params)


def _keys(g: FlashGeometry, gpu: Gpu, t: tiles.BackwardTiles, parts: GqaSplit) -> _Pass:
    streamed_bytes = parts.heads_per_split * g.q_len // parts.query_splits * 2 * (g.head_dim + g.value_dim)
    tiles_per_head = math.ceil(g.kv_len / t.resident_rows)
    schedule = TileSchedule(g.batch, g.kv_heads * parts.count, tiles_per_head, 16 * _MIB // streamed_bytes)
    return _launch(DKV, g, gpu, t, schedule, _holding_keys(g, t, parts))


def _queries(g: FlashGeometry, gpu: Gpu) -> _Pass:
    t = tiles.query_tiles(g.head_dim, g.value_dim)
    kv_heads_per_l2_group = max(1, 16 * _MIB // (g.kv_len * 2 * (g.head_dim + g.value_dim)))
    schedule = TileSchedule(
        g.batch, g.heads, math.ceil(g.q_len / t.resident_rows), kv_heads_per_l2_group * g.heads_per_kv
    )
    params = _tile_maps(g, t, resident=("query", "d_out"), streamed=("key", "value")) | {
        "d_query": sm90.panel_map("d_query", g.inputs["query"], sm90.WARP_ROWS),
        "d_query_pe": rotary.store_map(g, "query", sm90.WARP_ROWS),
        "upward": True,  # The last queries see the most keys.
    }
    return _launch(_DQ, g, gpu, t, schedule, params)


def _tile_maps(
    g: FlashGeometry, t: tiles.BackwardTiles, resident: tuple[str, str], streamed: tuple[str, str]
) -> dict[str, Any]:
    maps: dict[str, Any] = {}
    for role, (score, value), rows in (("resident", resident, t.resident_rows), ("streamed", streamed, t.step_rows)):
        maps[f"{role}_score"], maps[f"{role}_value"] = tiles.load_map(g, score, rows), tiles.load_map(g, value, rows)
        maps[f"{role}_pe"] = rotary.load_map(g, score, rows)
    return maps


def _holding_keys(g: FlashGeometry, t: tiles.BackwardTiles, parts: GqaSplit) -> dict[str, Any]:
    return _tile_maps(g, t, resident=("key", "value"), streamed=("query", "d_out")) | {
        "d_key": sm90.panel_map("d_key", g.inputs["key"], sm90.WARP_ROWS),
        "d_key_pe": None if parts.are_kept else rotary.store_map(g, "key", sm90.WARP_ROWS),
        "d_value": sm90.panel_map("d_value", g.inputs["value"], sm90.WARP_ROWS),
        "d_key_partials": parts.pointer("d_key_partials"),
        "d_value_partials": parts.pointer("d_value_partials"),
        "parts": parts.count,
        "heads_per_split": parts.heads_per_split,
        "query_splits": parts.query_splits,
    }


def _launch(
    entry: EntryPoint,
    g: FlashGeometry,
    gpu: Gpu,
    t: tiles.BackwardTiles,
    schedule: TileSchedule,
    params: dict[str, Any],
) -> _Pass:
    block_q, block_kv = (t.step_rows, t.resident_rows) if t.kv_is_resident else (t.resident_rows, t.step_rows)
    turns = 0 if entry is not FUSED else -1 if params["upward"] else 1
    block_lists = BlockLists(g, block_q, block_kv, t.kv_is_resident, turns, packs_mask=True)
    defaults = {
        **dict.fromkeys(("d_query", "d_key", "d_value", "d_key_partials", "d_value_partials", "dq_sum")),
        **dict.fromkeys(("d_query_pe", "d_key_pe", "d_scores")),
        "statistics": Pointer("statistics"),
        "counters": Pointer("counters"),
        "scores": g.options.params(),
        "block_lists": block_lists.params(),
        "schedule": schedule.params(),
        "padded_q_len": padded_q_len(g),
        "heads": g.heads,
        "heads_per_kv": g.heads_per_kv,
        "parts": 1,
        "heads_per_split": 1,
        "query_splits": 1,
        "packed_mask": block_lists.packed_mask.params(),
        "upward": False,
    }
    return block_lists, entry.launch(
        {**g.constants(), **block_lists.packed_mask.constants(), **rotary.constants(g), **t.constants()},
        defaults | params,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=3 * sm90.WARPGROUP_THREADS,
        shared_bytes=gpu.shared_bytes,
    )
