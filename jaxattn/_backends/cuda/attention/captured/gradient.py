"""Plans attention/captured/gradient.cu: the gradients of the arrays that a `score_mod` captures, for both families."""

import functools

from jaxattn._backends.common import flash
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu, LeftToXla, Target
from jaxattn._backends.cuda.attention.captured import sums
from jaxattn._backends.cuda.attention.sm80.tiles import Pass, Tiles, register_pressure, shared_bytes
from jaxattn._backends.cuda.attention.sm80.work import Work
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._mods import emit
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Arrays, Call, Shapes

KERNEL = EntryPoint("attention/captured/gradient.cu")
_PANEL_ROW_BYTES = 128
_RESERVED_BYTES = 1024
"""The shared memory that the driver reserves for each CTA."""

_tiles = functools.partial(Tiles, max_head_dim=576, warps=4)
# These keep whole rows of Q and dO in shared memory. They are ordered fastest first, as measured on an H100.
_RESIDENT_TILES = (
    _tiles(max_pressure=8, block_q=128, block_kv=32, stages=2, blocks_per_sm=2),
    _tiles(max_pressure=8, block_q=128, block_kv=32, blocks_per_sm=2),
    _tiles(block_q=64, block_kv=32, stages=2, blocks_per_sm=2),
    _tiles(block_q=64, block_kv=32),
)
_PANEL_TILES = _tiles(block_q=128, block_kv=64, warps=8)


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    """Why the kernel cannot give these gradients, or None if it can."""
    try:
        reads = sums.code_of(call).reads
    except emit.Unsupported as error:
        return LeftToXla(
            f"the derivative of score_mod by an array that it captures uses what no kernel can do: {error}"
        )
    return None if reads else LeftToXla("the scores do not vary with the captured arrays, so their gradients are zero")


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    """Runs a backward call whose outputs are all gradients of captured arrays."""

    def execute(g: FlashGeometry, inputs: Arrays) -> Arrays:
        wanted = sums.Sums(call, g)
        return wanted.gradients(handler.run(_plan(wanted, target.cuda_gpu), inputs, target.cuda_gpu))

    return flash.run_folded(call, arrays, execute)


def _plan(wanted: sums.Sums, gpu: Gpu) -> Plan:
    g, code = wanted.geometry, sums.code_of(wanted.call)
    tiles = _choose_tiles(g, gpu, code)
    work = Work.with_resident_queries(g, tiles)
    constants = {"KEEPS_QUERIES": tiles is not _PANEL_TILES, **wanted.constants()}
    params = {
        "operands": {name: Pointer(name) for name in ("query", "key", "value", "d_out")},
        "stats": {name: g.optional(name) for name in ("out", "lse", "lse_lo", "d_lse")}
        | {"deltas": None, "saved": None},
    }
    steps: list[Zero | Launch] = [*work.block_lists.steps()]
    for first in wanted.launches:
        launch = work.launch(
            KERNEL, params | {"captured": wanted.params(first)}, _shared_bytes(g, tiles, code), constants
        )
        steps += wanted.around([launch], first)
    return Plan("flash_backward", g.inputs, wanted.outputs() | work.block_lists.scratch(), steps)


def _choose_tiles(g: FlashGeometry, gpu: Gpu, code: emit.GradientCode) -> Tiles:
    pressure = register_pressure(g) + code.reads + 2 * (code.indexes_by_score or code.slopes_read_score)

    def fits(tiles: Tiles) -> bool:
        taken = tiles.blocks_per_sm * (_shared_bytes(g, tiles, code) + _RESERVED_BYTES)
        return pressure <= tiles.max_pressure and taken <= gpu.shared_bytes + _RESERVED_BYTES

    return next(filter(fits, _RESIDENT_TILES), _PANEL_TILES)


def _shared_bytes(g: FlashGeometry, tiles: Tiles, code: emit.GradientCode) -> int:
    """Mirrors the `BYTES` of gemms.cuh and read_sums.cuh, which the kernel checks."""
    strip_floats = 8 * ((tiles.block_kv + tiles.block_q // tiles.warps - 8) | 8) + 64
    strips = tiles.warps * (1 + code.indexes_by_score) * strip_floats * 4
    if tiles is _PANEL_TILES:
        return 2 * (tiles.block_q + tiles.block_kv) * _PANEL_ROW_BYTES + strips
    return shared_bytes(Pass.BACKWARD_DQ, tiles, g) + strips
