"""Plans Hopper's backward pass.

A preprocessing kernel computes the row statistics. Then one fused kernel computes all gradients or, for head dims
above 128, one kernel computes dK and dV and another dQ.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention import flash, packed_bias, stored_ds
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.captured import sums
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import rotary, tiles, zero_skipped
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, TensorMap, Zero
from jaxattn._problems import Arrays, Call

_PREPROCESS = EntryPoint("attention/sm90/backward_preprocess.cu")
FUSED = EntryPoint("attention/sm90/backward_fused.cu")
DKV = EntryPoint("attention/sm90/backward_dkv.cu")
_DQ = EntryPoint("attention/sm90/backward_dq.cu")

_PREPROCESS_THREADS = 256
_PADDING_ROWS = 128  # Every kernel's block of queries divides this.
_TILE_COUNTERS = 2  # One counts the claimed query tiles, and one the key tiles.
_MIB = 1 << 20
_UPWARD_BYTES = 32 * _MIB  # The most that a tile may stream and still go upward; see `_goes_upward`.

_Pass = tuple[BlockLists, Launch]


def run_fused(call: Call, arrays: Arrays, target: Target) -> Arrays:
    """Runs the fused kernel, which also sums the gradients of captured arrays or stores dS for that of a bias."""
    layouts = [packed_bias.BY_KEY]
    if not sums.wanted(call):
        return stored_ds.run(plan_fused, layouts, call, arrays, target)

    def execute(g: FlashGeometry, inputs: Arrays, gpu: Gpu) -> Arrays:
        captured = sums.Sums(call, g)
        outputs = flash.run_plan(functools.partial(plan_fused, captured=captured), g, inputs, gpu, layouts)
        return outputs | captured.gradients(outputs)

    return flash.run(call, arrays, target, execute)


def plan_fused(g: FlashGeometry, gpu: Gpu, stores_ds: bool = False, captured: sums.Sums | None = None) -> Plan:
    """Plans one kernel for dQ, dK and dV, and for the gradients of any `captured` arrays."""
    return _plan(g, gpu, dataclasses.replace(tiles.fused_tiles(g), stores_ds=stores_ds), captured)


def plan_split(g: FlashGeometry, gpu: Gpu) -> Plan:
    """Plans one kernel for dK and dV, and another for dQ."""
    return _plan(g, gpu, None)


def _plan(g: FlashGeometry, gpu: Gpu, fused: tiles.FusedTiles | None, captured: sums.Sums | None = None) -> Plan:
    dkv_tiles = fused or tiles.dkv_tiles()
    split = GqaSplit.choose(g, block_kv=dkv_tiles.resident_rows, concurrent_ctas=gpu.sm_count, may_split_queries=True)
    padded_queries = g.batch * g.heads * padded_q_len(g)
    counters = _TILE_COUNTERS + (padded_queries // fused.step_rows if fused else 0)
    outputs = g.gradients() | rotary.gradients(g, split) | split.scratch()
    outputs["statistics"] = jax.ShapeDtypeStruct((padded_queries, 8), jnp.bfloat16)
    outputs["counters"] = jax.ShapeDtypeStruct((counters,), np.uint32)

    steps: list[Zero | Launch] = [preprocess(g, counters)]
    if fused:
        width = sm90.panels(g.head_dim) * sm90.PANEL_COLUMNS
        outputs["dq_sum"] = jax.ShapeDtypeStruct((padded_queries, width), np.float32)
        passes = [_fused_pass(g, gpu, fused, split, captured)]
    else:
        passes = [_dkv_pass(g, gpu, dkv_tiles, split), _dq_pass(g, gpu)]
    query_gradients: list[str] = [name for name in ("d_query", "d_query_pe") if name in outputs]
    kv_gradients = list(split.scratch()) or [name for name in ("d_key", "d_key_pe", "d_value") if name in outputs]
    steps += [step for block_lists, _ in passes for step in block_lists.steps()]
    for block_lists, launch in passes:
        outputs |= block_lists.scratch()
        writes_dq = bool(fused) or not block_lists.kv_is_resident
        written = (query_gradients if writes_dq else []) + (kv_gradients if block_lists.kv_is_resident else [])
        steps += zero_skipped.zero(block_lists, {name: outputs[name] for name in written})
        if fused and fused.stores_ds:
            outputs[stored_ds.NAME] = _ds(g)
            steps.append(stored_ds.zero_unvisited(block_lists, _ds(g)))
        steps += captured.around([launch]) if captured else [launch]
    outputs |= captured.outputs() if captured else {}
    return Plan("flash_backward", g.inputs, outputs, steps + split.steps())


def padded_q_len(g: FlashGeometry) -> int:
    return math.ceil(g.q_len / _PADDING_ROWS) * _PADDING_ROWS


def preprocess(g: FlashGeometry, counters: int) -> Launch:
    """The launch that writes `statistics` and `deltas`, and zeroes the given number of `counters`."""
    rows = 64 if g.value_dim <= 256 else 32  # A CTA holds all its rows of O and dO in registers.
    params = {
        **{name: Pointer(name) for name in ("out", "d_out", "lse", "statistics", "counters")},
        **{name: g.optional(name) for name in ("lse_lo", "d_lse", "q_lengths")},
        "deltas": Pointer("deltas") if g.outputs_deltas else None,
        "is_plain_softmax": g.options.is_plain_softmax,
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
        threads=_PREPROCESS_THREADS,
    )


def _ds(g: FlashGeometry) -> jax.ShapeDtypeStruct:
    return stored_ds.scratch(g, key_multiple=8)  # TMA's rows start at multiples of 16 bytes.


def _ds_map(g: FlashGeometry) -> TensorMap:
    sizes = _ds(g).shape[::-1]
    strides = tuple(2 * math.prod(sizes[:axis]) for axis in (1, 2, 3))
    return TensorMap(stored_ds.NAME, 2, sizes, strides, (sm90.PANEL_COLUMNS, sm90.WARP_ROWS, 1, 1))


def _goes_upward(g: FlashGeometry, gpu: Gpu, tile_count: int, streamed_bytes: int) -> bool:
    """Whether key tiles visit their query blocks first to last, and so start at the diagonal.

    Going down, causal tiles all start at the last queries, and each must trail the one before by the time that its turn
    to add to dQ takes to arrive. Going up, the tile waited for is ahead from the outset, but the longest tiles are
    claimed last. That pays when every SM has several tiles to work through, and never when a tile takes several query
    heads (H100: twice the time). Tiles that go up also drift apart, so what they stream must stay in L2 (H100, 128k
    tokens: 38% more time).
    """
    left, right = g.problem.window
    may_be_causal = right is not None or g.problem.mask_mod is not None
    return left is None and may_be_causal and tile_count >= 4 * gpu.sm_count and streamed_bytes <= _UPWARD_BYTES


def _fused_pass(g: FlashGeometry, gpu: Gpu, t: tiles.FusedTiles, split: GqaSplit, captured: sums.Sums | None) -> _Pass:
    heads_per_split, tiles_per_head = split.heads_per_split, math.ceil(g.kv_len / t.resident_rows)
    streamed_bytes = (
        heads_per_split * g.q_len // split.query_splits * (2 * g.head_dim + 2 * g.value_dim + 4 * g.head_dim)
    )
    upward = heads_per_split == 1 and _goes_upward(g, gpu, g.batch * g.heads * tiles_per_head, streamed_bytes)
    l2_group_bytes = 8 * _MIB if upward else 32 * _MIB if g.is_causal_or_windowed and heads_per_split > 1 else 16 * _MIB
    schedule = TileSchedule(g.batch, g.kv_heads * split.count, tiles_per_head, l2_group_bytes // streamed_bytes)
    if g.options.shares_bias_across_batch:
        sharing = min(g.batch, 4 * max(schedule.heads_per_l2_group, 1))  # A bias outweighs what else a head streams.
        schedule = dataclasses.replace(schedule, heads_per_l2_group=sharing, across_batch=True)
    if g.options.bias_stays_in_l2:
        # The bias and dS leave little of L2 to the sums of dQ, so all of a head's key tiles run at once (H100, 384
        # tokens: a third less time).
        at_once = min(schedule.heads_per_l2_group, gpu.sm_count // tiles_per_head)
        schedule = dataclasses.replace(schedule, heads_per_l2_group=at_once)
    partial_rows = t.step_rows // 2 if sm90.panels(g.head_dim) == 1 else t.step_rows
    params = _resident_kv_params(g, t, split) | {
        "d_query": sm90.panel_map("d_query", g.inputs["query"], partial_rows),
        "d_query_pe": rotary.store_map(g, "query", partial_rows),
        "dq_sum": Pointer("dq_sum"),
        "upward": upward,
        "d_scores": _ds_map(g) if t.stores_ds else None,
    }
    if captured:
        return _launch(FUSED, g, gpu, t, schedule, params | {"captured": captured.params()}, captured.constants())
    return _launch(FUSED, g, gpu, t, schedule, params, sums.UNUSED_CONSTANTS)


def _dkv_pass(g: FlashGeometry, gpu: Gpu, t: tiles.BackwardTiles, split: GqaSplit) -> _Pass:
    streamed_bytes = split.heads_per_split * g.q_len // split.query_splits * 2 * (g.head_dim + g.value_dim)
    tiles_per_head = math.ceil(g.kv_len / t.resident_rows)
    schedule = TileSchedule(g.batch, g.kv_heads * split.count, tiles_per_head, 16 * _MIB // streamed_bytes)
    return _launch(DKV, g, gpu, t, schedule, _resident_kv_params(g, t, split))


def _dq_pass(g: FlashGeometry, gpu: Gpu) -> _Pass:
    t = tiles.dq_tiles(g.head_dim, g.value_dim)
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


def _resident_kv_params(g: FlashGeometry, t: tiles.BackwardTiles, split: GqaSplit) -> dict[str, Any]:
    return _tile_maps(g, t, resident=("key", "value"), streamed=("query", "d_out")) | {
        "d_key": sm90.panel_map("d_key", g.inputs["key"], sm90.WARP_ROWS),
        "d_key_pe": None if split.has_partials else rotary.store_map(g, "key", sm90.WARP_ROWS),
        "d_value": sm90.panel_map("d_value", g.inputs["value"], sm90.WARP_ROWS),
        "d_key_partials": split.pointer("d_key_partials"),
        "d_value_partials": split.pointer("d_value_partials"),
        "splits": split.count,
        "heads_per_split": split.heads_per_split,
        "query_splits": split.query_splits,
    }


def _launch(
    entry: EntryPoint,
    g: FlashGeometry,
    gpu: Gpu,
    t: tiles.BackwardTiles,
    schedule: TileSchedule,
    params: dict[str, Any],
    constants: Constants | None = None,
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
        "splits": 1,
        "heads_per_split": 1,
        "query_splits": 1,
        "packed_mask": block_lists.packed_mask.params(),
        "upward": False,
        "captured": sums.UNUSED_PARAMS,
    }
    return block_lists, entry.launch(
        {
            **g.constants(),
            **block_lists.packed_mask.constants(),
            **rotary.constants(g),
            **t.constants(),
            **(constants or {}),
        },
        defaults | params,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=3 * sm90.WARPGROUP_THREADS,
        shared_bytes=gpu.shared_bytes,
    )
