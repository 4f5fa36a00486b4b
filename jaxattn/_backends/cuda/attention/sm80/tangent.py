"""Plans attention/sm80/tangent.cu."""

from collections.abc import Mapping
from typing import Any

from jaxattn._backends.common.batch import aligned_size
from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.attention import tangent
from jaxattn._backends.cuda.attention.sm80.tiles import Tiles, register_pressure, tile_bytes
from jaxattn._backends.cuda.attention.sm80.work import Work
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Attention, Call, Shapes

KERNEL = EntryPoint("attention/sm80/tangent.cu")
_RESERVED_BYTES = 1024
"""The shared memory that the driver reserves for each CTA."""

# Each list is ordered fastest first, as measured on an H100.
_SIXTEEN_BITS = (
    Tiles(max_head_dim=96, max_pressure=3, block_q=128, block_kv=32, warps=4, blocks_per_sm=2),
    Tiles(max_head_dim=128, max_pressure=5, block_q=64, block_kv=64, warps=4, blocks_per_sm=2),
    Tiles(max_head_dim=256, block_q=64, block_kv=32, warps=4, blocks_per_sm=2),
    Tiles(max_head_dim=256, block_q=128, block_kv=32, warps=8),
    Tiles(max_head_dim=256, block_q=64, block_kv=32, warps=4),
)
_TF32 = (
    Tiles(max_head_dim=64, max_pressure=3, block_q=128, block_kv=32, warps=4, blocks_per_sm=2),
    Tiles(max_head_dim=128, block_q=128, block_kv=32, warps=8),
    Tiles(max_head_dim=128, block_q=64, block_kv=32, warps=4),
    Tiles(max_head_dim=128, block_q=64, block_kv=16, warps=4),
)
_TRUE_FLOAT32 = (
    Tiles(max_head_dim=128, block_q=128, block_kv=16, warps=8),
    Tiles(max_head_dim=128, block_q=64, block_kv=16, warps=4),
)


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    assert isinstance(call.problem, Attention)
    head_dim, value_dim = (aligned_size(shapes[name].shape[-1], shapes[name].dtype) for name in ("key", "value"))
    g = FlashGeometry.of(call.problem, shapes, batch=1, head_dim=head_dim, value_dim=value_dim)
    if _choose(g, target.cuda_gpu) is None:
        return "no tile size fits the registers and shared memory at these shapes"
    return tangent.limits(call, shapes, target)


def plan(g: FlashGeometry, gpu: Gpu) -> Plan:
    tiles = _choose(g, gpu)
    assert tiles is not None, "`limits` declines such calls"
    arrays = {name: g.optional(name) for name in ("query", "key", "value", "d_query", "d_key", "d_value")}
    return plan_with(KERNEL, g, tiles, arrays, _shared_bytes(g, tiles), {})


def plan_with(
    kernel: EntryPoint, g: FlashGeometry, tiles: Tiles, params: Mapping[str, Any], shared_bytes: int, own: Constants
) -> Plan:
    """Plans either portable tangent kernel, given the parameters and constants that are its own."""
    work = Work.with_resident_queries(g, tiles)
    params = {**params, "d_out": Pointer("d_out"), "tangents": tangent.params(g)}
    steps = [*work.block_lists.steps(), work.launch(kernel, params, shared_bytes, {**tangent.constants(g), **own})]
    return Plan("flash_tangent", g.inputs, tangent.results(g) | work.block_lists.scratch(), steps)


def _choose(g: FlashGeometry, gpu: Gpu) -> Tiles | None:
    pressure = register_pressure(g) + 4 * ("d_bias" in g.inputs)
    for tiles in _TRUE_FLOAT32 if g.is_true_float32 else _TF32 if g.dtype.itemsize == 4 else _SIXTEEN_BITS:
        has_registers = g.value_dim <= tiles.max_head_dim and pressure <= tiles.max_pressure
        room = (gpu.shared_bytes + _RESERVED_BYTES) // tiles.blocks_per_sm - _RESERVED_BYTES
        if has_registers and _shared_bytes(g, tiles) <= room:
            return tiles
    return None


def _shared_bytes(g: FlashGeometry, tiles: Tiles) -> int:
    sizes = {
        "query": (tiles.block_q, g.head_dim),
        "key": (tiles.block_kv, g.head_dim),
        "value": (tiles.block_kv, g.value_dim),
    }
    return sum(tangent.copies(g, name) * tile_bytes(*size, g.dtype) for name, size in sizes.items())
