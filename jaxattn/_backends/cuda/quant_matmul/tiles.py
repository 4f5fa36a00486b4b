"""Chooses how the GEMV kernel divides a quantised matrix among CTAs and warps."""

import dataclasses
import math
from collections.abc import Iterator

from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.quant_matmul.operands import RESERVED_BYTES, STEP, step_header_bytes
from jaxattn._quants.formats import Format

MAX_ROWS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    row_tiles: int
    """Row tiles in a CTA. Each is 16 rows of the matrix."""
    k_warps: int
    """Warps that divide one row tile's steps among them (split-K)."""
    stage_steps: int
    """Steps in one pipeline stage."""
    stages: int
    blocks_per_sm: int
    producers: int
    """Warps that only copy. If there are none, each warp fills stages of its own."""

    @property
    def features(self) -> int:
        return 16 * self.row_tiles

    @property
    def warps(self) -> int:
        return self.row_tiles * self.k_warps + self.producers


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Counts the shared memory that steps of 256 columns take. It mirrors `Stage` of quant_matmul/staging.cuh."""

    format: Format
    x_addends: int
    max_rows: int

    def shared_bytes(self, tiles: Tiles) -> int:
        headers = tiles.stage_steps * step_header_bytes(self.format)
        header_chunks = math.ceil((headers + 16 - math.gcd(headers, 16)) / 16) | 1
        row_bytes = tiles.stage_steps * STEP * self.format.quant_bits // 8 + 16 * header_chunks
        stage = tiles.features * row_bytes + tiles.stage_steps * self.x_addends * self.max_rows * 2 * STEP
        return stage * tiles.stages * (1 if tiles.producers else tiles.warps)


def choose(footprint: Footprint, matrices: int, out_features: int, steps: int, gpu: Gpu) -> Tiles:
    def fits(tiles: Tiles) -> bool:
        return tiles.blocks_per_sm * (footprint.shared_bytes(tiles) + RESERVED_BYTES) <= room

    room = gpu.shared_bytes + RESERVED_BYTES
    row_tiles = math.ceil(out_features / 16)
    candidates = (
        _for_one_row(matrices * row_tiles / gpu.sm_count, steps)
        if footprint.max_rows == 1
        else _for_several_rows(footprint, matrices, row_tiles, gpu)
    )
    return next(filter(fits, candidates))


# Both functions below yield the fastest tiles first, as measured on an H100 in bfloat16 with matrices from 1536 x 768
# to 65536 x 4096. The last tiles of each fit every GPU.


def _for_one_row(row_tiles_per_sm: float, steps: int) -> Iterator[Tiles]:
    if steps <= 8 and row_tiles_per_sm >= 7:  # Divided among four warps, such short rows would not fill the pipeline.
        for blocks_per_sm in (14, 10):
            yield Tiles(row_tiles=1, k_warps=1, stage_steps=1, stages=4, blocks_per_sm=blocks_per_sm, producers=0)
    for blocks_per_sm in (4, 3, 2, 1):
        yield Tiles(row_tiles=1, k_warps=4, stage_steps=1, stages=3, blocks_per_sm=blocks_per_sm, producers=0)


def _for_several_rows(footprint: Footprint, matrices: int, row_tiles: int, gpu: Gpu) -> Iterator[Tiles]:
    row_tiles_per_sm = matrices * row_tiles / gpu.sm_count

    def tall_ctas_fill_waves(blocks_per_sm: int) -> bool:
        waves = math.ceil(matrices * math.ceil(row_tiles / 7) / (blocks_per_sm * gpu.sm_count))
        return row_tiles_per_sm >= 0.9 * waves * blocks_per_sm * 7

    # Tall CTAs read x least often, but there are few of them to share among the SMs. If x has several addends, 16 warps
    # would not have enough registers.
    if footprint.x_addends == 1 and tall_ctas_fill_waves(2):
        for stages in (3, 2):
            yield Tiles(row_tiles=7, k_warps=1, stage_steps=2, stages=stages, blocks_per_sm=2, producers=1)
    if tall_ctas_fill_waves(1):
        k_warps = 2 if footprint.x_addends == 1 else 1
        yield Tiles(row_tiles=7, k_warps=k_warps, stage_steps=2, stages=3, blocks_per_sm=1, producers=k_warps)
    if row_tiles_per_sm <= 2:
        yield Tiles(row_tiles=1, k_warps=4, stage_steps=4, stages=3, blocks_per_sm=2, producers=1)
    ten_warps_spill = footprint.x_addends == 3 and gpu.arch >= 100
    for stage_steps, stages in ((4, 3), (2, 3), (2, 2))[ten_warps_spill:]:
        yield Tiles(
            row_tiles=2, k_warps=stage_steps, stage_steps=stage_steps, stages=stages, blocks_per_sm=1, producers=2
        )
