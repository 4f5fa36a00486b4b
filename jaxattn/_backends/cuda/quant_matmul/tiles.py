"""How the matrix-vector kernel divides a quantised matrix among blocks and warps."""

import dataclasses
import math
from collections.abc import Iterator

from jaxattn._backends.common.target import Gpu
from jaxattn._quants.formats import Format

MAX_ROWS = 8
STEP = 256
_RESERVED_BYTES = 1024  # What the driver takes for each block.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    strips: int
    """Of 16 rows of the matrix, in a block."""
    depth_warps: int
    """They share a strip's steps."""
    run: int
    """Steps in a stage."""
    stages: int
    blocks_per_sm: int
    producers: int
    """Warps that only copy. With none, each warp has stages of its own."""

    @property
    def features(self) -> int:
        return 16 * self.strips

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

    def shared_bytes(self, tiles: Tiles) -> int:
        headers = tiles.run * self.header_bytes
        header_chunks = math.ceil((headers + 16 - math.gcd(headers, 16)) / 16) | 1
        row_bytes = tiles.run * STEP * self.format.quant_bits // 8 + 16 * header_chunks
        stage = tiles.features * row_bytes + tiles.run * self.terms * self.max_rows * 2 * STEP
        return stage * tiles.stages * (1 if tiles.producers else tiles.warps)


def choose(footprint: Footprint, matrices: int, out_features: int, gpu: Gpu) -> Tiles:
    def fits(tiles: Tiles) -> bool:
        return tiles.blocks_per_sm * (footprint.shared_bytes(tiles) + _RESERVED_BYTES) <= room

    room = gpu.shared_bytes + _RESERVED_BYTES
    strips = math.ceil(out_features / 16)
    candidates = _for_one_row() if footprint.max_rows == 1 else _for_several_rows(footprint, matrices, strips, gpu)
    return next(filter(fits, candidates))


# Best first, as measured on an H100 in bfloat16, from 1536 x 768 to 65536 x 4096. The last of each fits every GPU.


def _for_one_row() -> Iterator[Tiles]:
    for blocks_per_sm in (4, 3, 2, 1):
        yield Tiles(strips=1, depth_warps=4, run=1, stages=3, blocks_per_sm=blocks_per_sm, producers=0)


def _for_several_rows(footprint: Footprint, matrices: int, strips: int, gpu: Gpu) -> Iterator[Tiles]:
    strips_per_sm = matrices * strips / gpu.sm_count

    def tall_blocks_fill_waves(blocks_per_sm: int) -> bool:
        waves = math.ceil(matrices * math.ceil(strips / 7) / (blocks_per_sm * gpu.sm_count))
        return strips_per_sm >= 0.9 * waves * blocks_per_sm * 7

    # Tall blocks read x least often, but there are few of them to share among the SMs. With several terms, 16 warps
    # would not have enough registers.
    if footprint.terms == 1 and tall_blocks_fill_waves(2):
        for stages in (3, 2):
            yield Tiles(strips=7, depth_warps=1, run=2, stages=stages, blocks_per_sm=2, producers=1)
    if tall_blocks_fill_waves(1):
        depth_warps = 2 if footprint.terms == 1 else 1
        yield Tiles(strips=7, depth_warps=depth_warps, run=2, stages=3, blocks_per_sm=1, producers=depth_warps)
    if strips_per_sm <= 2:
        yield Tiles(strips=1, depth_warps=4, run=4, stages=3, blocks_per_sm=2, producers=1)
    for run, stages in ((4, 3), (2, 3), (2, 2)):
        yield Tiles(strips=2, depth_warps=run, run=run, stages=stages, blocks_per_sm=1, producers=2)
