"""Zeroes the gradients of blocks that the backward kernels skip: queries that see no key, and keys no query sees."""

import math
from typing import Any

import numpy as np

from jaxattn._backends.common import score_options
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer, Zero
from jaxattn._problems import Shapes

_ZERO = EntryPoint("attention/sm90/zero_skipped.cu")
_WARPS = 4
_MAX_GRADIENTS = 5  # This is the length of `Params.gradients`.


def zero(block_lists: BlockLists, gradients: Shapes) -> list[Zero | Launch]:
    """The steps that zero the skipped blocks of a kernel's gradients. They must follow its block lists' pre-pass."""
    g = block_lists.geometry
    (left, right), first = g.problem.window, g.problem.q_offset
    if not g.tile_work_varies:
        return []
    if first is None or "window_sides" in g.inputs or g.options.has_lengths or g.options.has_prepass:
        return [_launch(block_lists, gradients)]
    last = first + g.q_len - 1
    skips_keys = (right is not None and last + right < g.kv_len - 1) or (left is not None and first - left > 0)
    skips_queries = (right is not None and first + right < 0) or (left is not None and last - left >= g.kv_len)
    return [Zero(name) for name in gradients if (skips_keys if _is_by_keys(name) else skips_queries)]


def _is_by_keys(name: str) -> bool:
    return not name.startswith("d_query")


def _launch(block_lists: BlockLists, gradients: Shapes) -> Launch:
    g = block_lists.geometry
    entries: list[dict[str, Any]] = []
    for name, gradient in gradients.items():
        batch, length, heads, dim = gradient.shape
        block_rows = block_lists.block_kv if _is_by_keys(name) else block_lists.block_q
        entry = {
            "data": Pointer(name),
            "warps": batch * heads * math.ceil(length / block_rows),
            "heads": heads,
            "chunks": dim * np.dtype(gradient.dtype).itemsize // 16,
            "by_keys": _is_by_keys(name),
            "heads_per_list": heads // g.kv_heads if block_lists.kv_is_resident else 1,
        }
        entries.append(entry)
    unused = [entries[0] | {"warps": 0}] * (_MAX_GRADIENTS - len(entries))
    params = {
        "gradients": entries + unused,
        "mask": g.mask_params(),
        "kinds": block_lists.kind_params(),
        "block_q": block_lists.block_q,
        "block_kv": block_lists.block_kv,
        "cancelled": block_lists.cancelled,
    }
    constants = {**score_options.mask_constants(g.problem, g.inputs), "HAS_PREPASS": g.options.has_prepass}
    blocks = math.ceil(sum(entry["warps"] for entry in entries) / _WARPS)
    return _ZERO.launch(constants, params, blocks=blocks, threads=32 * _WARPS)
