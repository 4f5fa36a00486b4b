"""The portable kernels' tile sizes, and the shared memory that they take."""

import dataclasses
import enum
import math

import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu

_CHUNK_BYTES = 16
_RESERVED_BYTES = 1024
"""The shared memory that the driver takes for each block."""


class Pass(enum.Enum):
    """The kernels, by the names of their files."""

    FORWARD = "forward"
    BACKWARD_Q = "backward_dq"
    BACKWARD_KV = "backward_dkv"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    widest: int
    """The widest output or gradient for which the registers suffice."""
    room: float = math.inf
    """The most `demand` for which they do."""
    block_q: int
    block_kv: int
    warps: int
    stages: int = 1
    """Of keys and values; BACKWARD_KV has none."""
    blocks_per_sm: int = 1
    """So many blocks must fit an SM together."""


# In order of speed on an H100 (causal, 4096 tokens). The last of each list fits widths up to 256 into 99 KB.
_SIXTEEN_BITS = {
    Pass.FORWARD: (
        Tiles(widest=64, room=1, block_q=128, block_kv=48, warps=4, stages=2, blocks_per_sm=3),
        Tiles(widest=64, room=5, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=3),
        Tiles(widest=64, room=9, block_q=128, block_kv=64, warps=4, stages=2, blocks_per_sm=2),
        Tiles(widest=128, room=1, block_q=128, block_kv=48, warps=4, stages=2, blocks_per_sm=2),
        Tiles(widest=128, room=5, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=2),
        Tiles(widest=128, room=5, block_q=128, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(widest=128, room=9, block_q=64, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(widest=256, room=5, block_q=64, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(widest=256, room=5, block_q=128, block_kv=64, warps=8),
        Tiles(widest=256, block_q=64, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(widest=256, block_q=128, block_kv=32, warps=8),
    ),
    Pass.BACKWARD_Q: (
        Tiles(widest=64, room=2, block_q=128, block_kv=64, warps=4, stages=2, blocks_per_sm=2),
        Tiles(widest=64, room=3, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=2),
        Tiles(widest=64, room=5, block_q=64, block_kv=64, warps=4, stages=2, blocks_per_sm=3),
        Tiles(widest=128, room=2, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=2),
        Tiles(widest=128, room=2, block_q=128, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(widest=128, room=9, block_q=64, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(widest=128, block_q=64, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(widest=256, room=3, block_q=128, block_kv=64, warps=8),
        Tiles(widest=256, block_q=64, block_kv=32, warps=4),
    ),
    Pass.BACKWARD_KV: (
        Tiles(widest=64, room=0, block_q=64, block_kv=64, warps=4, blocks_per_sm=3),
        Tiles(widest=64, room=3, block_q=32, block_kv=64, warps=4, blocks_per_sm=3),
        Tiles(widest=64, block_q=32, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(widest=128, room=1, block_q=64, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(widest=128, room=3, block_q=48, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(widest=128, room=5, block_q=32, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(widest=128, room=5, block_q=32, block_kv=128, warps=8),
        Tiles(widest=128, block_q=32, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(widest=256, room=5, block_q=64, block_kv=64, warps=8),
        Tiles(widest=256, block_q=32, block_kv=64, warps=8),
        Tiles(widest=256, block_q=32, block_kv=32, warps=4),
    ),
}
_TF32 = {
    Pass.FORWARD: (
        Tiles(widest=64, room=3, block_q=128, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(widest=64, block_q=128, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(widest=128, room=1, block_q=256, block_kv=48, warps=8),
        Tiles(widest=128, room=3, block_q=256, block_kv=32, warps=8),
        Tiles(widest=256, block_q=128, block_kv=32, warps=8),
        Tiles(widest=256, block_q=64, block_kv=16, warps=4),
    ),
    Pass.BACKWARD_Q: (
        Tiles(widest=64, room=1, block_q=128, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(widest=128, room=1, block_q=128, block_kv=32, warps=4, stages=2),
        Tiles(widest=128, room=1, block_q=128, block_kv=32, warps=4),
        Tiles(widest=128, room=5, block_q=128, block_kv=64, warps=8),
        Tiles(widest=128, block_q=128, block_kv=32, warps=8),
        Tiles(widest=256, block_q=64, block_kv=32, warps=4),
        Tiles(widest=256, block_q=32, block_kv=16, warps=2),
    ),
    Pass.BACKWARD_KV: (
        Tiles(widest=64, room=1, block_q=64, block_kv=128, warps=8),
        Tiles(widest=64, block_q=32, block_kv=128, warps=8),
        Tiles(widest=128, room=3, block_q=32, block_kv=128, warps=8),
        Tiles(widest=128, block_q=16, block_kv=64, warps=4),
        Tiles(widest=256, block_q=16, block_kv=64, warps=8),
        Tiles(widest=256, block_q=16, block_kv=32, warps=4),
        Tiles(widest=256, block_q=16, block_kv=16, warps=2),
    ),
}
_TRUE_FLOAT32 = {
    Pass.FORWARD: (
        Tiles(widest=256, block_q=128, block_kv=16, warps=8),
        Tiles(widest=256, block_q=64, block_kv=16, warps=4),
    ),
    Pass.BACKWARD_Q: (
        Tiles(widest=256, block_q=128, block_kv=16, warps=8),
        Tiles(widest=256, block_q=64, block_kv=16, warps=4),
        Tiles(widest=256, block_q=32, block_kv=16, warps=2),
    ),
    Pass.BACKWARD_KV: (
        Tiles(widest=256, block_q=16, block_kv=64, warps=8),
        Tiles(widest=256, block_q=16, block_kv=32, warps=4),
        Tiles(widest=256, block_q=16, block_kv=16, warps=2),
    ),
}


def tile_bytes(rows: int, width: int, dtype: np.dtype) -> int:
    """`LoadedTile<rows, width>::BYTES` of arch/sm80/tile.cuh."""
    row_bytes = width * dtype.itemsize
    padding = -row_bytes % (2 * _CHUNK_BYTES) + _CHUNK_BYTES if row_bytes % 128 else 0
    return rows * (row_bytes + padding)


def shared_bytes(kernel: Pass, tiles: Tiles, g: FlashGeometry) -> int:
    """The kernels assert that they agree."""
    queries = tile_bytes(tiles.block_q, g.head_dim, g.dtype)
    cotangents = tile_bytes(tiles.block_q, g.value_dim, g.dtype)
    keys_and_values = tile_bytes(tiles.block_kv, g.head_dim, g.dtype) + tile_bytes(tiles.block_kv, g.value_dim, g.dtype)
    if kernel is Pass.FORWARD:
        return queries + tiles.stages * keys_and_values
    if kernel is Pass.BACKWARD_Q:
        return queries + cotangents + tiles.stages * keys_and_values
    weights = tiles.block_kv * tiles.block_q * g.dtype.itemsize
    return keys_and_values + 2 * queries + cotangents + weights + terms_bytes(tiles, g)


def terms_bytes(tiles: Tiles, g: FlashGeometry) -> int:
    """`TermsTile<BLOCK_Q>::BYTES` of attention/sm80/saved_stats.cuh."""
    return tiles.block_q * (12 if g.options.has_unbounded_scores else 8)


def demand(g: FlashGeometry) -> int:
    """How many registers the call's options take from the products, on a scale of its own."""
    problem, inputs = g.problem, g.inputs
    light = ("q_segments" in inputs, g.options.scales_first, problem.soft_cap, problem.score_mod, problem.mask_mod)
    heavy = ("bias" in inputs, "mask" in inputs, problem.dropout_rate)
    return g.options.has_lengths + 2 * sum(map(bool, light)) + 4 * sum(map(bool, heavy))


def choose(kernel: Pass, g: FlashGeometry, gpu: Gpu) -> Tiles | None:
    """The first tiles of the table that fit both the registers and the shared memory, if any do."""
    query_bytes = g.batch * g.q_len * g.heads * max(g.head_dim, g.value_dim) * g.dtype.itemsize
    if kernel is Pass.BACKWARD_KV and query_bytes >= _CHUNK_BYTES * 2**32:
        return None  # That kernel counts chunks in 32 bits.
    table = _TRUE_FLOAT32 if g.is_true_float32 else _TF32 if g.dtype == np.float32 else _SIXTEEN_BITS
    accumulated = {Pass.FORWARD: g.value_dim, Pass.BACKWARD_Q: g.head_dim}.get(kernel, max(g.head_dim, g.value_dim))

    def fits(tiles: Tiles) -> bool:
        taken = tiles.blocks_per_sm * (shared_bytes(kernel, tiles, g) + _RESERVED_BYTES)
        return accumulated <= tiles.widest and demand(g) <= tiles.room and taken <= gpu.shared_bytes + _RESERVED_BYTES

    return next(filter(fits, table[kernel]), None)
