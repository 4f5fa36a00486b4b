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
_MAX_STAGES = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperTiles(Tiles, sm90.Config):
    is_ahead: bool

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
    return deepened(next(tiles for tiles in _candidates(shape) if tiles.fits(shape, gpu)), shape, gpu)


def _candidates(shape: Shape) -> Iterator[Tiles]:
    x_rows = shape.x_rows(256 if shape.w_addends == 1 else 128)
    if shape.w_addends == 1 and x_rows <= 128:
        yield tiles_of(shape, x_rows, 256, 1, 112)
    yield tiles_of(shape, x_rows, 128, 1, 232, is_ahead=shape.w_addends == 1 and not shape.is_float16)


def tiles_of(
    shape: Shape, x_rows: int, w_rows: int, blocks_per_sm: int, registers: int, is_ahead: bool = False
) -> Tiles:
    x_panels = next((n for n in (4, 2) if n * shape.x_panel_bytes(x_rows) * blocks_per_sm <= 16384), 1)
    return HopperTiles(
        x_rows=x_rows,
        w_rows=w_rows,
        x_panels=x_panels,
        x_stages=2,
        w_stages=2,
        blocks_per_sm=blocks_per_sm,
        consumer_registers=registers,
        is_ahead=is_ahead,
    )


def deepened(tiles: Tiles, shape: Shape, gpu: Gpu) -> Tiles:
    """Adds stages while they fit. `x` comes from L2, so its ring needs only half the lead of the weights'."""
    more_x = dataclasses.replace(tiles, x_stages=tiles.x_stages + 1)
    more_weights = dataclasses.replace(tiles, w_stages=tiles.w_stages + 1)
    is_x_behind = 2 * tiles.x_stages * tiles.x_panels < STEP_PANELS * tiles.w_stages
    for deeper in (more_x, more_weights) if is_x_behind else (more_weights, more_x):
        if deeper.fits(shape, gpu) and max(deeper.x_stages, deeper.w_stages) <= _MAX_STAGES:
            return deepened(deeper, shape, gpu)
    return tiles
