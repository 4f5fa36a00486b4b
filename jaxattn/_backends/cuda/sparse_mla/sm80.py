"""Plans sparse_mla/sm80/forward.cu and sparse_mla/sm80/backward.cu, for every GPU from Ampere on."""

import dataclasses
import math

import numpy as np

from jaxattn._backends.common.target import Target
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._backends.cuda.sparse_mla import lists
from jaxattn._plan import Plan
from jaxattn._problems import Arrays, Call, Mode, Shapes

FORWARD = EntryPoint("sparse_mla/sm80/forward.cu")
BACKWARD = EntryPoint("sparse_mla/sm80/backward.cu")

_WIDEST, _WIDEST_ROTARY = 1024, 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tiles:
    block_heads: int
    warps: int
    widest: int
    """The widest output or gradient for which the registers suffice."""
    stages: int = 3
    blocks_per_sm: int = 1

    def shared_bytes(self, dtype: np.dtype) -> int:
        """The kernels assert that they agree."""
        block_kv = 16 * self.warps
        weights = block_kv * (self.block_heads * dtype.itemsize + 16)
        notes = (self.warps + 2) * self.block_heads * 4
        return self.stages * (block_kv + self.block_heads) * lists.SLICE_BYTES + weights + notes


_FEW_HEADS = _Tiles(block_heads=16, warps=4, widest=_WIDEST + _WIDEST_ROTARY, stages=4, blocks_per_sm=2)
# By the size of an element. More heads in a tile gather each key fewer times. All fit in 99 KB.
_TILES = {
    2: (_Tiles(block_heads=64, warps=8, widest=576), _Tiles(block_heads=32, warps=8, widest=1152), _FEW_HEADS),
    4: (_Tiles(block_heads=32, warps=8, widest=576), _FEW_HEADS),
}


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if reason := lists.limits(call, shapes, target):
        return reason
    if (width := max(shapes[name].shape[-1] for name in ("key", "value") if name in shapes)) > _WIDEST:
        return f"the kernels take keys and values up to {_WIDEST} wide, not {width}"
    if (width := shapes["key_pe"].shape[-1]) > _WIDEST_ROTARY:
        return f"the kernels take rotary keys up to {_WIDEST_ROTARY} wide, not {width}"
    return None


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    return lists.run(call, arrays, target.cuda_gpu, _plan)


def _choose(g: lists.SparseGeometry) -> _Tiles:
    """The largest tile that the registers allow and the heads fill more than half of."""
    accumulated = g.widths[2] if g.mode is Mode.FORWARD else g.sum_widths["key"] + g.sum_widths["key_pe"]
    fitting = (t for t in _TILES[g.dtype.itemsize] if accumulated <= t.widest and 2 * g.heads_per_kv > t.block_heads)
    return next(fitting, _FEW_HEADS)


def _plan(g: lists.SparseGeometry) -> Plan:
    t = _choose(g)
    constants = {
        **g.constants(t.block_heads),
        "TRUE_FLOAT32": g.is_true_float32,
        "STAGES": t.stages,
        "BLOCKS_PER_SM": t.blocks_per_sm,
    }
    scale = {
        "per_item": g.optional("scale"),
        "value": g.problem.scale or 0.0,
        "lists_per_item": math.prod(g.inputs["indices"].shape[1:-1]),
    }
    launch = (FORWARD if g.mode is Mode.FORWARD else BACKWARD).launch(
        constants,
        g.params(t.block_heads) | {"scale": scale},
        blocks=g.tiles(t.block_heads),
        threads=32 * t.warps,
        shared_bytes=t.shared_bytes(g.dtype),
    )
    return g.plan(launch)
