"""Plans attention/sm90/backward_fused.cu, which computes all gradients for head dims up to 128."""

import dataclasses
import functools
import math

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention import flash, packed_bias, stored_ds
from jaxattn._backends.cuda.attention.captured import sums
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import backward, backward_scattered, rotary, tiles, zero_skipped
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Arrays, Call

KERNEL = EntryPoint("attention/sm90/backward_fused.cu")

_MIB = 1 << 20
_UPWARD_BYTES = 32 * _MIB  # The most that a tile may stream and still go upward; see `_goes_upward`.


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    """Runs the fused kernel, which also sums the gradients of captured arrays or stores dS for that of a bias."""
    layouts = [packed_bias.BY_KEY]
    if not sums.wanted(call):
        return stored_ds.run(plan, layouts, call, arrays, target)

    def execute(g: FlashGeometry, inputs: Arrays, gpu: Gpu) -> Arrays:
        captured = sums.Sums(call, g)
        outputs = flash.run_plan(functools.partial(plan, captured=captured), g, inputs, gpu, layouts)
        return outputs | captured.gradients(outputs)

    return flash.run(call, arrays, target, execute)


def plan(g: FlashGeometry, gpu: Gpu, stores_ds: bool = False, captured: sums.Sums | None = None) -> Plan:
    """Plans one kernel for dQ, dK and dV, and for the gradients of any `captured` arrays."""
    t = dataclasses.replace(tiles.fused_tiles(g), stores_ds=stores_ds)
    split, padded_queries = backward.gqa_split(g, gpu, t), g.batch * g.heads * backward.padded_q_len(g)
    block_lists, launch = _fused_pass(g, gpu, t, split, captured)
    width = sm90.panels(g.head_dim) * sm90.PANEL_COLUMNS
    scratch = {"dq_sum": jax.ShapeDtypeStruct((padded_queries, width), np.float32), **block_lists.scratch()}
    steps = [
        *block_lists.steps(),
        *zero_skipped.zero(block_lists, backward.query_gradients(g, split) | backward.kv_gradients(g, split)),
    ]
    if stores_ds:
        scratch[stored_ds.NAME] = _ds(g)
        steps.append(stored_ds.zero_unvisited(block_lists, _ds(g)))
    counters = 1 + padded_queries // t.step_rows
    if backward_scattered.may_pay(g) and not captured:
        more_scratch, both = backward_scattered.around((block_lists, launch), g, gpu, split, counters)
        return backward.plan(
            g, split, counters + backward_scattered.COUNTERS, {**scratch, **more_scratch}, steps + both
        )
    steps += captured.around([launch]) if captured else [launch]
    scratch |= captured.outputs() if captured else {}
    return backward.plan(g, split, counters, scratch, steps)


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


def _fused_pass(
    g: FlashGeometry, gpu: Gpu, t: tiles.FusedTiles, split: GqaSplit, captured: sums.Sums | None
) -> backward.Pass:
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
    params = backward.resident_kv_params(g, t, split) | {
        "d_query": sm90.panel_map("d_query", g.inputs["query"], partial_rows),
        "d_query_pe": rotary.store_map(g, "query", partial_rows),
        "dq_sum": Pointer("dq_sum"),
        "upward": upward,
        "d_scores": sm90.matrix_map(stored_ds.NAME, _ds(g)) if t.stores_ds else None,
    }
    if captured:
        return backward.launch(
            KERNEL, g, gpu, t, schedule, params | {"captured": captured.params()}, captured.constants()
        )
    return backward.launch(KERNEL, g, gpu, t, schedule, params, sums.UNUSED_CONSTANTS)
