"""Chooses how decode/sm80/split_kv.cu divides keys, heads, rows and columns among warps, and sizes its stages."""

import dataclasses
import math

from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.decode.geometry import DecodeGeometry

_MAX_WARPS = 8
"""This many warps on an SM can each have the maximum number of registers."""
_READING_WARPS = 4
"""The number of warps on an SM that read distinct data. Twice as many read no faster on an H100."""
_STEP_BYTES = 10 * 1024
"""The most that one of those warps reads in a step."""
_BYTES_IN_FLIGHT = 64 * 1024
"""The loads that each SM keeps in flight. On an H100, 160 KiB are 1 to 3% slower."""
_MAX_STAGES = 6
_LINE_BYTES = 128
_RESERVED_BYTES = 1024
"""The shared memory that CUDA reserves for each CTA."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    key_warps: int
    head_warps: int
    row_warps: int
    column_warps: int
    lane_rows: int
    """The rows that a lane holds: 1 if eight rows are enough for a warp, and 2 for sixteen."""
    block_kv: int
    stages: int

    @property
    def warps(self) -> int:
        return self.key_warps * self.head_warps * self.row_warps * self.column_warps

    def row_tiles(self, g: DecodeGeometry) -> int:
        return math.ceil(g.rows_per_kv / (16 * self.row_warps))

    def head_tiles(self, g: DecodeGeometry) -> int:
        """Returns how many CTAs it takes to cover all the heads and rows of one split."""
        return g.kv_heads // self.head_warps * self.row_tiles(g)

    def stage_bytes(self, g: DecodeGeometry) -> int:
        def token_bytes(width_bytes: int) -> int:
            return math.ceil(self.head_warps * self.column_warps * self._slice_bytes(width_bytes) / 128) * 128

        widths = [g.head_dim * g.key_dtype.itemsize, g.rotary_dim * g.dtype.itemsize]
        widths += [] if g.key_is_value else [g.value_dim * g.value_dtype.itemsize]
        return self.block_kv * sum(map(token_bytes, widths))

    def shared_bytes(self, g: DecodeGeometry) -> int:
        table = (2 * max(self.stages - 1, 1) + 1) * self.block_kv * 4
        partition_warps, rows = self.warps // self.key_warps, 8 * self.lane_rows
        exchange = partition_warps * rows * self.block_kv * 4 if self.column_warps > 1 else 0
        columns = self._slice_bytes(g.value_dim * g.value_dtype.itemsize) // g.value_dtype.itemsize
        merge = (self.warps - partition_warps) * rows * (columns + 8) * 4
        return max(self.stages * self.stage_bytes(g) + table + exchange, merge)

    def two_ctas_fit(self, g: DecodeGeometry, gpu: Gpu) -> bool:
        """Whether an SM has room for two CTAs."""
        return 2 * self.warps <= _MAX_WARPS and 2 * self.shared_bytes(g) + _RESERVED_BYTES <= gpu.shared_bytes

    def _slice_bytes(self, width_bytes: int) -> int:
        return math.ceil(width_bytes / self.column_warps / 32) * 32


def choose(g: DecodeGeometry, gpu: Gpu) -> Tiles:
    """The choice depends on neither the lengths nor the batch size, so the compiled kernel does not either."""
    columns = _column_warps(g)
    rows = min(_power_of_two(g.rows_per_kv / 16), _MAX_WARPS // columns)
    spare = max(min(_READING_WARPS // columns, _MAX_WARPS // (rows * columns)), 1)
    # The fewer heads a CTA has, the fewer splits a sequence needs. But a token should fill a cache line.
    heads = math.gcd(g.kv_heads, spare, _power_of_two(_LINE_BYTES / max(g.head_dim * g.key_dtype.itemsize, 1)))
    smallest = Tiles(
        key_warps=spare // heads,
        head_warps=heads,
        row_warps=rows,
        column_warps=columns,
        lane_rows=1 if g.rows_per_kv <= 8 else 2,
        block_kv=16 * spare // heads,
        stages=1,
    )
    # With 16 rows, the scores of 64 keys and their biases would not fit in the registers. Also, `block_kv` may not
    # exceed the number of threads, since each looks up one token's page.
    for warp_kv in (64, 32) if smallest.lane_rows == 1 and smallest.key_warps <= 2 else (32,):
        tiles = _with_stages(dataclasses.replace(smallest, block_kv=warp_kv * smallest.key_warps), g, gpu)
        if tiles.stage_bytes(g) <= _STEP_BYTES * spare * columns and tiles.stages >= 3:
            return tiles
    return _with_stages(smallest, g, gpu)


def most_rows(g: DecodeGeometry) -> int:
    """Returns the most rows of one KV head that a CTA can hold."""
    return 16 * (_MAX_WARPS // _column_warps(g))


def choose_for_long_rows(g: DecodeGeometry, gpu: Gpu) -> Tiles:
    """Chooses for tiles that are bound by the tensor cores. They gain from long steps, which have fewer barriers."""
    shortest = choose(g, gpu)
    for warp_kv in (64, 32) if g.dtype.itemsize == 2 and not g.options.has_unbounded_scores else (32,):
        tiles = _with_stages(dataclasses.replace(shortest, block_kv=warp_kv * shortest.key_warps, stages=1), g, gpu)
        if tiles.stages >= 2 and tiles.block_kv <= 32 * tiles.warps:
            return tiles
    return shortest


def _column_warps(g: DecodeGeometry) -> int:
    # A warp has registers for 320 bytes of each row of Q, and for the accumulators of 256 bytes of each row of V.
    slices = max((g.head_dim + g.rotary_dim) * g.dtype.itemsize / 320, g.value_dim * g.dtype.itemsize / 256)
    return _power_of_two(slices)


def _with_stages(tiles: Tiles, g: DecodeGeometry, gpu: Gpu) -> Tiles:
    """Adds the stages that `_BYTES_IN_FLIGHT` needs, as far as they fit. One is in use while the others load."""
    in_flight = math.ceil(_BYTES_IN_FLIGHT / max(tiles.stage_bytes(g), 1))
    deeper = (dataclasses.replace(tiles, stages=n) for n in range(min(max(in_flight + 1, 3), _MAX_STAGES), 1, -1))
    return next((each for each in deeper if each.shared_bytes(g) <= gpu.shared_bytes), tiles)


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()
