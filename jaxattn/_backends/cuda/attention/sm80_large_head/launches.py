"""The launches of attention/sm80_large_head/, which takes the calls that no tiles of attention/sm80/ fit."""

import math
from collections.abc import Mapping
from typing import Any

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention.sm80.tiles import Pass, Tiles, register_pressure, stats_bytes
from jaxattn._backends.cuda.attention.sm80.work import Work
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

FORWARD = EntryPoint("attention/sm80_large_head/forward.cu")
BACKWARD = EntryPoint("attention/sm80_large_head/backward.cu")
_RESIDENT_ROWS, _WARPS = 64, 8
_STAGES = 3  # More stages are no faster (H100, head dim 512).
_PANEL_ROW_BYTES, _MMA_K_BYTES, _ROWS_PER_PASS = 128, 32, 32
REDUCER_BYTES = _WARPS * 32 * 16  # `RowReducer::BYTES` of panels.cuh.


def tiles(kernel: Pass, g: FlashGeometry, gpu: Gpu) -> Tiles:
    """Returns tiles that fit in 99 KB of shared memory, and so on every supported GPU."""
    has_registers = register_pressure(g) <= (5 if kernel is Pass.FORWARD else 3 if g.head_dim <= 512 else -1)
    streamed = 128 if has_registers and g.dtype.itemsize == 2 else 64
    block_q, block_kv = (streamed, _RESIDENT_ROWS) if kernel is Pass.BACKWARD_DKV else (_RESIDENT_ROWS, streamed)
    return Tiles(max_head_dim=576, block_q=block_q, block_kv=block_kv, warps=_WARPS, stages=_STAGES)


def forward(work: Work, lse: Mapping[str, Any]) -> list[Launch]:
    g = work.geometry
    params = {"operands": operands(("query", "key"), None, "value"), "out": Pointer("out"), "lse": lse}
    constants = {"KV_IS_RESIDENT": False, "RESULT_DIM": g.value_dim}
    return [work.launch(FORWARD, params, pipeline_bytes(g, work.tiles, g.value_dim) + REDUCER_BYTES, constants)]


def backward_dq(work: Work, stats: Mapping[str, Any]) -> list[Launch]:
    return [_gradient(work, "query", operands(("query", "key"), ("d_out", "value"), "key"), stats)]


def backward_dkv(work: Work, stats: Mapping[str, Any]) -> list[Launch]:
    scores, saved = ("key", "query"), {"stats": stats["saved"]}
    return [
        _gradient(work, "key", operands(scores, ("value", "d_out"), "query") | saved, stats),
        _gradient(work, "value", operands(scores, None, "d_out") | saved, stats),
    ]


def _gradient(work: Work, name: str, arrays: Mapping[str, Any], stats: Mapping[str, Any]) -> Launch:
    g = work.geometry
    result_dim = g.inputs[name].shape[-1]
    params = {
        "operands": arrays,
        "gradient": Pointer(f"d_{name}"),
        "gradient_partials": work.gqa_split.pointer(f"d_{name}_partials"),
        "stats": stats,
    }
    constants = {
        "KV_IS_RESIDENT": work.block_lists.kv_is_resident,
        "IS_DV": name == "value",
        "RESULT_DIM": result_dim,
    }
    return work.launch(
        BACKWARD, params, pipeline_bytes(g, work.tiles, result_dim) + stats_bytes(work.tiles, g), constants
    )


def operands(
    scores: tuple[str, str], dp: tuple[str, str] | None, result_operand: str | None
) -> dict[str, Pointer | None]:
    """Fills `Operands` of panels.cuh. Each pair names the resident array, then the streamed one."""
    fields = ("resident_score", "streamed_score", "resident_dp", "streamed_dp", "result_operand", "stats")
    names = (*scores, *(dp or (None, None)), result_operand, None)
    return {field: Pointer(name) if name else None for field, name in zip(fields, names, strict=True)}


def pipeline_bytes(g: FlashGeometry, t: Tiles, result_dim: int, result_gemms: int = 1) -> int:
    """Mirrors `PanelPipeline::BYTES` of panels.cuh."""
    element_bytes = g.dtype.itemsize
    result_rows = math.ceil(result_dim * element_bytes / _PANEL_ROW_BYTES) * _MMA_K_BYTES // element_bytes
    slot_rows = max(t.block_q + t.block_kv, result_rows + -result_rows % _ROWS_PER_PASS)
    return t.stages * slot_rows * _PANEL_ROW_BYTES + result_gemms * t.block_q * t.block_kv * element_bytes
