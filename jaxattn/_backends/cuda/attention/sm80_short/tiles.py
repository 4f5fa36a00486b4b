"""Fits the tiles of attention/sm80_short/ to a call's lengths, and says how many CTAs then share an SM."""

import dataclasses
import math

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention.sm80 import tiles as sm80
from jaxattn._problems import Mode

MIN_RUN = 8
"""The fewest sequences that a call must have, and that must share a bias for the kernel to sum its gradient."""

_WARP_ROWS = 16
# Each step of the forward pass has an online softmax's overhead, so its steps are longer.
_KEY_STEPS = {Mode.FORWARD: (64, 48, 32), Mode.BACKWARD: (48, 32, 16)}
_LIGHT_PRESSURE = 4
"""The `register_pressure` of a bias alone. Calls with more options take steps of at most `_SHORT_STEP` keys."""
_SHORT_STEP = 32
_SM_REGISTERS, _SM_QUARTERS, _MAX_REGISTERS = 65536, 4, 255
_MAX_BLOCKS_PER_SM = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortTiles(sm80.Tiles):
    key_step: int
    shared_bytes: int


def bias_groups(g: FlashGeometry) -> int:
    """The slices of a bias along the batch, if it varies by pair and `MIN_RUN` sequences share each; or else 0."""
    if "bias" not in g.inputs:
        return 0
    *batch, _, rows, columns = g.inputs["bias"].shape
    return math.prod(batch) if min(rows, columns) > 1 and g.batch >= MIN_RUN * math.prod(batch) else 0


def choose(mode: Mode, g: FlashGeometry, gpu: Gpu) -> ShortTiles | None:
    """Returns the tiles with the least padding, and of those the longest step, that fit an SM. There may be none."""
    is_light = sm80.register_pressure(g) <= _LIGHT_PRESSURE and not g.is_true_float32
    steps = [step for step in _KEY_STEPS[mode] if is_light or step <= _SHORT_STEP]
    candidates = [_tiles(mode, g, gpu, step) for step in sorted(steps, key=lambda step: _round_up(g.kv_len, step))]
    return next((tiles for tiles in candidates if tiles.blocks_per_sm), None)


def _tiles(mode: Mode, g: FlashGeometry, gpu: Gpu, key_step: int) -> ShortTiles:
    block_q, block_kv = _round_up(g.q_len, _WARP_ROWS), _round_up(g.kv_len, key_step)
    warps = (block_q if mode is Mode.FORWARD else max(block_q, block_kv)) // _WARP_ROWS
    shared_bytes, registers = _shared_bytes(mode, g, block_q, block_kv), _registers(mode, g, block_kv, key_step)
    # Each quarter of an SM has its own registers, and takes whole warps.
    warps_per_quarter = _SM_REGISTERS // _SM_QUARTERS // (32 * _round_up(min(registers, _MAX_REGISTERS), 8))
    limits = (_SM_QUARTERS * warps_per_quarter // warps, sm80.blocks_that_fit(shared_bytes, gpu), _MAX_BLOCKS_PER_SM)
    return ShortTiles(
        max_head_dim=max(g.head_dim, g.value_dim),
        block_q=block_q,
        block_kv=block_kv,
        warps=warps,
        blocks_per_sm=min(limits),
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
    """Estimates the registers that a thread needs in order not to spill. It is fitted to NVRTC 13."""
    pressure = sm80.register_pressure(g)
    options = (
        pressure * (2 if pressure <= _LIGHT_PRESSURE else 5) + 8 * (g.dtype.itemsize == 4) + 24 * g.is_true_float32
    )
    if mode is Mode.FORWARD:
        return 28 + (key_step + g.value_dim) * 3 // 4 + options
    d_bias = block_kv // 2 if bias_groups(g) else 0
    return 52 + key_step // 2 + max(g.head_dim, g.value_dim) * 3 // 4 + d_bias + options
