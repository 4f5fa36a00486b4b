"""Plans Hopper's backward pass for head dims above 128, up to 256.

One kernel computes dK and dV, and another dQ: from dS that the first has stored, or else by recomputing it.
"""

import math
from typing import Any

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import backward, ds_scratch, rotary, tiles, zero_skipped
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, Zero

DKV = EntryPoint("attention/sm90/backward_dkv.cu")
DQ = EntryPoint("attention/sm90/backward_dq.cu")
DQ_GEMM = EntryPoint("attention/sm90/backward_dq_gemm.cu")

_L2_GROUP_BYTES = 16 << 20  # The tiles that run together stream at most this much.


def plan(g: FlashGeometry, gpu: Gpu) -> Plan:
    split = backward.gqa_split(g, gpu, tiles.dkv_tiles())
    if stored := ds_scratch.DsScratch.choose(g, split, gpu.sm_count):
        return _plan_with_stored_ds(g, gpu, split, stored)
    key_lists, dkv = dkv_pass(DKV, g, gpu, tiles.dkv_tiles(), split, {"tile_counter": 0})
    query_lists, dq = dq_pass(g, gpu, tile_counter=1)
    steps: list[Zero | Launch] = [*key_lists.steps(), *query_lists.steps()]
    steps += [*zero_skipped.zero(key_lists, backward.kv_gradients(g, split)), dkv]
    steps += [*zero_skipped.zero(query_lists, backward.query_gradients(g, split)), dq]
    return backward.plan(g, split, 2, key_lists.scratch() | query_lists.scratch(), steps)


def _plan_with_stored_ds(g: FlashGeometry, gpu: Gpu, split: GqaSplit, stored: ds_scratch.DsScratch) -> Plan:
    steps: list[Zero | Launch] = []
    for i, chunk in enumerate(stored.chunks):
        params = {"ds_scratch": stored.params(chunk), "tile_counter": 2 * i}
        key_lists, dkv = dkv_pass(DKV, g, gpu, tiles.dkv_tiles(stores_ds=True), split, params, chunk)
        steps += zero_skipped.zero(key_lists, backward.kv_gradients(g, split)) if i == 0 else []
        steps += [dkv, _dq_gemm(g, gpu, chunk, params | {"tile_counter": 2 * i + 1})]
    return backward.plan(g, split, 2 * len(stored.chunks), stored.scratch(), steps)


def dkv_pass(
    kernel: EntryPoint,
    g: FlashGeometry,
    gpu: Gpu,
    t: tiles.BackwardTiles,
    split: GqaSplit,
    params: dict[str, Any],
    chunk: range | None = None,
) -> backward.Pass:
    """Plans dK and dV of all KV heads, or of a `chunk` of them."""
    streamed_bytes = split.heads_per_split * g.q_len // split.query_splits * 2 * (g.head_dim + g.value_dim)
    tiles_per_head, splits = math.ceil(g.kv_len / t.resident_rows), _times(chunk, split.count)
    schedule = TileSchedule(
        g.batch, g.kv_heads * split.count, tiles_per_head, _L2_GROUP_BYTES // streamed_bytes, chunk=splits
    )
    return backward.launch(kernel, g, gpu, t, schedule, backward.resident_kv_params(g, t, split) | params)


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


def dq_pass(g: FlashGeometry, gpu: Gpu, tile_counter: int) -> backward.Pass:
    t = tiles.dq_tiles(g)
    params = backward.tile_maps(g, t, resident=("query", "d_out"), streamed=("key", "value")) | {
        "d_query": sm90.panel_map("d_query", g.inputs["query"], sm90.WARP_ROWS),
        "d_query_pe": rotary.store_map(g, "query", sm90.WARP_ROWS),
        "upward": True,  # The last queries see the most keys.
        "tile_counter": tile_counter,
    }
    return backward.launch(DQ, g, gpu, t, _query_schedule(g), params)


def _query_schedule(g: FlashGeometry, chunk: range | None = None) -> TileSchedule:
    kv_heads_per_l2_group = max(1, _L2_GROUP_BYTES // (g.kv_len * 2 * (g.head_dim + g.value_dim)))
    tiles_per_head, heads = backward.padded_q_len(g) // backward.PADDING_ROWS, _times(chunk, g.heads_per_kv)
    return TileSchedule(g.batch, g.heads, tiles_per_head, kv_heads_per_l2_group * g.heads_per_kv, chunk=heads)


def _times(heads: range | None, factor: int) -> range | None:
    """Turns a range of KV heads into that of their query heads or GQA splits."""
    return heads and range(heads.start * factor, heads.stop * factor)
