"""How the matrix-vector kernel divides a quantised matrix among blocks and warps."""

import dataclasses
import math

from jaxattn._backends.target import Gpu
from jaxattn._quants.formats import Format

MAX_ROWS = 8
STEP = 256
_RESERVED_BYTES = 1024  # What the driver takes for each block.


@dataclasses.dataclass(frozen=True)
class Tiles:
    strips: int
    """Of 16 rows of the matrix, in a block."""
    depth_warps: int
    """They share a strip's steps."""
    run: int
    """Steps in a stage."""
    stages: int
    blocks_per_sm: int
    producers: int = 1

    @property
    def warps(self) -> int:
        return self.strips * self.depth_warps + self.producers


@dataclasses.dataclass(frozen=True)
class Footprint:
    """What steps of 256 columns take in shared memory."""

    format: Format
    terms: int
    max_rows: int

    @property
    def header_bytes(self) -> int:
        return 2 * self.format.header_size * STEP // self.format.block

    def stage_bytes(self, strips: int, run: int) -> int:
        headers = run * self.header_bytes
        header_chunks = math.ceil((headers + 16 - math.gcd(headers, 16)) / 16) | 1
        row_bytes = run * STEP * self.format.quant_bits // 8 + 16 * header_chunks
        return strips * 16 * row_bytes + run * self.terms * self.max_rows * 2 * STEP


def choose(footprint: Footprint, matrices: int, out_features: int, in_features: int, gpu: Gpu) -> Tiles:
    strips_per_sm = matrices * math.ceil(out_features / 16) / gpu.sm_count
    for tiles in _candidates(footprint, strips_per_sm):
        needed = tiles.stages * footprint.stage_bytes(tiles.strips, tiles.run) + _RESERVED_BYTES
        if fitting := min((gpu.shared_bytes + _RESERVED_BYTES) // needed, tiles.blocks_per_sm):
            return dataclasses.replace(tiles, blocks_per_sm=fitting)
    raise AssertionError


def _candidates(footprint: Footprint, strips_per_sm: float) -> list[Tiles]:
    if footprint.max_rows == 1:
        return [Tiles(1, 4, 4, 3, 4)]
    return (
        [Tiles(7, 1, 2, 2, 2), Tiles(7, 1, 1, 2, 2)]
        if strips_per_sm > 4
        else [Tiles(2, 4, 4, 2, 1), Tiles(2, 2, 2, 2, 1)]
    )
