"""The gradient of a bias from the dS that sm90/backward_fused.cu has anyway, which spares making the scores again."""

import itertools
import math

import jax
import jax.numpy as jnp

from jaxattn._backends.cuda import rounds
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
    return _are_known(g) and (_is_whole(g) or _bytes(g, g.batch, g.kv_heads) <= _SCRATCH_BYTES)


def round_size(g: Geometry) -> rounds.Size | None:
    """If only their size keeps the terms from being stored: the largest part of the call whose terms can be."""
    if not _are_known(g) or can_be_stored(g) or any(name.endswith("_items") for name in g.inputs):
        return None
    bias_items, bias_heads = g.inputs["bias"].shape[:2]

    def terms_summed(size: rounds.Size) -> int:
        """For each element of the bias. The more, the fewer rounds must add to it."""
        return (size.items if bias_items == 1 else 1) * (size.kv_heads * g.heads_per_kv if bias_heads == 1 else 1)

    # Smaller rounds might not fill the GPU.
    pairs = itertools.product(_divisors(g.batch), _divisors(g.kv_heads))
    sizes = [rounds.Size(*pair) for pair in pairs if _SCRATCH_BYTES / 4 <= _bytes(g, *pair) <= _SCRATCH_BYTES]
    best = max(sizes, key=lambda size: (terms_summed(size), size.items * size.kv_heads), default=None)
    return best if best and terms_summed(best) > 1 else None


def _divisors(n: int) -> list[int]:
    return sorted({x for d in range(1, math.isqrt(n) + 1) if n % d == 0 for x in (d, n // d)})


def _bytes(g: Geometry, items: int, kv_heads: int) -> int:
    return 2 * items * kv_heads * g.heads_per_kv * g.q_len * g.kv_len


def _is_whole(g: Geometry) -> bool:
    return g.inputs["bias"].shape == scratch(g)[NAME].shape


def _are_known(g: Geometry) -> bool:
    """Whether the backward pass has the terms, in a form that serves."""
    bias = g.inputs["bias"]
    return (
        tiles.fused_tiles(g) is not None
        and g.problem.soft_cap is None  # With either, the kernel's dS is by the product and not by the score.
        and g.problem.score_mod is None
        and g.kv_len % 8 == 0  # TMA's rows start at multiples of 16 bytes.
        and bias.shape[2:] == (g.q_len, g.kv_len)
        # Small terms underflow in float16, which must not show in a sum of them or in a wider gradient.
        and (g.dtype == jnp.bfloat16 or (_is_whole(g) and bias.dtype == g.dtype))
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
