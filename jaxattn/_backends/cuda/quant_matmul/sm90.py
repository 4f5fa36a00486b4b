"""Chooses the tiles of Hopper's GEMM kernel of `gguf.matmul`, and describes its operands to TMA."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.quant_matmul.gemm.tiles import PANEL_COLUMNS, STEP_PANELS, Shape, Tiles
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, TensorMap
from jaxattn._quants.formats import CHUNK

KERNEL = EntryPoint("quant_matmul/sm90/gemm.cu")
_BARRIER_BYTES = 1024
# Longer queues of loads only slow device memory.
_MAX_X_STAGES, _MAX_W_STAGES, _MAX_W_RING_BYTES = 8, 4, 112 * 1024

_STEP_MICROSECONDS = {
    64: {16: 0.53, 32: 0.55, 64: 0.6},
    128: {16: 0.8, 32: 0.85, 64: 1.0, 128: 1.42, 256: 2.5},
    256: {16: 1.4, 32: 1.5, 64: 1.8, 128: 2.6},
}
"""The tiles, by rows of the matrix and then of `x`, with a step's time on an H100 in Q4_K and bfloat16."""
_GATHER_FACTOR = 1.2
"""With experts a step of the shorter tiles takes this much longer, because they gather `x` more often."""
_SUM_BYTES_PER_MICROSECOND = 55_000
"""How fast an SM stores or loads a tile's float32 sums."""
_CONSUMER_REGISTERS = {64: 0, 128: 232, 256: 112}


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperTiles(Tiles, sm90.Config):
    is_ahead: bool
    """Whether a panel is dequantised while the products of the one before it run."""

    def shared_bytes(self, shape: Shape) -> int:
        return _BARRIER_BYTES + super().shared_bytes(shape)

    def launch(self, shape: Shape, constants: Constants, gemm: Mapping[str, Any], blocks: int) -> Launch:
        def weights_map(chunks: int, swizzle_bytes: int) -> TensorMap:
            row_bytes = 16 * gemm["row_chunks"]
            sizes = (row_bytes // 2, shape.out_features, shape.matrices, 1)
            strides = (row_bytes, *[shape.out_features * row_bytes] * 2)
            return TensorMap("weights", 2, sizes, strides, (CHUNK * chunks, self.w_rows, 1, 1), swizzle_bytes)

        quant_chunks = 2 * shape.format.quant_bits
        strip = math.gcd(quant_chunks, 8)
        x_strides = (2 * shape.in_features, *[16 * gemm["addend_chunks"]] * 2)
        x_sizes = (shape.in_features, shape.rows, shape.x_addends, 1)
        params = {
            "quants": weights_map(strip, 16 * strip) if strip >= 4 else weights_map(quant_chunks, 0),
            "headers": weights_map(shape.header_chunks, 0),
            "x": None
            if shape.is_grouped
            else TensorMap("x", 2, x_sizes, x_strides, (PANEL_COLUMNS, self.x_rows, 1, 1)),
            "gemm": gemm,
            "is_read_once": shape.x_tiles(self.x_rows) <= shape.matrices,
        }
        # Only a whole warpgroup can give up registers.
        producer_threads = sm90.WARPGROUP_THREADS if self.consumer_registers or shape.is_grouped else 64
        return KERNEL.launch(
            {**constants, **self.constants()},
            params,
            blocks=blocks,
            threads=2 * self.w_rows + producer_threads,
            shared_bytes=self.shared_bytes(shape),
        )


def choose(shape: Shape, gpu: Gpu) -> Tiles:
    fitting = (tiles for tiles in _candidates(shape) if tiles.fits(shape, gpu))
    return _deepened(min(fitting, key=lambda tiles: _microseconds(tiles, shape, gpu)), shape, gpu)


def _candidates(shape: Shape) -> Iterator[Tiles]:
    is_precise = shape.w_addends > 1  # Then the registers must hold two sets of sums and several of weights.
    tallest = shape.x_rows(128 if is_precise else 256)
    for w_rows, heights in _STEP_MICROSECONDS.items():
        for x_rows in heights:
            if not min(tallest, 64) <= x_rows <= tallest or (is_precise and w_rows == 256):
                continue
            has_spare_registers = w_rows < 256 or x_rows < (64 if shape.is_grouped else 128)
            yield HopperTiles(
                x_rows=x_rows,
                w_rows=w_rows,
                x_panels=next((n for n in (4, 2) if n * shape.x_panel_bytes(x_rows) <= 16384), 1),
                x_stages=2,
                w_stages=2,
                consumer_registers=_CONSUMER_REGISTERS[w_rows],
                is_ahead=has_spare_registers and not is_precise and not shape.is_float16,
            )


def _microseconds(tiles: Tiles, shape: Shape, gpu: Gpu) -> float:
    """Estimates the busiest CTA's time."""
    whole, share = tiles.schedule(shape, gpu)
    steps = whole * shape.steps + share + 1.5  # The pipeline also has to fill and drain.
    slowdown = _GATHER_FACTOR if shape.is_grouped and tiles.w_rows < 256 else 1
    sums = 4 * tiles.x_rows * tiles.w_rows / _SUM_BYTES_PER_MICROSECOND
    hand_over = 1 + math.ceil(shape.steps / share) * sums if share else 0
    return steps * slowdown * _STEP_MICROSECONDS[tiles.w_rows][tiles.x_rows] + hand_over


def _deepened(tiles: Tiles, shape: Shape, gpu: Gpu) -> Tiles:
    """Adds stages while they fit, each to the ring that holds fewer steps. Those of `x`, from L2, count double."""
    most_w_stages = min(_MAX_W_STAGES, _MAX_W_RING_BYTES // shape.weight_stage_bytes(tiles.w_rows))
    most_x_stages = min(_MAX_X_STAGES, tiles.w_stages * STEP_PANELS // tiles.x_panels)
    more_x = [dataclasses.replace(tiles, x_stages=tiles.x_stages + 1)] * (tiles.x_stages < most_x_stages)
    more_w = [dataclasses.replace(tiles, w_stages=tiles.w_stages + 1)] * (tiles.w_stages < most_w_stages)
    is_x_behind = 2 * tiles.x_stages * tiles.x_panels < STEP_PANELS * tiles.w_stages
    for deeper in more_x + more_w if is_x_behind else more_w + more_x:
        if deeper.fits(shape, gpu):
            return _deepened(deeper, shape, gpu)
    return tiles
