"""Plans the kernels in sm80/wide/, which take whatever no tiles of the ordinary ones fit."""

import math
from collections.abc import Mapping
from typing import Any

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention.sm80.tiles import Pass, Tiles, demand, terms_bytes
from jaxattn._backends.cuda.attention.sm80.work import Work
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

FORWARD = EntryPoint("attention/sm80_large_head/forward.cu")
BACKWARD = EntryPoint("attention/sm80_large_head/backward.cu")
_RESIDENT_ROWS, _WARPS = 64, 8
_STAGES = 3  # More are no faster (H100, width 512).
_PANEL_ROW_BYTES, _STEP_BYTES, _ROWS_PER_PASS = 128, 32, 32
_POOL_BYTES = _WARPS * 32 * 16


def tiles(kernel: Pass, g: FlashGeometry, gpu: Gpu) -> Tiles:
    """They fit 99 KB."""
    has_room = demand(g) <= (5 if kernel is Pass.FORWARD else 3 if g.head_dim <= 512 else -1)
    streamed = 128 if has_room and g.dtype.itemsize == 2 else 64
    block_q, block_kv = (streamed, _RESIDENT_ROWS) if kernel is Pass.BACKWARD_KV else (_RESIDENT_ROWS, streamed)
    return Tiles(widest=576, block_q=block_q, block_kv=block_kv, warps=_WARPS, stages=_STAGES)


def forward(work: Work, lse: Mapping[str, Any]) -> list[Launch]:
    g = work.geometry
    params = {"operands": _operands(("query", "key"), None, "value"), "out": Pointer("out"), "lse": lse}
    constants = {"KV_IS_RESIDENT": False, "MIXED_DIM": g.value_dim}
    return [work.launch(FORWARD, params, _panels_bytes(work, g.value_dim) + _POOL_BYTES, constants)]


def backward_q(work: Work, terms: Mapping[str, Any]) -> list[Launch]:
    return [_gradient(work, "query", _operands(("query", "key"), ("d_out", "value"), "key"), terms)]


def backward_kv(work: Work, terms: Mapping[str, Any]) -> list[Launch]:
    scores, saved = ("key", "query"), {"terms": terms["saved"]}
    return [
        _gradient(work, "key", _operands(scores, ("value", "d_out"), "query") | saved, terms),
        _gradient(work, "value", _operands(scores, None, "d_out") | saved, terms),
    ]


def _gradient(work: Work, name: str, operands: Mapping[str, Any], terms: Mapping[str, Any]) -> Launch:
    g = work.geometry
    width = g.inputs[name].shape[-1]
    params = {
        "operands": operands,
        "gradient": Pointer(f"d_{name}"),
        "gradient_parts": work.parts.pointer(f"d_{name}_partials"),
        "terms": terms,
    }
    constants = {
        "KV_IS_RESIDENT": work.block_lists.kv_is_resident,
        "MIXES_WEIGHTS": name == "value",
        "MIXED_DIM": width,
    }
    return work.launch(BACKWARD, params, _panels_bytes(work, width) + terms_bytes(work.tiles, g), constants)


def _operands(scores: tuple[str, str], values: tuple[str, str] | None, mixed: str) -> dict[str, Pointer | None]:
    """`Operands`. A pair is held and streamed."""
    fields = ("resident_score", "streamed_score", "resident_value", "streamed_value", "mixed", "terms")
    names = (*scores, *(values or (None, None)), mixed, None)
    return {field: Pointer(name) if name else None for field, name in zip(fields, names, strict=True)}


def _panels_bytes(work: Work, mixed_dim: int) -> int:
    """`Panels::BYTES`."""
    t, element_bytes = work.tiles, work.geometry.dtype.itemsize
    mixed_rows = math.ceil(mixed_dim * element_bytes / _PANEL_ROW_BYTES) * _STEP_BYTES // element_bytes
    slot_rows = max(t.block_q + t.block_kv, mixed_rows + -mixed_rows % _ROWS_PER_PASS)
    return t.stages * slot_rows * _PANEL_ROW_BYTES + t.block_q * t.block_kv * element_bytes
