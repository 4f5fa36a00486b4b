"""The sizes of a quantised GEMM, and how a kernel tiles it."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.quant_matmul.operands import RESERVED_BYTES, STEP, step_header_bytes
from jaxattn._plan import Launch
from jaxattn._quants.formats import Format

PANEL_COLUMNS = 64
STEP_PANELS = STEP // PANEL_COLUMNS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    format: Format
    matrices: int
    rows: int
    """The rows of the output, over all matrices."""
    out_features: int
    in_features: int
    x_addends: int
    w_addends: int
    is_float16: bool
    """Whether the MMAs are in float16 rather than bfloat16."""
    is_grouped: bool
    """Whether each row names its matrix. Otherwise the matrices have equal shares of the rows, in order."""

    @property
    def steps(self) -> int:
        return math.ceil(self.in_features / STEP)

    @property
    def header_chunks(self) -> int:
        """The 16-byte chunks that contain one step's headers in a row."""
        return math.ceil(step_header_bytes(self.format) / 16)

    def weight_stage_bytes(self, w_rows: int) -> int:
        """Mirrors `WeightStage` of quant_matmul/gemm/stages.cuh."""
        return w_rows * (STEP * self.format.quant_bits // 8 + 16 * self.header_chunks)

    def x_panel_bytes(self, x_rows: int) -> int:
        return self.x_addends * x_rows * 2 * PANEL_COLUMNS

    def x_rows(self, most: int) -> int:
        """The height of an x tile: a power of two, so that few kernels serve every row count."""
        rows = self.rows / self.matrices
        if self.is_grouped:  # Most experts should fit one tile, though routing is uneven.
            rows = min(1.5 * rows + 4, self.rows)
        return min(max(2 ** math.ceil(math.log2(rows)), 16), most)

    def x_tiles(self, x_rows: int) -> int:
        """The number of x tiles. With experts it is an estimate."""
        if self.is_grouped:
            return min(max(self.matrices, self.rows // x_rows + self.matrices // 2), self.rows)
        return self.matrices * math.ceil(self.rows // self.matrices / x_rows)

    # These two bound a CTA's share of the divided tiles' steps. An owner reads its helpers' sums in turn, each in about
    # half a step's time, and the hand-over itself takes two steps'.

    @property
    def min_share(self) -> int:
        return max(round(math.sqrt(self.steps / 2)), 1)

    @property
    def max_share(self) -> int:
        return self.steps - 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles(abc.ABC):
    """A kernel's tuning. Each field, a subclass's too, becomes a constant of the kernel, in capitals."""

    x_rows: int
    w_rows: int
    x_panels: int
    """The panels of 64 columns in one stage of `x`."""
    x_stages: int
    w_stages: int
    blocks_per_sm: int = 1

    def shared_bytes(self, shape: Shape) -> int:
        x_bytes = self.x_stages * self.x_panels * shape.x_panel_bytes(self.x_rows)
        return x_bytes + self.w_stages * shape.weight_stage_bytes(self.w_rows)

    def fits(self, shape: Shape, gpu: Gpu) -> bool:
        return self.blocks_per_sm * (self.shared_bytes(shape) + RESERVED_BYTES) <= gpu.shared_bytes + RESERVED_BYTES

    def schedule(self, shape: Shape, gpu: Gpu) -> tuple[int, int]:
        """Mirrors quant_matmul/gemm/schedule.cuh. Returns a CTA's whole tiles, and its share of divided ones or 0."""
        blocks = self.blocks_per_sm * gpu.sm_count
        whole, remaining = divmod(shape.x_tiles(self.x_rows) * math.ceil(shape.out_features / self.w_rows), blocks)
        share = max(math.ceil(remaining * shape.steps / blocks), shape.min_share)
        return (whole, share) if remaining and share <= shape.max_share else (whole + (remaining > 0), 0)

    @abc.abstractmethod
    def launch(self, shape: Shape, constants: Constants, gemm: Mapping[str, Any], blocks: int) -> Launch:
        """Launches the kernel, given the constants and the `Gemm` struct that both kernels have."""
