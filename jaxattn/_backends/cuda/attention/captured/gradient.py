"""Plans attention/captured/gradient.cu: the gradients of the arrays that a `score_mod` captures, for both families."""

import functools
import itertools
import math

import jax
import numpy as np

from jaxattn._backends.common import flash
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu, LeftToXla, Target
from jaxattn._backends.cuda.attention.sm80.tiles import Pass, Tiles, register_pressure, shared_bytes
from jaxattn._backends.cuda.attention.sm80.work import Work
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._mods import emit
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Arrays, Attention, Call, Shapes, derivative, primal

KERNEL = EntryPoint("attention/captured/gradient.cu")
_ROUND = EntryPoint("attention/captured/round_sums.cu")
_ROUND_THREADS = 128
_SUM_WORDS = 13
"""The 64-bit words of one sum; see exact_sums.cuh."""
_SUMS_AT_ONCE = 1 << 22
"""The most sums in scratch memory, unless the call has more tokens times heads. More take several launches."""
_PANEL_ROW_BYTES = 128
_RESERVED_BYTES = 1024
"""The shared memory that the driver reserves for each CTA."""

_tiles = functools.partial(Tiles, max_head_dim=576, warps=4)
# These keep whole rows of Q and dO in shared memory. They are ordered fastest first, as measured on an H100.
_RESIDENT_TILES = (
    _tiles(max_pressure=4, block_q=128, block_kv=64, stages=2, blocks_per_sm=2),
    _tiles(max_pressure=8, block_q=128, block_kv=32, stages=2, blocks_per_sm=2),
    _tiles(block_q=64, block_kv=32, stages=2, blocks_per_sm=2),
    _tiles(block_q=64, block_kv=32),
)
_PANEL_TILES = _tiles(block_q=128, block_kv=64, warps=8)


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    """Why the kernel cannot give these gradients, or None if it can."""
    try:
        reads = _code(call).reads
    except emit.Unsupported as error:
        return LeftToXla(
            f"the derivative of score_mod by an array that it captures uses what no kernel can do: {error}"
        )
    return None if reads else LeftToXla("the scores do not vary with the captured arrays, so their gradients are zero")


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    """Runs a backward call whose outputs are all gradients of captured arrays."""

    def execute(g: FlashGeometry, inputs: Arrays) -> Arrays:
        sizes = {name: inputs[name].size for name in map(primal, call.outputs)}
        firsts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        plan = _plan(g, target.cuda_gpu, _code(call), firsts, sum(sizes.values()))
        joined = handler.run(plan, inputs, target.cuda_gpu)["gradients"]
        return {
            derivative(name): joined[first : first + sizes[name]].reshape(inputs[name].shape)
            for name, first in firsts.items()
        }

    return flash.run_folded(call, arrays, execute)


def _code(call: Call) -> emit.GradientCode:
    assert isinstance(call.problem, Attention) and call.problem.score_mod is not None
    modifier = call.problem.score_mod
    slots = tuple(slot for slot, name in enumerate(modifier.captured) if derivative(name) in call.outputs)
    return emit.captured_gradient_code(modifier, slots)


def _plan(g: FlashGeometry, gpu: Gpu, code: emit.GradientCode, firsts: dict[str, int], total: int) -> Plan:
    """The gradients lie one after another in `total` floats, each from its place in `firsts` on."""
    tiles = _choose_tiles(g, gpu, code)
    work = Work.with_resident_queries(g, tiles)
    at_once = min(total, max(_SUMS_AT_ONCE, g.batch * g.heads * (g.q_len + g.kv_len)))
    constants = {
        "KEEPS_QUERIES": tiles is not _PANEL_TILES,
        "INDEXES_BY_SCORE": code.indexes_by_score,
        "captured_reads": code.text,
    }
    params = {
        "operands": {name: Pointer(name) for name in ("query", "key", "value", "d_out")},
        "stats": {name: g.optional(name) for name in ("out", "lse", "lse_lo", "d_lse", "deltas", "saved")},
    }
    places = [firsts.get(name, 0) for name in g.problem.captured]
    places += [0] * (len(g.options.params()["captured"]) - len(places))
    steps: list[Zero | Launch] = [*work.block_lists.steps()]
    for first in range(0, total, at_once):
        sums = {"words": Pointer("sums"), "count": min(at_once, total - first)}
        gradients = {"sums": sums, "firsts": [place - first for place in places]}
        steps += [
            Zero("sums"),
            work.launch(KERNEL, params | {"gradients": gradients}, _shared_bytes(g, tiles, code), constants),
            _ROUND.launch(
                {},
                {"sums": sums, "gradients": Pointer("gradients"), "first": first},
                blocks=math.ceil(at_once / _ROUND_THREADS),
                threads=_ROUND_THREADS,
            ),
        ]
    outputs = {
        "gradients": jax.ShapeDtypeStruct((total,), np.float32),
        "sums": jax.ShapeDtypeStruct((_SUM_WORDS, at_once, 2), np.uint32),
    }
    return Plan("flash_backward", g.inputs, outputs | work.block_lists.scratch(), steps)


def _choose_tiles(g: FlashGeometry, gpu: Gpu, code: emit.GradientCode) -> Tiles:
    pressure = register_pressure(g) + code.reads + 2 * (code.indexes_by_score or code.slopes_read_score)

    def fits(tiles: Tiles) -> bool:
        taken = tiles.blocks_per_sm * (_shared_bytes(g, tiles, code) + _RESERVED_BYTES)
        return pressure <= tiles.max_pressure and taken <= gpu.shared_bytes + _RESERVED_BYTES

    return next(filter(fits, _RESIDENT_TILES), _PANEL_TILES)


def _shared_bytes(g: FlashGeometry, tiles: Tiles, code: emit.GradientCode) -> int:
    """Mirrors the `BYTES` of gemms.cuh and read_sums.cuh, which the kernel checks."""
    strip_floats = 8 * ((tiles.block_kv + tiles.block_q // tiles.warps - 8) | 8)
    strips = tiles.warps * (1 + code.indexes_by_score) * strip_floats * 4
    if tiles is _PANEL_TILES:
        return 2 * (tiles.block_q + tiles.block_kv) * _PANEL_ROW_BYTES + strips
    return shared_bytes(Pass.BACKWARD_DQ, tiles, g) + strips
