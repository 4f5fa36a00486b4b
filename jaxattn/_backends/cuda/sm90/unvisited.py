"""The backward kernels write nothing for blocks of queries that see no key, or of keys that no query sees."""

import math

import numpy as np

from jaxattn._backends.cuda import scoring
from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.cuda.routes import Routes
from jaxattn._plan import Launch, Pointer, Zero
from jaxattn._problems import Shaped

_ZERO = EntryPoint("sm90/zero_unvisited.cu", "jaxattn_sm90_zero_unvisited")
_WARPS = 4


def zero(routes: Routes, name: str, gradient: Shaped, *, by_keys: bool) -> list[Zero | Launch]:
    """Clears such blocks of the gradient that the kernel with these routes writes. It follows their pre-pass."""
    g = routes.geometry
    (left, right), first = g.problem.window, g.problem.q_offset
    if not g.tiles_differ:
        return []
    if first is None or g.scoring.has_lengths or g.scoring.has_pattern:
        return [_launch(routes, name, gradient, by_keys)]
    last = first + g.q_len - 1
    if by_keys:
        has_any = (right is not None and last + right < g.kv_len - 1) or (left is not None and first - left > 0)
    else:
        has_any = (right is not None and first + right < 0) or (left is not None and last - left >= g.kv_len)
    return [Zero(name)] * has_any


def _launch(routes: Routes, name: str, gradient: Shaped, by_keys: bool) -> Launch:
    g, (batch, length, heads, width) = routes.geometry, gradient.shape
    warps = batch * heads * math.ceil(length / (routes.block_kv if by_keys else routes.block_q))
    params = {
        "gradient": Pointer(name),
        "mask": g.mask_params(),
        "cells": routes.cell_params(),
        "warps": warps,
        "heads": heads,
        "chunks": width * np.dtype(gradient.dtype).itemsize // 16,
        "by_keys": by_keys,
        "heads_per_list": heads // g.kv_heads if routes.holds_keys else 1,
        "block_q": routes.block_q,
        "block_kv": routes.block_kv,
    }
    constants = {**scoring.mask_constants(g.problem, g.inputs), "HAS_PATTERN": g.scoring.has_pattern}
    return _ZERO.launch(constants, params, blocks=math.ceil(warps / _WARPS), threads=32 * _WARPS)
