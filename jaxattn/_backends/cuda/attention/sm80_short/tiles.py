"""Fits the tiles of attention/sm80_short/ to a call's lengths, and says how many CTAs then share an SM."""

import dataclasses
import math

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention.sm80 import tiles as sm80
from jaxattn._problems import Mode

MIN_RUN = 8
"""The fewest sequences that a call must have, and that must share a bias for a CTA to keep it."""

_WARP_ROWS = 16
_KEY_STEPS = (64, 48, 32)
_SM_REGISTERS, _MAX_REGISTERS = 65536, 255


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortTiles(sm80.Tiles):
    key_step: int
    shared_bytes: int


def bias_slices(g: FlashGeometry) -> int:
    """The slices of the bias along the batch if a CTA keeps one in shared memory, or else 0."""
    if "bias" not in g.inputs:
        return 0
    *batch, _, rows, columns = g.inputs["bias"].shape
    return math.prod(batch) if min(rows, columns) > 1 and g.batch >= MIN_RUN * math.prod(batch) else 0


def choose(mode: Mode, g: FlashGeometry, gpu: Gpu) -> ShortTiles | None:
    """Returns the tiles, or None if a sequence fits neither the shared memory nor the registers."""
    block_q = _round_up(g.q_len, _WARP_ROWS)
    steps = _KEY_STEPS[-1:] if sm80.register_pressure(g) > 4 or g.is_true_float32 else _KEY_STEPS
    key_step = min(steps, key=lambda step: _round_up(g.kv_len, step))
    block_kv = _round_up(g.kv_len, key_step)
    warps = (block_q if mode is Mode.FORWARD else max(block_q, block_kv)) // _WARP_ROWS
    shared_bytes = _shared_bytes(mode, g, block_q, block_kv)
    registers = _registers(mode, g, block_kv, key_step)
    # Each quarter of an SM has its own registers, and takes whole warps.
    warps_that_fit = 4 * (_SM_REGISTERS // 4 // (32 * _round_up(registers, 8))) * (registers <= _MAX_REGISTERS)
    blocks_per_sm = min(warps_that_fit // warps, sm80.blocks_that_fit(shared_bytes, gpu), 16)
    if blocks_per_sm == 0:
        return None
    return ShortTiles(
        max_head_dim=max(g.head_dim, g.value_dim),
        block_q=block_q,
        block_kv=block_kv,
        warps=warps,
        blocks_per_sm=blocks_per_sm,
        key_step=key_step,
        shared_bytes=shared_bytes,
    )


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _shared_bytes(mode: Mode, g: FlashGeometry, block_q: int, block_kv: int) -> int:
    """Each kernel checks this figure with a `static_assert`."""
    queries, d_out, keys, values = (
        sm80.tile_bytes(rows, dim, g.dtype) for rows in (block_q, block_kv) for dim in (g.head_dim, g.value_dim)
    )
    if mode is Mode.FORWARD:
        return 2 * (queries + keys + values)
    return 2 * (queries + d_out) + keys + values + 2 * sm80.padded_tile_bytes(block_q, block_kv, g.dtype)


def _registers(mode: Mode, g: FlashGeometry, block_kv: int, key_step: int) -> int:
    """Estimates the registers that a thread needs in order not to spill."""
    options = 4 * sm80.register_pressure(g)
    if mode is Mode.FORWARD:
        return 32 + key_step // 2 + g.value_dim // 2 + options
    d_bias = block_kv // 2 if bias_slices(g) else 0
    return 40 + key_step + max(g.head_dim, g.value_dim) // 2 + d_bias + options
