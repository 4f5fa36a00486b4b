"""The launch of decode/decode.cu."""

import numpy as np
from jax import lax

from jaxattn._backends.cuda.decode import tiles
from jaxattn._backends.cuda.decode.division import Division
from jaxattn._backends.cuda.decode.divisor import divisor
from jaxattn._backends.cuda.decode.geometry import Geometry
from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.target import Gpu
from jaxattn._plan import Plan

_DECODE = EntryPoint("decode/decode.cu", "decode")
_NARROW_TYPES = {"float8_e4m3fn": "e4m3", "int8": "i8"}


def plan(g: Geometry, gpu: Gpu) -> Plan:
    t = tiles.choose(g, gpu)
    division = Division.choose(
        g,
        block_kv=t.block_kv,
        blocks_per_worker=g.kv_heads // t.head_warps * t.row_tiles(g),
        sm_count=gpu.sm_count,
        two_fit=t.two_fit(g, gpu),
    )
    constants = {
        "Element": g.dtype,
        "Key": _cache_type("Key", g.key_dtype),
        "Value": _cache_type("Value", g.value_dtype),
        "HEAD_DIM": g.head_dim,
        "ROTARY_DIM": g.rotary_dim,
        "KEY_IS_VALUE": g.key_is_value,
        "IS_PAGED": g.problem.is_paged,
        "TRUE_FLOAT32": g.dtype == np.float32 and g.problem.precision == lax.Precision.HIGHEST,
        "KEY_WARPS": t.key_warps,
        "HEAD_WARPS": t.head_warps,
        "ROW_WARPS": t.row_warps,
        "COLUMN_WARPS": t.column_warps,
        "LANE_ROWS": t.lane_rows,
        "STAGES": t.stages,
        **g.scoring.constants(),
        "HAS_SINKS": False,  # They join a row in results.cuh.
        **division.constants(),
    }
    params = {
        "query": g.items("query"),
        "query_pe": g.items("query_pe"),
        "key_scales": g.items("key_scale"),
        "caches": g.caches(),
        **division.params(),
        "scores": g.scoring.params(),
        "blocks_per_worker": divisor(division.blocks_per_worker),
        "row_tiles": divisor(t.row_tiles(g)),
    }
    launch = _DECODE.launch(
        constants, params, blocks=division.blocks, threads=32 * t.warps, shared_bytes=t.shared_bytes(g)
    )
    return division.plan(launch, gpu)


def _cache_type(name: str, dtype: np.dtype) -> np.dtype | str:
    narrow = _NARROW_TYPES.get(dtype.name)
    return dtype if narrow is None else f'#include "ptx/narrow.cuh"\nusing {name} = {narrow};'
