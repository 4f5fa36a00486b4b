"""The portable kernels' tile sizes, and the shared memory that they take."""

import dataclasses
import enum

import jax
import numpy as np

from jaxattn._backends.cuda.flash import Geometry
from jaxattn._backends.target import Gpu

_CHUNK_BYTES = 16
_RESERVED_BYTES = 1024
"""The shared memory that the driver takes for each block."""


class Pass(enum.Enum):
    """The kernels, by the names of their files and entry points."""

    FORWARD = "flash_forward"
    BACKWARD_Q = "flash_backward_q"
    BACKWARD_KV = "flash_backward_kv"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    block_q: int
    block_kv: int
    warps: int
    stages: int = 1
    min_blocks: int = 1


def tile_bytes(rows: int, width: int, dtype: np.dtype) -> int:
    """`LoadedTile<rows, width>::BYTES` of sm80/tile.cuh."""
    row_bytes = width * dtype.itemsize
    padding = -row_bytes % (2 * _CHUNK_BYTES) + _CHUNK_BYTES if row_bytes % 128 else 0
    return rows * (row_bytes + padding)


def shared_bytes(kernel: Pass, tiles: Tiles, g: Geometry) -> int:
    """The kernels assert that they agree."""
    queries = tile_bytes(tiles.block_q, g.head_dim, g.dtype)
    cotangents = tile_bytes(tiles.block_q, g.value_dim, g.dtype)
    keys_and_values = tile_bytes(tiles.block_kv, g.head_dim, g.dtype) + tile_bytes(tiles.block_kv, g.value_dim, g.dtype)
    if kernel is Pass.FORWARD:
        return queries + tiles.stages * keys_and_values
    if kernel is Pass.BACKWARD_Q:
        return queries + cotangents + tiles.stages * keys_and_values
    weights = tiles.block_kv * tiles.block_q * g.dtype.itemsize
    references_and_deltas = 2 * tiles.block_q * 4
    return keys_and_values + 2 * queries + cotangents + weights + references_and_deltas


def blocks_per_sm(kernel: Pass, tiles: Tiles, g: Geometry, gpu: Gpu) -> int:
    """How many blocks an SM holds at least. Its registers suffice for eight warps, whatever they use."""
    by_memory = (gpu.shared_bytes + _RESERVED_BYTES) // (shared_bytes(kernel, tiles, g) + _RESERVED_BYTES)
    return min(by_memory, 8 // tiles.warps)


def is_true_float32(g: Geometry) -> bool:
    return g.dtype == np.float32 and g.problem.precision == jax.lax.Precision.HIGHEST


# For each kernel and element size: the widest accumulator that the registers hold, and the tiles.
_TABLE = {
    (Pass.FORWARD, 2): [
        (128, Tiles(block_q=128, block_kv=64, warps=4)),
        (256, Tiles(block_q=128, block_kv=64, warps=8)),
        (256, Tiles(block_q=64, block_kv=32, warps=4)),
    ],
    (Pass.BACKWARD_Q, 2): [
        (128, Tiles(block_q=128, block_kv=32, warps=4)),
        (256, Tiles(block_q=128, block_kv=32, warps=8)),
        (256, Tiles(block_q=64, block_kv=16, warps=4)),
    ],
    (Pass.BACKWARD_KV, 2): [
        (128, Tiles(block_q=64, block_kv=64, warps=4)),
        (256, Tiles(block_q=64, block_kv=64, warps=8)),
        (256, Tiles(block_q=32, block_kv=32, warps=4)),
    ],
    (Pass.FORWARD, 4): [
        (128, Tiles(block_q=128, block_kv=32, warps=4)),
        (256, Tiles(block_q=64, block_kv=16, warps=4)),
    ],
    (Pass.BACKWARD_Q, 4): [
        (128, Tiles(block_q=64, block_kv=32, warps=4)),
        (256, Tiles(block_q=32, block_kv=16, warps=2)),
    ],
    (Pass.BACKWARD_KV, 4): [
        (128, Tiles(block_q=16, block_kv=64, warps=8)),
        (256, Tiles(block_q=16, block_kv=16, warps=2)),
    ],
}


def choose(kernel: Pass, g: Geometry, gpu: Gpu) -> Tiles:
    """Of the tiles that fit, the first with which an SM holds the most warps."""
    width = {Pass.FORWARD: g.value_dim, Pass.BACKWARD_Q: g.head_dim}.get(kernel, max(g.head_dim, g.value_dim))
    candidates = [tiles for widest, tiles in _TABLE[kernel, g.dtype.itemsize] if width <= widest]
    return max(candidates, key=lambda tiles: tiles.warps * blocks_per_sm(kernel, tiles, g, gpu))
