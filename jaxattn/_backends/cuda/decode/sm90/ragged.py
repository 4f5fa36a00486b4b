"""Plans decode/sm90/ragged.cu, for `ragged_paged_attention` and for `decode_attention` with many queries."""

import dataclasses
import math

import numpy as np

from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.decode.ragged import geometry
from jaxattn._backends.cuda.decode.ragged.geometry import RaggedGeometry
from jaxattn._backends.cuda.decode.ragged.schedule import LONG, SHORT, Queue, RaggedSchedule
from jaxattn._backends.cuda.decode.sm80.ragged import Server
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, TensorMap
from jaxattn._problems import Arrays, Call, Shapes

KERNEL = EntryPoint("decode/sm90/ragged.cu")
_ROW_BYTES = 128
_MAX_TOKENS = 2**31 - 256  # TMA's coordinates are int32.
_FIXED_BYTES = 3 * 1024
"""The shared memory of the barriers and of the place ring."""
_MIN_BOX_ROWS = 8
"""With smaller boxes, TMA cannot keep up with device memory."""

_STAGES = ((2, 4, 4, 2), (2, 3, 2, 2), (2, 2, 2, 2), (1, 2, 2, 2), (1, 2, 2, 1))
"""The stages of Q, K, V and of an 8-bit cache, best first."""

_many_queries = geometry.limits(most_decoded_rows=32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles(sm90.Config):
    block_q: int = 128
    block_kv: int
    q_stages: int
    key_stages: int
    value_stages: int
    narrow_stages: int
    """The stages in which an 8-bit cache lands before it is converted."""
    early_probs: int


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if reason := _many_queries(call, shapes, target):
        return reason
    key, value = shapes["key"], shapes.get("value", shapes["key"])
    dims = shapes["query"].shape[-1], shapes.get("value", shapes["query"]).shape[-1]
    if any(dim == 0 or dim * np.dtype(x.dtype).itemsize % 16 for dim, x in zip(dims, (key, value), strict=True)):
        return (
            f"the Hopper kernel takes heads that fill multiples of 16 bytes in the cache, not {dims[0]} and {dims[1]}"
        )
    if (tokens := max(math.prod(x.shape[:-2]) for x in (key, value))) > _MAX_TOKENS:
        return f"the Hopper kernel takes caches of up to {_MAX_TOKENS} tokens, not {tokens}"
    return None


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    return geometry.run(call, arrays, target.cuda_gpu, _plan)


def _plan(g: RaggedGeometry, gpu: Gpu) -> Plan:
    t = _tiles(g, gpu)
    tile_heads = max(heads for heads in range(1, t.block_q + 1) if g.heads_per_kv % heads == 0)
    queue = Queue(
        tile_tokens=t.block_q // tile_heads, block_kv=t.block_kv, head_tiles=g.heads // tile_heads, ctas=gpu.sm_count
    )
    if _streams_at_full_rate(g, t) or not g.is_ragged:
        schedule = RaggedSchedule(g, (queue, queue), shares_ctas=True)
        return schedule.plan([_launch(schedule, t, gpu)], gpu)
    short = Server.of(g, SHORT, gpu)
    schedule = RaggedSchedule(g, (short.queue, queue), shares_ctas=False)
    return schedule.plan([_launch(schedule, t, gpu), short.launch(schedule, SHORT)], gpu)


def _streams_at_full_rate(g: RaggedGeometry, t: Tiles) -> bool:
    """Whether the kernel keeps device memory busy with tiles of one token. If not, the portable kernel takes those."""
    return not _has_narrow_cache(g) and _box_rows(g, t) >= _MIN_BOX_ROWS


def _has_narrow_cache(g: RaggedGeometry) -> bool:
    return min(g.key_dtype.itemsize, g.value_dtype.itemsize) == 1


def _box_rows(g: RaggedGeometry, t: Tiles) -> int:
    """Returns the most tokens that are sure to be contiguous in the cache, wherever a block starts."""
    return math.gcd(t.block_kv, g.inputs["key"].shape[2]) if g.problem.is_paged else t.block_kv


def _tiles(g: RaggedGeometry, gpu: Gpu) -> Tiles:
    """Returns the deepest pipeline that fits in shared memory. It depends on neither the lengths nor the batch size."""
    sides = [(g.head_dim, g.key_dtype), (g.value_dim, g.value_dtype)]
    key_panels, value_panels = sm90.panels(g.head_dim), sm90.panels(g.value_dim)
    narrow_panels = sum(math.ceil(dim / _ROW_BYTES) for dim, dtype in sides if dtype.itemsize == 1)
    block_kv = 128 if max(g.head_dim, g.value_dim) <= 128 else 64
    is_short_of_registers = _has_narrow_cache(g) or g.options.has_unbounded_scores
    candidates = (
        Tiles(
            block_kv=block_kv,
            q_stages=q_stages,
            key_stages=key_stages,
            value_stages=value_stages,
            narrow_stages=narrow_stages,
            early_probs=0 if block_kv == 64 else 16 if is_short_of_registers else 32,
            consumer_registers=216 if _has_narrow_cache(g) else 232,
        )
        for q_stages, key_stages, value_stages, narrow_stages in _STAGES
        if q_stages == 1 or block_kv == 128
    )

    def fits(t: Tiles) -> bool:
        kv_panels = t.key_stages * key_panels + t.value_stages * value_panels + t.narrow_stages * narrow_panels
        rows = t.q_stages * t.block_q * key_panels + t.block_kv * kv_panels
        return _FIXED_BYTES + rows * _ROW_BYTES <= gpu.shared_bytes

    return next(filter(fits, candidates))


def _launch(schedule: RaggedSchedule, t: Tiles, gpu: Gpu) -> Launch:
    g, queue, box_rows = schedule.g, schedule.queues[LONG], _box_rows(schedule.g, t)
    tile_heads, value = g.heads // queue.head_tiles, "key" if g.problem.is_fused else "value"
    constants = {
        **g.constants(),
        **schedule.results.constants(),
        **t.constants(),
        "Element": np.dtype(np.float16) if g.key_dtype.itemsize == g.value_dtype.itemsize == 1 else g.dtype,
        "Query": g.dtype,
        "HAS_LENGTHS": True,
        "HAS_KEY_SCALE": "key_scale" in g.inputs,
        "HAS_TREE_MASK": "tree_mask" in g.inputs,
        "TILE_HEADS": tile_heads,
        "BOX_ROWS": box_rows,
    }
    token_bytes = g.heads * g.head_dim * 2
    query = TensorMap(
        "query",
        2,
        sizes=(g.head_dim, g.heads, sm90.RAGGED_ROWS, g.all_rows + 1),
        strides_bytes=(g.head_dim * 2, token_bytes, token_bytes),
        box=(sm90.PANEL_COLUMNS, tile_heads, queue.tile_tokens, 1),
        origin_bytes=sm90.RAGGED_ROWS * token_bytes,
    )
    params = {
        "query": query,
        "key": _cache_map(g, "key", g.head_dim, box_rows),
        "value": _cache_map(g, value, g.value_dim, box_rows),
        "value_token": None if g.problem.window[0] is None else _cache_map(g, value, g.value_dim, 1),
        "cache": g.kv_cache(),
        "slice_tokens": math.prod(g.inputs["key"].shape[1:-2]),
        "key_scales": g.batched_array("key_scale"),
        "scores": g.options.params(),
        **schedule.params(LONG),
    }
    warpgroups = t.block_q // sm90.WARPGROUP_ROWS + 1 + _has_narrow_cache(g)
    return KERNEL.launch(
        constants, params, blocks=queue.ctas, threads=sm90.WARPGROUP_THREADS * warpgroups, shared_bytes=gpu.shared_bytes
    )


def _cache_map(g: RaggedGeometry, name: str, width: int, box_rows: int) -> TensorMap:
    """Returns a `RaggedMap` over all the tokens of a cache. In a fused one, keys and values are alternate matrices."""
    *tokens, kv_heads, stored_width = g.inputs[name].shape
    itemsize = np.dtype(g.inputs[name].dtype).itemsize
    token_bytes = kv_heads * stored_width * itemsize
    return TensorMap(
        name,
        itemsize,
        sizes=(width, sm90.RAGGED_ROWS, kv_heads * stored_width // width, math.prod(tokens) + 1),
        strides_bytes=(token_bytes, width * itemsize, token_bytes),
        box=(_ROW_BYTES // itemsize, box_rows, 1, 1),
        origin_bytes=sm90.RAGGED_ROWS * token_bytes,
    )
