"""Chooses the tile sizes of the materialized kernels, and counts the shared memory that a tile takes."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    max_depth: int
    """The most columns of the head dim that the softmax kernels keep in shared memory at a time."""

    @property
    def threads(self) -> int:
        return 2 * self.rows  # A warp has 16 rows.

    def depth(self, head_dim: int) -> int:
        """Returns `DEPTH` of materialized/rows.cuh for a GEMM that sums over `head_dim` columns."""
        return min(self.max_depth, 64 if head_dim <= 64 else 128)


# The keys are element sizes. Even with two staging tiles a warp, every kernel stays under 99 KB of shared memory.
_TILES = {
    2: Tiles(rows=128, columns=64, max_depth=128),
    4: Tiles(rows=64, columns=64, max_depth=64),
    8: Tiles(rows=64, columns=32, max_depth=32),
}
# With two CTAs of 128 rows on an SM a thread has 128 registers, and a bias, a mask or the scale's gradient would spill.
_TILES_WITH_MORE_REGISTERS = _TILES | {2: Tiles(rows=64, columns=64, max_depth=128)}


def choose(dtype: np.dtype, *, needs_more_registers: bool = False) -> Tiles:
    return (_TILES_WITH_MORE_REGISTERS if needs_more_registers else _TILES)[dtype.itemsize]


def tile_bytes(rows: int, columns: int, dtype: np.dtype) -> int:
    """Mirrors `Tile<rows, columns>::BYTES` of arch/sm80/tile.cuh."""
    return rows * (columns * dtype.itemsize + 16)
