"""How decode/decode.cu gives heads, rows and columns to its warps, and how it fills shared memory."""

import dataclasses
import math

from jaxattn._backends.cuda.decode.geometry import Geometry
from jaxattn._backends.target import Gpu

_WARPS_PER_SM = 8
"""So many can have all the registers that they can name."""
_RESERVED_BYTES = 1024
"""Of shared memory, for each block."""
_MOST_STAGES = 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    head_warps: int
    row_warps: int
    column_warps: int
    lane_rows: int
    """1 if eight rows are enough for a warp, and 2 for sixteen."""
    block_kv: int
    stages: int
    blocks_per_sm: int

    @property
    def warps(self) -> int:
        return self.head_warps * self.row_warps * self.column_warps

    def row_tiles(self, g: Geometry) -> int:
        return math.ceil(g.rows_per_kv / (16 * self.row_warps))

    def stage_bytes(self, g: Geometry) -> int:
        def token_bytes(width_bytes: int) -> int:
            slice_bytes = math.ceil(width_bytes / self.column_warps / 32) * 32
            return math.ceil(self.head_warps * self.column_warps * slice_bytes / 128) * 128

        widths = [g.head_dim * g.key_dtype.itemsize, g.rotary_dim * g.dtype.itemsize]
        widths += [] if g.key_is_value else [g.value_dim * g.value_dtype.itemsize]
        return self.block_kv * sum(map(token_bytes, widths))

    def shared_bytes(self, g: Geometry) -> int:
        table = 2 * max(self.stages - 1, 1) * self.block_kv * 4
        exchange = self.warps * 8 * self.lane_rows * self.block_kv * 4 if self.column_warps > 1 else 0
        return self.stages * self.stage_bytes(g) + table + exchange


def choose(g: Geometry, gpu: Gpu) -> Tiles:
    """It depends on no length and not on the batch, so neither does the compiled kernel."""
    # A warp has registers for 320 bytes of each query's row, and for sums of 256 bytes of each value's.
    slices = max((g.head_dim + g.rotary_dim) * g.dtype.itemsize / 320, g.value_dim * g.dtype.itemsize / 256)
    column_warps = _power_of_two(slices)
    row_warps = min(_power_of_two(g.rows_per_kv / 16), _WARPS_PER_SM // column_warps)
    head_warps = math.gcd(g.kv_heads, max(4 // (row_warps * column_warps), 1))
    tiles = Tiles(
        head_warps=head_warps,
        row_warps=row_warps,
        column_warps=column_warps,
        lane_rows=1 if g.rows_per_kv <= 8 else 2,
        block_kv=16,
        stages=1,
        blocks_per_sm=1,
    )
    if tiles.stage_bytes(g) <= 5 * 1024 * head_warps * column_warps:
        wider = dataclasses.replace(tiles, block_kv=32)
        tiles = wider if _with_most_stages(wider, g, gpu).stages >= 3 else tiles
    blocks = _WARPS_PER_SM // tiles.warps
    while blocks > 1 and _with_most_stages(dataclasses.replace(tiles, blocks_per_sm=blocks), g, gpu).stages < 3:
        blocks -= 1
    return _with_most_stages(dataclasses.replace(tiles, blocks_per_sm=blocks), g, gpu)


def _with_most_stages(tiles: Tiles, g: Geometry, gpu: Gpu) -> Tiles:
    room = (gpu.shared_bytes + _RESERVED_BYTES) // tiles.blocks_per_sm - _RESERVED_BYTES
    deeper = (dataclasses.replace(tiles, stages=stages) for stages in range(_MOST_STAGES, 1, -1))
    return next((each for each in deeper if each.shared_bytes(g) <= room), tiles)


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()
