"""The Hopper kernels' tile sizes, tuned on an H100 SXM with 16,384 tokens at widths 64, 128 and 256.

They depend on widths and options alone, so that a new length compiles no new kernel. The kernels assert that they fit.
"""

import dataclasses
import math
import os

from jaxattn._backends.cuda.entry_point import Constants
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._plan import TensorMap
from jaxattn._problems import Shaped

PANEL_COLUMNS = 64
WARP_ROWS = 16
WARPGROUP_ROWS = 64
WARPGROUP_THREADS = 128
_RAGGED_ROWS = 2**30


def panels(width: int) -> int:
    return math.ceil(width / PANEL_COLUMNS)


def panel_map(name: str, array: Shaped, rows: int, *, stops_at_length: bool = False) -> TensorMap:
    """Moves `rows` rows of one panel of one head of a 16-bit [batch, length, heads, width] array.

    `stops_at_length` gives the form that `LoadMap` in sm90/tile.cuh describes, which loads zeros in place of padding.
    """
    batch, length, heads, width = array.shape
    row_bytes, box = 2 * heads * width, (PANEL_COLUMNS, rows, 1, 1)
    if not stops_at_length:
        return TensorMap(name, 2, (width, length, heads, batch), (row_bytes, 2 * width, length * row_bytes), box)
    sizes = (width, _RAGGED_ROWS, heads, batch * length + 1)
    return TensorMap(name, 2, sizes, (row_bytes, 2 * width, row_bytes), box, origin_bytes=_RAGGED_ROWS * row_bytes)


def load_map(g: Geometry, name: str, rows: int) -> TensorMap:
    """For a load that takes its coordinates from an `Origin`."""
    return panel_map(name, g.inputs[name], rows, stops_at_length=g.scoring.has_lengths)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    consumer_registers: int = 240

    def constants(self) -> Constants:
        # A watchdog turns a deadlock into an error, but would also fire on a GPU that is merely shared.
        watchdog = os.environ.get("JAXATTN_WATCHDOG") == "1"
        return {name.upper(): value for name, value in dataclasses.asdict(self).items()} | {"WATCHDOG": watchdog}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardTiles(Tiles):
    block_q: int = 128
    block_kv: int = 128
    q_stages: int = 2
    out_panels: int = 2
    """How many panels of its output a warp stages at a time."""
    early_weights: int = 0
    """How many weights a thread has spare registers to compute while the PV product of the block before runs."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardTiles(Tiles):
    holds_keys: bool
    held_rows: int
    step_rows: int = 64
    value_stages: int = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedTiles(BackwardTiles):
    holds_keys: bool = True
    held_rows: int = 128
    out_panels: int = 2
    delays_dq: bool = False
    stores_ds: bool = False
    """Whether dS goes to device memory too, for the gradient of a bias."""


def forward_tiles(g: Geometry) -> ForwardTiles:
    key_panels, value_panels, options = panels(g.head_dim), panels(g.value_dim), g.scoring
    # These options keep values of their own in registers: a bias a whole block of them.
    crowded = options.has_pattern or options.may_be_huge or g.problem.dropout_rate > 0
    early_weights = 0 if options.bias_bytes else 16 if options.may_be_huge or g.problem.dropout_rate else 32
    if key_panels == value_panels == 1:
        # The exponentials take as long as the products here, so a third warpgroup pays.
        three = ForwardTiles(block_q=192, consumer_registers=160, out_panels=1)
        return ForwardTiles(consumer_registers=232, out_panels=1) if crowded else three
    if value_panels <= 2 and options.bias_bytes < 4:
        if key_panels <= 2:
            return ForwardTiles(early_weights=early_weights)
        if key_panels == 3:
            return ForwardTiles(q_stages=1, out_panels=1, early_weights=early_weights)
    # 128 keys would overflow shared memory or, beside a wide output, the registers.
    return ForwardTiles(block_kv=32 if value_panels == 4 and options.bias_bytes == 4 else 64, q_stages=1)


def fused_tiles(g: Geometry) -> FusedTiles | None:
    """None where dK and dV of 64 keys do not fit one warpgroup's registers."""
    widest = panels(max(g.head_dim, g.value_dim))
    if widest == 1 and g.scoring.plain_weights and g.problem.mask_mod is None:
        return FusedTiles(step_rows=128, out_panels=1, delays_dq=True)
    return FusedTiles() if widest <= 2 else None


def key_tiles() -> BackwardTiles:
    return BackwardTiles(holds_keys=True, held_rows=64)


def query_tiles(head_dim: int, value_dim: int) -> BackwardTiles:
    # With eight panels between them, a second buffer for V would overflow shared memory.
    value_stages = 2 if panels(head_dim) + panels(value_dim) < 8 else 1
    return BackwardTiles(holds_keys=False, held_rows=128, value_stages=value_stages)
