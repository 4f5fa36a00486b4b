"""The host's side of arch/sm90: tile sizes, TMA tensor maps, and the constants of a warp-specialised pipeline."""

import dataclasses
import math
import os

from jaxattn._backends.common.constants import Constants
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

    `stops_at_length` gives the form that `LoadMap` in attention/sm90/load_map.cuh describes, which loads zeros in place of padding.
    """
    batch, length, heads, width = array.shape
    row_bytes, box = 2 * heads * width, (PANEL_COLUMNS, rows, 1, 1)
    if not stops_at_length:
        return TensorMap(name, 2, (width, length, heads, batch), (row_bytes, 2 * width, length * row_bytes), box)
    sizes = (width, _RAGGED_ROWS, heads, batch * length + 1)
    return TensorMap(name, 2, sizes, (row_bytes, 2 * width, row_bytes), box, origin_bytes=_RAGGED_ROWS * row_bytes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Each field, a subclass's too, becomes a constant of the kernel, in capitals."""

    consumer_registers: int = 240

    def constants(self) -> Constants:
        # A watchdog turns a deadlock into an error, but would also fire on a GPU that is merely shared.
        watchdog = os.environ.get("JAXATTN_WATCHDOG") == "1"
        return {name.upper(): value for name, value in dataclasses.asdict(self).items()} | {"WATCHDOG": watchdog}
