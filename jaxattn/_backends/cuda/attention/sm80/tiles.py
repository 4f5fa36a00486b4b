"""Chooses the tile sizes of the portable FlashAttention kernels, and counts the shared memory that they take."""

import dataclasses
import enum
import math

import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu

_CHUNK_BYTES = 16
_RESERVED_BYTES = 1024
"""The shared memory that the driver reserves for each CTA."""


class Pass(enum.Enum):
    """The three kernels. Each value is the name of the kernel's file."""

    FORWARD = "forward"
    BACKWARD_DQ = "backward_dq"
    BACKWARD_DKV = "backward_dkv"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    max_head_dim: int
    """The largest head dim of the output or gradient whose accumulator fits in the registers."""
    max_pressure: float = math.inf
    """The highest `register_pressure` for which the registers suffice."""
    block_q: int
    block_kv: int
    warps: int
    stages: int = 1
    """Pipeline stages for K and V. The dK/dV kernel ignores this."""
    blocks_per_sm: int = 1
    """How many CTAs must fit on an SM together."""


# Each list is ordered fastest first, as measured on an H100 (causal, 4096 tokens). Its last entry fits head dims up to
# 256 into 99 KB of shared memory.
_SIXTEEN_BITS = {
    Pass.FORWARD: (
        Tiles(max_head_dim=64, max_pressure=1, block_q=128, block_kv=48, warps=4, stages=2, blocks_per_sm=3),
        Tiles(max_head_dim=64, max_pressure=5, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=3),
        Tiles(max_head_dim=64, max_pressure=9, block_q=128, block_kv=64, warps=4, stages=2, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=1, block_q=128, block_kv=48, warps=4, stages=2, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=5, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=5, block_q=128, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=9, block_q=64, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=256, max_pressure=5, block_q=64, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=256, max_pressure=5, block_q=128, block_kv=64, warps=8),
        Tiles(max_head_dim=256, block_q=64, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=256, block_q=128, block_kv=32, warps=8),
    ),
    Pass.BACKWARD_DQ: (
        Tiles(max_head_dim=64, max_pressure=2, block_q=128, block_kv=64, warps=4, stages=2, blocks_per_sm=2),
        Tiles(max_head_dim=64, max_pressure=3, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=2),
        Tiles(max_head_dim=64, max_pressure=5, block_q=64, block_kv=64, warps=4, stages=2, blocks_per_sm=3),
        Tiles(max_head_dim=128, max_pressure=2, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=2, block_q=128, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=9, block_q=64, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=128, block_q=64, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=256, max_pressure=3, block_q=128, block_kv=64, warps=8),
        Tiles(max_head_dim=256, block_q=64, block_kv=32, warps=4),
    ),
    Pass.BACKWARD_DKV: (
        Tiles(max_head_dim=64, max_pressure=0, block_q=64, block_kv=64, warps=4, blocks_per_sm=3),
        Tiles(max_head_dim=64, max_pressure=3, block_q=32, block_kv=64, warps=4, blocks_per_sm=3),
        Tiles(max_head_dim=64, block_q=32, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=1, block_q=64, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=3, block_q=48, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=5, block_q=32, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=5, block_q=32, block_kv=128, warps=8),
        Tiles(max_head_dim=128, block_q=32, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=256, max_pressure=5, block_q=64, block_kv=64, warps=8),
        Tiles(max_head_dim=256, block_q=32, block_kv=64, warps=8),
        Tiles(max_head_dim=256, block_q=32, block_kv=32, warps=4),
    ),
}
_TF32 = {
    Pass.FORWARD: (
        Tiles(max_head_dim=64, max_pressure=3, block_q=128, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=48, max_pressure=4, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=3),
        Tiles(max_head_dim=64, block_q=128, block_kv=32, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=1, block_q=256, block_kv=48, warps=8),
        Tiles(max_head_dim=128, max_pressure=3, block_q=256, block_kv=32, warps=8),
        Tiles(max_head_dim=256, block_q=128, block_kv=32, warps=8),
        Tiles(max_head_dim=256, block_q=64, block_kv=16, warps=4),
    ),
    Pass.BACKWARD_DQ: (
        Tiles(max_head_dim=64, max_pressure=1, block_q=128, block_kv=64, warps=4, blocks_per_sm=2),
        Tiles(max_head_dim=48, max_pressure=4, block_q=128, block_kv=32, warps=4, stages=2, blocks_per_sm=2),
        Tiles(max_head_dim=128, max_pressure=1, block_q=128, block_kv=32, warps=4, stages=2),
        Tiles(max_head_dim=128, max_pressure=1, block_q=128, block_kv=32, warps=4),
        Tiles(max_head_dim=128, max_pressure=5, block_q=128, block_kv=64, warps=8),
        Tiles(max_head_dim=128, block_q=128, block_kv=32, warps=8),
        Tiles(max_head_dim=256, block_q=64, block_kv=32, warps=4),
        Tiles(max_head_dim=256, block_q=32, block_kv=16, warps=2),
    ),
    Pass.BACKWARD_DKV: (
        Tiles(max_head_dim=64, max_pressure=1, block_q=64, block_kv=128, warps=8),
        Tiles(max_head_dim=48, max_pressure=4, block_q=32, block_kv=64, warps=4, blocks_per_sm=3),
        Tiles(max_head_dim=64, block_q=32, block_kv=128, warps=8),
        Tiles(max_head_dim=128, max_pressure=3, block_q=32, block_kv=128, warps=8),
        Tiles(max_head_dim=128, block_q=16, block_kv=64, warps=4),
        Tiles(max_head_dim=256, block_q=16, block_kv=64, warps=8),
        Tiles(max_head_dim=256, block_q=16, block_kv=32, warps=4),
        Tiles(max_head_dim=256, block_q=16, block_kv=16, warps=2),
    ),
}
_TRUE_FLOAT32 = {
    Pass.FORWARD: (
        Tiles(max_head_dim=256, block_q=128, block_kv=16, warps=8),
        Tiles(max_head_dim=256, block_q=64, block_kv=16, warps=4),
    ),
    Pass.BACKWARD_DQ: (
        Tiles(max_head_dim=256, block_q=128, block_kv=16, warps=8),
        Tiles(max_head_dim=256, block_q=64, block_kv=16, warps=4),
        Tiles(max_head_dim=256, block_q=32, block_kv=16, warps=2),
    ),
    Pass.BACKWARD_DKV: (
        Tiles(max_head_dim=256, block_q=16, block_kv=64, warps=8),
        Tiles(max_head_dim=256, block_q=16, block_kv=32, warps=4),
        Tiles(max_head_dim=256, block_q=16, block_kv=16, warps=2),
    ),
}


def tile_bytes(rows: int, width: int, dtype: np.dtype) -> int:
    """Mirrors `LoadedTile<rows, width>::BYTES` of arch/sm80/tile.cuh."""
    row_bytes = width * dtype.itemsize
    return padded_tile_bytes(rows, width, dtype) if row_bytes % 128 else rows * row_bytes


def padded_tile_bytes(rows: int, width: int, dtype: np.dtype) -> int:
    """Mirrors `Tile<rows, width>::BYTES`, for a tile that is not swizzled."""
    row_bytes = width * dtype.itemsize
    return rows * (row_bytes + -row_bytes % (2 * _CHUNK_BYTES) + _CHUNK_BYTES)


def blocks_that_fit(shared_bytes: int, gpu: Gpu) -> int:
    """Returns how many CTAs with this much shared memory fit on an SM together."""
    return (gpu.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


def shared_bytes(kernel: Pass, tiles: Tiles, g: FlashGeometry) -> int:
    """Returns the kernel's shared memory. Each kernel checks this figure with a `static_assert`."""
    queries = tile_bytes(tiles.block_q, g.head_dim, g.dtype)
    d_out = tile_bytes(tiles.block_q, g.value_dim, g.dtype)
    keys_and_values = tile_bytes(tiles.block_kv, g.head_dim, g.dtype) + tile_bytes(tiles.block_kv, g.value_dim, g.dtype)
    if kernel is Pass.FORWARD:
        return queries + tiles.stages * keys_and_values
    if kernel is Pass.BACKWARD_DQ:
        return queries + d_out + tiles.stages * keys_and_values
    probs = tiles.block_kv * tiles.block_q * g.dtype.itemsize
    return keys_and_values + 2 * queries + d_out + probs + stats_bytes(tiles, g)


def stats_bytes(tiles: Tiles, g: FlashGeometry) -> int:
    """Mirrors `StatsTile<BLOCK_Q>::BYTES` of attention/sm80/saved_stats.cuh."""
    return tiles.block_q * (12 if g.options.has_unbounded_scores else 8)


def register_pressure(g: FlashGeometry) -> int:
    """Rates how many registers the call's options take away from the GEMMs. The figure is a score, not a count."""
    problem, inputs = g.problem, g.inputs
    light = ("q_segments" in inputs, g.options.scales_first, problem.soft_cap, problem.score_mod, problem.mask_mod)
    heavy = ("bias" in inputs, "mask" in inputs, problem.dropout_rate)
    slight = (g.options.has_lengths, "window_sides" in inputs, "block_mask" in inputs, problem.returns_max_logit)
    return sum(slight) + 2 * sum(map(bool, light)) + 4 * sum(map(bool, heavy))


def choose(kernel: Pass, g: FlashGeometry, gpu: Gpu) -> Tiles | None:
    """Returns the first tiles in the table that fit both the registers and the shared memory, or None."""
    query_bytes = g.batch * g.q_len * g.heads * max(g.head_dim, g.value_dim) * g.dtype.itemsize
    if kernel is Pass.BACKWARD_DKV and query_bytes >= _CHUNK_BYTES * 2**32:
        return None  # The dK/dV kernel indexes 16-byte chunks with 32 bits.
    table = _TRUE_FLOAT32 if g.is_true_float32 else _TF32 if g.dtype == np.float32 else _SIXTEEN_BITS
    result_dim = {Pass.FORWARD: g.value_dim, Pass.BACKWARD_DQ: g.head_dim}.get(kernel, max(g.head_dim, g.value_dim))

    def fits(tiles: Tiles) -> bool:
        return (
            result_dim <= tiles.max_head_dim
            and register_pressure(g) <= tiles.max_pressure
            and tiles.blocks_per_sm <= blocks_that_fit(shared_bytes(kernel, tiles, g), gpu)
        )

    return next(filter(fits, table[kernel]), None)
