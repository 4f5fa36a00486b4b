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

_MAX_HEAD_DIM, _MAX_ROTARY_DIM = 1024, 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tiles:
    block_heads: int
    warps: int
    max_columns: int
    """The most columns of output or dQ for which the registers suffice."""
    stages: int = 3
    ctas_per_sm: int = 1

    def shared_bytes(self, dtype: np.dtype) -> int:
        """Returns the size of a CTA's shared memory. The kernels assert that they count the same."""
        block_kv = 16 * self.warps
        scores = block_kv * (self.block_heads * dtype.itemsize + 16)
        stats = (self.warps + 2) * self.block_heads * 4
        return self.stages * (block_kv + self.block_heads) * lists.SLICE_BYTES + scores + stats


_FEW_HEADS = _Tiles(block_heads=16, warps=4, max_columns=_MAX_HEAD_DIM + _MAX_ROTARY_DIM, stages=4, ctas_per_sm=2)
# The candidates are keyed by element size. More heads in a tile gather each key fewer times. All fit in 99 KB.
_TILES = {
    2: (
        _Tiles(block_heads=64, warps=8, max_columns=576),
        _Tiles(block_heads=32, warps=8, max_columns=1152),
        _FEW_HEADS,
    ),
    4: (_Tiles(block_heads=32, warps=8, max_columns=576), _FEW_HEADS),
}


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if reason := lists.limits(call, shapes, target):
        return reason
    if (dim := max(shapes[name].shape[-1] for name in ("key", "value") if name in shapes)) > _MAX_HEAD_DIM:
        return f"the kernels take key and value head dims up to {_MAX_HEAD_DIM}, not {dim}"
    if (dim := shapes["key_pe"].shape[-1]) > _MAX_ROTARY_DIM:
        return f"the kernels take rotary head dims up to {_MAX_ROTARY_DIM}, not {dim}"
    return None


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    return lists.run(call, arrays, target.cuda_gpu, _plan)


def _choose(g: lists.SparseGeometry) -> _Tiles:
    """Chooses the largest tile that the registers allow and that the heads fill more than half of."""
    accumulated = g.value_dim if g.mode is Mode.FORWARD else g.sum_widths["key"] + g.sum_widths["key_pe"]
    fitting = (
        t for t in _TILES[g.dtype.itemsize] if accumulated <= t.max_columns and 2 * g.heads_per_kv > t.block_heads
    )
    return next(fitting, _FEW_HEADS)


def _plan(g: lists.SparseGeometry) -> Plan:
    t = _choose(g)
    constants = {
        **g.constants(t.block_heads),
        "TRUE_FLOAT32": g.is_true_float32,
        "STAGES": t.stages,
        "CTAS_PER_SM": t.ctas_per_sm,
    }
    scale = {
        "per_sequence": g.optional("scale"),
        "value": g.problem.scale or 0.0,
        "lists_per_sequence": math.prod(g.inputs["indices"].shape[1:-1]),
    }
    launch = (FORWARD if g.mode is Mode.FORWARD else BACKWARD).launch(
        constants,
        g.params(t.block_heads) | {"scale": scale},
        blocks=g.tiles(t.block_heads),
        threads=32 * t.warps,
        shared_bytes=t.shared_bytes(g.dtype),
    )
    return g.plan(launch)
