"""Plans Hopper's backward pass.

A preprocessing kernel computes the row statistics. Then one fused kernel computes all gradients or, for head dims
above 128, one kernel computes dK and dV and another dQ: from dS that the first has stored, or else by recomputing it.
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
from jaxattn._backends.cuda.attention.sm90 import ds_scratch, rotary, tiles, zero_skipped
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Arrays, Call, Shapes

_PREPROCESS = EntryPoint("attention/sm90/backward_preprocess.cu")
FUSED = EntryPoint("attention/sm90/backward_fused.cu")
DKV = EntryPoint("attention/sm90/backward_dkv.cu")
DQ = EntryPoint("attention/sm90/backward_dq.cu")
DQ_GEMM = EntryPoint("attention/sm90/backward_dq_gemm.cu")

_PREPROCESS_THREADS = 256
_PADDING_ROWS = 128  # Every kernel's block of queries divides this.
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
    t = dataclasses.replace(tiles.fused_tiles(g), stores_ds=stores_ds)
    split, padded_queries = _gqa_split(g, gpu, t), g.batch * g.heads * padded_q_len(g)
    block_lists, launch = _fused_pass(g, gpu, t, split, captured)
    width = sm90.panels(g.head_dim) * sm90.PANEL_COLUMNS
    scratch = {"dq_sum": jax.ShapeDtypeStruct((padded_queries, width), np.float32), **block_lists.scratch()}
    steps = [
        *block_lists.steps(),
        *zero_skipped.zero(block_lists, _query_gradients(g, split) | _kv_gradients(g, split)),
    ]
    if stores_ds:
        scratch[stored_ds.NAME] = _ds(g)
        steps.append(stored_ds.zero_unvisited(block_lists, _ds(g)))
    steps += captured.around([launch]) if captured else [launch]
    scratch |= captured.outputs() if captured else {}
    return _plan(g, split, 1 + padded_queries // t.step_rows, scratch, steps)


def plan_split(g: FlashGeometry, gpu: Gpu) -> Plan:
    """Plans one kernel for dK and dV, and another for dQ."""
    split = _gqa_split(g, gpu, tiles.dkv_tiles())
    if stored := ds_scratch.DsScratch.choose(g, split, gpu.sm_count):
        return _plan_with_stored_ds(g, gpu, split, stored)
    (key_lists, dkv), (query_lists, dq) = _dkv_pass(g, gpu, split), _dq_pass(g, gpu)
    steps = [*key_lists.steps(), *query_lists.steps(), *zero_skipped.zero(key_lists, _kv_gradients(g, split)), dkv]
    steps += [*zero_skipped.zero(query_lists, _query_gradients(g, split)), dq]
    return _plan(g, split, 2, key_lists.scratch() | query_lists.scratch(), steps)


def _plan_with_stored_ds(g: FlashGeometry, gpu: Gpu, split: GqaSplit, stored: ds_scratch.DsScratch) -> Plan:
    steps: list[Zero | Launch] = []
    for i, chunk in enumerate(stored.chunks):
        key_lists, dkv = _dkv_pass(g, gpu, split, chunk, {"ds_scratch": stored.params(chunk), "tile_counter": 2 * i})
        steps += zero_skipped.zero(key_lists, _kv_gradients(g, split)) if i == 0 else []
        steps += [dkv, _dq_gemm(g, gpu, chunk, {"ds_scratch": stored.params(chunk), "tile_counter": 2 * i + 1})]
    return _plan(g, split, 2 * len(stored.chunks), stored.scratch(), steps)


def _plan(g: FlashGeometry, split: GqaSplit, counters: int, scratch: Shapes, steps: list[Zero | Launch]) -> Plan:
    """Puts `steps` between the preprocessing and the sum over the GQA splits."""
    outputs = {**_gradients(g, split), **scratch}
    outputs["statistics"] = jax.ShapeDtypeStruct((g.batch * g.heads * padded_q_len(g), 8), jnp.bfloat16)
    outputs["counters"] = jax.ShapeDtypeStruct((counters,), np.uint32)
    return Plan("flash_backward", g.inputs, outputs, [preprocess(g, counters), *steps, *split.steps()])


def _gqa_split(g: FlashGeometry, gpu: Gpu, t: tiles.BackwardTiles) -> GqaSplit:
    return GqaSplit.choose(g, block_kv=t.resident_rows, concurrent_ctas=gpu.sm_count, may_split_queries=True)


def _gradients(g: FlashGeometry, split: GqaSplit) -> dict[str, jax.ShapeDtypeStruct]:
    return g.gradients() | rotary.gradients(g, split) | split.scratch()


def _query_gradients(g: FlashGeometry, split: GqaSplit) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: x for name, x in _gradients(g, split).items() if name in ("d_query", "d_query_pe")}


def _kv_gradients(g: FlashGeometry, split: GqaSplit) -> dict[str, jax.ShapeDtypeStruct]:
    """What a tile of keys writes."""
    whole = {name: x for name, x in _gradients(g, split).items() if name in ("d_key", "d_key_pe", "d_value")}
    return split.scratch() or whole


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
        "has_dropout": g.problem.dropout_rate > 0,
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
    if g.is_causal_or_windowed and heads_per_split > 1:
        # So many heads run at once anyway, and in one group their longest tiles all come first.
        at_once = max(schedule.heads_per_l2_group, gpu.sm_count // tiles_per_head)
        schedule = dataclasses.replace(schedule, heads_per_l2_group=at_once)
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
        "d_scores": sm90.matrix_map(stored_ds.NAME, _ds(g)) if t.stores_ds else None,
    }
    if captured:
        return _launch(FUSED, g, gpu, t, schedule, params | {"captured": captured.params()}, captured.constants())
    return _launch(FUSED, g, gpu, t, schedule, params, sums.UNUSED_CONSTANTS)


def _dkv_pass(
    g: FlashGeometry, gpu: Gpu, split: GqaSplit, chunk: range | None = None, storing: dict[str, Any] | None = None
) -> _Pass:
    """Plans dK and dV of all KV heads or, with the parameters for `storing` dS, of a `chunk` of them."""
    t = tiles.dkv_tiles(stores_ds=storing is not None)
    streamed_bytes = split.heads_per_split * g.q_len // split.query_splits * 2 * (g.head_dim + g.value_dim)
    tiles_per_head, splits = math.ceil(g.kv_len / t.resident_rows), _times(chunk, split.count)
    schedule = TileSchedule(
        g.batch, g.kv_heads * split.count, tiles_per_head, 16 * _MIB // streamed_bytes, chunk=splits
    )
    return _launch(DKV, g, gpu, t, schedule, _resident_kv_params(g, t, split) | (storing or {}))


def _times(heads: range | None, factor: int) -> range | None:
    return heads and range(heads.start * factor, heads.stop * factor)


def _query_schedule(g: FlashGeometry, chunk: range | None = None) -> TileSchedule:
    kv_heads_per_l2_group = max(1, 16 * _MIB // (g.kv_len * 2 * (g.head_dim + g.value_dim)))
    tiles_per_head, heads = padded_q_len(g) // _PADDING_ROWS, _times(chunk, g.heads_per_kv)
    return TileSchedule(g.batch, g.heads, tiles_per_head, kv_heads_per_l2_group * g.heads_per_kv, chunk=heads)


def _dq_gemm(g: FlashGeometry, gpu: Gpu, chunk: range, stored: dict[str, Any]) -> Launch:
    schedule = _query_schedule(g, chunk)
    params = {
        "key": tiles.load_map(g, "key", ds_scratch.BLOCK),
        "key_pe": rotary.load_map(g, "key", ds_scratch.BLOCK),
        "d_query": sm90.panel_map("d_query", g.inputs["query"], sm90.WARP_ROWS),
        "d_query_pe": rotary.store_map(g, "query", sm90.WARP_ROWS),
        "counters": Pointer("counters"),
        "scores": g.options.params(),
        "schedule": schedule.params(),
        "heads_per_kv": g.heads_per_kv,
    }
    return DQ_GEMM.launch(
        {**g.constants(), **rotary.constants(g), **sm90.Config(consumer_registers=232).constants()},
        params | stored,
        blocks=schedule.tiles,
        blocks_per_sm=1,
        threads=3 * sm90.WARPGROUP_THREADS,
        shared_bytes=gpu.shared_bytes,
    )


def _dq_pass(g: FlashGeometry, gpu: Gpu) -> _Pass:
    t = tiles.dq_tiles(g.head_dim, g.value_dim)
    params = _tile_maps(g, t, resident=("query", "d_out"), streamed=("key", "value")) | {
        "d_query": sm90.panel_map("d_query", g.inputs["query"], sm90.WARP_ROWS),
        "d_query_pe": rotary.store_map(g, "query", sm90.WARP_ROWS),
        "upward": True,  # The last queries see the most keys.
        "tile_counter": 1,
    }
    return _launch(DQ, g, gpu, t, _query_schedule(g), params)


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
        "ds_scratch": ds_scratch.UNUSED_PARAMS,
        "tile_counter": 0,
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
