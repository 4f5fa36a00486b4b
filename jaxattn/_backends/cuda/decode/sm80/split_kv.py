"""Plans decode/sm80/split_kv.cu."""

import numpy as np

from jaxattn._backends.common.constants import type_alias
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.decode import geometry
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.decode.geometry import DecodeGeometry
from jaxattn._backends.cuda.decode.sm80 import tiles
from jaxattn._backends.cuda.decode.split_kv_scheduler import SplitKvScheduler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan
from jaxattn._problems import Arrays, Call

KERNEL = EntryPoint("decode/sm80/split_kv.cu")


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    return geometry.run(call, arrays, target.cuda_gpu, plan)


def plan(g: DecodeGeometry, gpu: Gpu) -> Plan:
    t = tiles.choose(g, gpu)
    scheduler = SplitKvScheduler.choose(
        g,
        block_kv=t.block_kv,
        ctas_per_group=g.kv_heads // t.head_warps * t.row_tiles(g),
        sm_count=gpu.sm_count,
        two_ctas_fit=t.two_ctas_fit(g, gpu),
    )
    constants = {
        "Element": g.dtype,
        "Key": _cache_type("Key", g.key_dtype),
        "Value": _cache_type("Value", g.value_dtype),
        "HEAD_DIM": g.head_dim,
        "ROTARY_DIM": g.rotary_dim,
        "KEY_IS_VALUE": g.key_is_value,
        "IS_PAGED": g.problem.is_paged,
        "IS_FUSED": g.problem.is_fused,
        "TRUE_FLOAT32": g.is_true_float32,
        "KEY_WARPS": t.key_warps,
        "HEAD_WARPS": t.head_warps,
        "ROW_WARPS": t.row_warps,
        "COLUMN_WARPS": t.column_warps,
        "LANE_ROWS": t.lane_rows,
        "STAGES": t.stages,
        **g.options.constants(),
        "HAS_SINKS": False,  # decode/epilogue.cuh applies the sinks, once for all of a row's splits.
        **scheduler.constants(),
    }
    params = {
        "query": g.batched_array("query"),
        "query_pe": g.batched_array("query_pe"),
        "key_scales": g.batched_array("key_scale"),
        "cache": g.kv_cache(),
        **scheduler.params(),
        "scores": g.options.params(),
        "ctas_per_group": fast_divmod(scheduler.ctas_per_group),
        "row_tiles": fast_divmod(t.row_tiles(g)),
    }
    launch = KERNEL.launch(
        constants, params, blocks=scheduler.ctas, threads=32 * t.warps, shared_bytes=t.shared_bytes(g)
    )
    return scheduler.plan(launch, gpu)


def _cache_type(name: str, dtype: np.dtype) -> np.dtype | str:
    return dtype if dtype.itemsize > 1 else f'#include "ptx/narrow.cuh"\n{type_alias(name, dtype)}'
