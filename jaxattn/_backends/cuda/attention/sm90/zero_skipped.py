"""The backward kernels write nothing for blocks of queries that see no key, or of keys that no query sees."""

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
_MOST_GRADIENTS = 5


def zero(block_lists: BlockLists, gradients: Shapes) -> list[Zero | Launch]:
    """Clears such blocks of the gradients that the kernel with these routes writes. It follows their pre-pass."""
    g = block_lists.geometry
    (left, right), first = g.problem.window, g.problem.q_offset
    if not g.tiles_differ:
        return []
    if first is None or g.options.has_lengths or g.options.has_block_mask:
        return [_launch(block_lists, gradients)]
    last = first + g.q_len - 1
    of_keys = (right is not None and last + right < g.kv_len - 1) or (left is not None and first - left > 0)
    of_queries = (right is not None and first + right < 0) or (left is not None and last - left >= g.kv_len)
    return [Zero(name) for name in gradients if (of_keys if _is_by_keys(name) else of_queries)]


def _is_by_keys(name: str) -> bool:
    return not name.startswith("d_query")


def _launch(block_lists: BlockLists, gradients: Shapes) -> Launch:
    g = block_lists.geometry
    entries: list[dict[str, Any]] = []
    for name, gradient in gradients.items():
        batch, length, heads, width = gradient.shape
        entry = {
            "data": Pointer(name),
            "warps": batch
            * heads
            * math.ceil(length / (block_lists.block_kv if _is_by_keys(name) else block_lists.block_q)),
            "heads": heads,
            "chunks": width * np.dtype(gradient.dtype).itemsize // 16,
            "by_keys": _is_by_keys(name),
            "heads_per_list": heads // g.kv_heads if block_lists.kv_is_resident else 1,
        }
        entries.append(entry)
    unused = [entries[0] | {"warps": 0}] * (_MOST_GRADIENTS - len(entries))
    params = {
        "gradients": entries + unused,
        "mask": g.mask_params(),
        "kinds": block_lists.kind_params(),
        "block_q": block_lists.block_q,
        "block_kv": block_lists.block_kv,
    }
    constants = {**score_options.mask_constants(g.problem, g.inputs), "HAS_BLOCK_MASK": g.options.has_block_mask}
    blocks = math.ceil(sum(entry["warps"] for entry in entries) / _WARPS)
    return _ZERO.launch(constants, params, blocks=blocks, threads=32 * _WARPS)
