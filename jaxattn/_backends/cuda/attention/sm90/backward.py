"""What the plans of Hopper's backward kernels share: the row statistics, the gradients' buffers and the launches."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.captured import sums
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import ds_scratch, rotary, tiles
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Shapes

_PREPROCESS = EntryPoint("attention/sm90/backward_preprocess.cu")

_PREPROCESS_THREADS = 256
PADDING_ROWS = 128  # Every kernel's block of queries divides this.

Pass = tuple[BlockLists, Launch]


def plan(g: FlashGeometry, split: GqaSplit, counters: int, scratch: Shapes, steps: list[Zero | Launch]) -> Plan:
    """Puts `steps` between the preprocessing and the sum over the GQA splits."""
    outputs = {**_gradients(g, split), **scratch}
    outputs["statistics"] = jax.ShapeDtypeStruct((g.batch * g.heads * padded_q_len(g), 8), jnp.bfloat16)
    outputs["counters"] = jax.ShapeDtypeStruct((counters,), np.uint32)
    return Plan("flash_backward", g.inputs, outputs, [_preprocess(g, counters), *steps, *split.steps()])


def gqa_split(g: FlashGeometry, gpu: Gpu, t: tiles.BackwardTiles) -> GqaSplit:
    return GqaSplit.choose(g, block_kv=t.resident_rows, concurrent_ctas=gpu.sm_count, may_split_queries=True)


def _gradients(g: FlashGeometry, split: GqaSplit) -> dict[str, jax.ShapeDtypeStruct]:
    return g.gradients() | rotary.gradients(g, split) | split.scratch()


def query_gradients(g: FlashGeometry, split: GqaSplit) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: x for name, x in _gradients(g, split).items() if name in ("d_query", "d_query_pe")}


def kv_gradients(g: FlashGeometry, split: GqaSplit) -> dict[str, jax.ShapeDtypeStruct]:
    """What a tile of keys writes."""
    whole = {name: x for name, x in _gradients(g, split).items() if name in ("d_key", "d_key_pe", "d_value")}
    return split.scratch() or whole


def padded_q_len(g: FlashGeometry) -> int:
    return math.ceil(g.q_len / PADDING_ROWS) * PADDING_ROWS


def _preprocess(g: FlashGeometry, counters: int) -> Launch:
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


def tile_maps(
    g: FlashGeometry, t: tiles.BackwardTiles, resident: tuple[str, str], streamed: tuple[str, str]
) -> dict[str, Any]:
    maps: dict[str, Any] = {}
    for role, (score, value), rows in (("resident", resident, t.resident_rows), ("streamed", streamed, t.step_rows)):
        maps[f"{role}_score"], maps[f"{role}_value"] = tiles.load_map(g, score, rows), tiles.load_map(g, value, rows)
        maps[f"{role}_pe"] = rotary.load_map(g, score, rows)
    return maps


def resident_kv_params(g: FlashGeometry, t: tiles.BackwardTiles, split: GqaSplit) -> dict[str, Any]:
    return tile_maps(g, t, resident=("key", "value"), streamed=("query", "d_out")) | {
        "d_key": sm90.panel_map("d_key", g.inputs["key"], sm90.WARP_ROWS),
        "d_key_pe": None if split.has_partials else rotary.store_map(g, "key", sm90.WARP_ROWS),
        "d_value": sm90.panel_map("d_value", g.inputs["value"], sm90.WARP_ROWS),
        "d_key_partials": split.pointer("d_key_partials"),
        "d_value_partials": split.pointer("d_value_partials"),
        "splits": split.count,
        "heads_per_split": split.heads_per_split,
        "query_splits": split.query_splits,
    }


def launch(
    entry: EntryPoint,
    g: FlashGeometry,
    gpu: Gpu,
    t: tiles.BackwardTiles,
    schedule: TileSchedule,
    params: dict[str, Any],
    constants: Constants | None = None,
) -> Pass:
    block_q, block_kv = (t.step_rows, t.resident_rows) if t.kv_is_resident else (t.resident_rows, t.step_rows)
    turns = 0 if not isinstance(t, tiles.FusedTiles) else -1 if params["upward"] else 1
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
