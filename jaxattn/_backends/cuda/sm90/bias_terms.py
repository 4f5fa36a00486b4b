"""The gradient of a bias from the dS that sm90/backward_fused.cu has anyway, which spares making the scores again."""

import math

import jax
import jax.numpy as jnp

from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.cuda.routes import Routes
from jaxattn._backends.cuda.sm90 import tiles
from jaxattn._plan import Launch, Pointer, TensorMap

NAME = "bias_terms"
_ZERO = EntryPoint("sm90/zero_unvisited_scores.cu", "jaxattn_sm90_zero_unvisited_scores")
_WARPS = 4
_SCRATCH_BYTES = 1 << 30
"""For the terms of a bias that batch items or heads share."""


def can_be_stored(g: Geometry) -> bool:
    bias, terms = g.inputs["bias"], scratch(g)[NAME]
    is_whole = bias.shape == terms.shape
    return (
        g.problem.soft_cap is None  # With either, the kernel's dS is by the product and not by the score.
        and g.problem.score_mod is None
        and g.kv_len % 8 == 0  # TMA's rows start at multiples of 16 bytes.
        and bias.shape[2:] == terms.shape[2:]
        and (is_whole or 2 * terms.size <= _SCRATCH_BYTES)
        # Small terms underflow in float16, which must not show in a sum of them or in a wider gradient.
        and (g.dtype == jnp.bfloat16 or (is_whole and bias.dtype == g.dtype))
    )


def scratch(g: Geometry) -> dict[str, jax.ShapeDtypeStruct]:
    return {NAME: jax.ShapeDtypeStruct((g.batch, g.heads, g.q_len, g.kv_len), g.dtype)}


def store_map(g: Geometry) -> TensorMap:
    sizes = (g.kv_len, g.q_len, g.heads, g.batch)
    strides = tuple(2 * math.prod(sizes[:axis]) for axis in (1, 2, 3))
    return TensorMap(NAME, 2, sizes, strides, (tiles.PANEL_COLUMNS, tiles.WARP_ROWS, 1, 1))


def zero_unvisited(routes: Routes) -> Launch:
    """It follows the pre-pass."""
    g = routes.geometry
    warps = g.batch * g.heads * math.ceil(g.q_len / routes.block_q) * math.ceil(g.kv_len / routes.block_kv)
    params = {
        "d_scores": Pointer(NAME),
        "cells": routes.cell_params(),
        "warps": warps,
        **{name: getattr(g, name) for name in ("heads", "q_len", "kv_len")},
        **{name: getattr(routes, name) for name in ("heads_per_list", "block_q", "block_kv")},
    }
    constants = {**dict.fromkeys(("HAS_LEFT_EDGE", "HAS_RIGHT_EDGE", "HAS_LENGTHS"), False), "HAS_PATTERN": True}
    return _ZERO.launch(constants, params, blocks=math.ceil(warps / _WARPS), threads=32 * _WARPS)
