"""Chooses the tiles of the portable GEMM kernel of `gguf.matmul`."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.quant_matmul.gemm.tiles import STEP_PANELS, Shape, Tiles
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch

KERNEL = EntryPoint("quant_matmul/sm80/gemm.cu")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PortableTiles(Tiles):
    warp_tiles: int
    """The row tiles of each warp, which share what it loads of `x`."""

    def launch(self, shape: Shape, constants: Constants, gemm: Mapping[str, Any], blocks: int) -> Launch:
        threads, shared_bytes = 2 * self.w_rows // self.warp_tiles, self.shared_bytes(shape)
        return KERNEL.launch(constants, {"gemm": gemm}, blocks=blocks, threads=threads, shared_bytes=shared_bytes)


def choose(shape: Shape, gpu: Gpu) -> Tiles:
    return next(tiles for tiles in _candidates(shape, gpu) if tiles.fits(shape, gpu))


def _candidates(shape: Shape, gpu: Gpu) -> Iterator[Tiles]:
    """Yields the fastest tiles first, as measured on an H100. The last fit every GPU."""

    def ctas_per_tile(x_rows: int) -> float:
        return 2 * gpu.sm_count / (shape.x_tiles(x_rows) * math.ceil(shape.out_features / 128))

    # A tile that many CTAs divide had better be small, because its owner has to read all their sums.
    x_rows = shape.x_rows(128 if shape.w_addends == 1 and ctas_per_tile(128) <= 2 else 64)
    sizes = ((128, 2), (128, 1)) if ctas_per_tile(x_rows) <= 4 else ((64, 2),)
    for w_rows, blocks_per_sm in (*sizes, (64, 1)):
        warp_tiles = 2 if w_rows == 128 and shape.w_addends == 1 else 1
        for x_panels, x_stages in ((4, 3), (2, 3), (1, 3), (1, 2)):
            yield PortableTiles(
                x_rows=x_rows,
                w_rows=w_rows,
                warp_tiles=warp_tiles,
                x_panels=x_panels,
                x_stages=x_stages,
                w_stages=math.ceil((x_stages - 1) * x_panels / STEP_PANELS) + 1,
                blocks_per_sm=blocks_per_sm,
            )
