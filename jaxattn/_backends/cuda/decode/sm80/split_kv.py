"""Plans decode/sm80/split_kv.cu."""

from collections.abc import Mapping
from typing import Any

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.decode import geometry
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.decode.geometry import DecodeGeometry
from jaxattn._backends.cuda.decode.sm80 import tiles
from jaxattn._backends.cuda.decode.split_kv_scheduler import SplitKvScheduler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan
from jaxattn._problems import Arrays, Call

KERNEL = EntryPoint("decode/sm80/split_kv.cu")


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    return geometry.run(call, arrays, target.cuda_gpu, plan)


def plan(g: DecodeGeometry, gpu: Gpu) -> Plan:
    t = tiles.choose(g, gpu)
    scheduler = SplitKvScheduler.choose(
        g,
        block_kv=t.block_kv,
        ctas_per_group=t.head_tiles(g),
        sm_count=gpu.sm_count,
        two_ctas_fit=t.two_ctas_fit(g, gpu),
    )
    constants = {**scheduler.constants(), "IS_RAGGED": False, "HAS_TREE_MASK": False}
    return scheduler.plan(launch(g, t, constants, scheduler.params(), scheduler.ctas), gpu)


def launch(g: DecodeGeometry, t: tiles.Tiles, constants: Constants, params: Mapping[str, Any], ctas: int) -> Launch:
    """Makes the kernel's launch, given the constants and parameters of one of its two schedulers."""
    constants = {
        **g.constants(),
        "ROTARY_DIM": g.rotary_dim,
        "KEY_IS_VALUE": g.key_is_value,
        "TRUE_FLOAT32": g.is_true_float32,
        "KEY_WARPS": t.key_warps,
        "HEAD_WARPS": t.head_warps,
        "ROW_WARPS": t.row_warps,
        "COLUMN_WARPS": t.column_warps,
        "LANE_ROWS": t.lane_rows,
        "STAGES": t.stages,
        "BLOCK_KV": t.block_kv,
        "HAS_LENGTHS": False,
        **constants,
    }
    params = {
        "query": g.batched_array("query"),
        "query_pe": g.batched_array("query_pe"),
        "key_scales": g.batched_array("key_scale"),
        "cache": g.kv_cache(),
        "scores": g.options.params(),
        "ctas_per_group": fast_divmod(t.head_tiles(g)),
        "row_tiles": fast_divmod(t.row_tiles(g)),
        **{name: _unused(name) for name in ("scheduler", "queues", "tree_mask")},
        **params,
    }
    return KERNEL.launch(constants, params, blocks=ctas, threads=32 * t.warps, shared_bytes=t.shared_bytes(g))


def _unused(name: str) -> dict[str, int | None]:
    """Returns zeros and null pointers for the fields of a parameter that this launch does not read."""
    fields = (field for field in KERNEL.layout.fields if field.path.startswith(f"{name}."))
    return {field.path.removeprefix(f"{name}."): None if field.kind == "pointer" else 0 for field in fields}
