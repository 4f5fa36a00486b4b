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
RAGGED_ROWS = 2**30  # This must equal RAGGED_ROWS in ptx/sm90.cuh.


def panels(width: int) -> int:
    return math.ceil(width / PANEL_COLUMNS)


def panel_map(name: str, array: Shaped, rows: int, *, stops_at_length: bool = False) -> TensorMap:
    """The tensor map of a 16-bit [batch, length, matrices, width] array, whose box is `rows` rows of one panel.

    With `stops_at_length` it is a `RaggedMap`, which loads zeros past a row count that the kernel chooses. Its row axis
    is `RAGGED_ROWS` long and begins that many rows before the buffer, and its batch axis advances by one row. So the
    kernel can shift any run of rows to end where the row axis does.
    """
    batch, length, matrices, width = array.shape
    row_bytes, box = 2 * matrices * width, (PANEL_COLUMNS, rows, 1, 1)
    if not stops_at_length:
        return TensorMap(name, 2, (width, length, matrices, batch), (row_bytes, 2 * width, length * row_bytes), box)
    sizes = (width, RAGGED_ROWS, matrices, batch * length + 1)
    return TensorMap(name, 2, sizes, (row_bytes, 2 * width, row_bytes), box, origin_bytes=RAGGED_ROWS * row_bytes)


def matrix_map(name: str, array: Shaped) -> TensorMap:
    """The tensor map of a 16-bit [batch, matrices, rows, columns] array, whose box is a warp's rows of one panel."""
    sizes = array.shape[::-1]
    strides = tuple(2 * math.prod(sizes[:axis]) for axis in (1, 2, 3))
    return TensorMap(name, 2, sizes, strides, (PANEL_COLUMNS, WARP_ROWS, 1, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A kernel's tuning. Each field, a subclass's too, becomes a constant of the kernel, in capitals."""

    consumer_registers: int = 240

    def constants(self) -> Constants:
        # A watchdog turns a deadlock into an error, but would also fire on a GPU that is merely shared.
        watchdog = os.environ.get("JAXATTN_WATCHDOG") == "1"
        return {name.upper(): value for name, value in dataclasses.asdict(self).items()} | {"WATCHDOG": watchdog}
