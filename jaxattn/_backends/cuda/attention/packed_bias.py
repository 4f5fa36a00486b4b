"""Rearranges a widely shared bias into the order in which kernels read it; see attention/packed_bias.cuh."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.score_options import PACKED_BIASES
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer

KERNEL = EntryPoint("attention/prepass/pack_bias.cu")
BY_QUERY, BY_KEY = PACKED_BIASES
_TILE_ROWS, _TILE_COLUMNS = 16, 32
_WARPS = 4
_MIN_READS = 16
"""How many sequences and heads must read each element, so that the copy is repaid."""


def planned(planner: Callable[[FlashGeometry], Plan], g: FlashGeometry, layouts: Sequence[str]) -> Plan:
    """Makes the plan with a packed bias if that pays. `layouts` are those that its kernels read: BY_QUERY or BY_KEY."""
    bias = g.inputs.get("bias")
    if bias is None or min(bias.shape[2:]) == 1 or g.batch * g.heads < _MIN_READS * math.prod(bias.shape[:2]):
        return planner(g)
    scratch = {name: _packed(g, name) for name in layouts}
    plan = planner(dataclasses.replace(g, inputs={**g.inputs, **scratch}))
    inputs = {name: x for name, x in plan.inputs.items() if name not in scratch}
    steps = [_launch(g, name) for name in layouts]
    return Plan(plan.name, inputs, {**plan.outputs, **scratch}, [*steps, *plan.steps])


def _tiles(g: FlashGeometry, name: str) -> tuple[int, int]:
    rows, columns = (g.kv_len, g.q_len) if name == BY_KEY else (g.q_len, g.kv_len)
    return math.ceil(rows / _TILE_ROWS), math.ceil(columns / _TILE_COLUMNS)


def _packed(g: FlashGeometry, name: str) -> jax.ShapeDtypeStruct:
    bias, (row_tiles, column_tiles) = g.inputs["bias"], _tiles(g, name)
    return jax.ShapeDtypeStruct((*bias.shape[:2], row_tiles, column_tiles * _TILE_ROWS * _TILE_COLUMNS), bias.dtype)


def _launch(g: FlashGeometry, name: str) -> Launch:
    bias, (row_tiles, column_tiles) = g.inputs["bias"], _tiles(g, name)
    warps = math.prod(bias.shape[:2]) * row_tiles * column_tiles
    params = {"bias": Pointer("bias"), "packed": Pointer(name), "queries": g.q_len, "keys": g.kv_len}
    params |= {"warps": warps, "row_tiles": row_tiles, "column_tiles": column_tiles}
    constants: Constants = {"Bias": np.dtype(bias.dtype), "ROWS_ARE_KEYS": name == BY_KEY}
    return KERNEL.launch(constants, params, blocks=math.ceil(warps / _WARPS), threads=32 * _WARPS)
