"""Restates the terms of a `mask_mod` as a block mask, segment ids and a sliding window, where they are such."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn._mods import blockwise, idioms, terms
from jaxattn._ops import indices
from jaxattn._ops.operands import Operands
from jaxattn._problems import MAX_OFFSET, Modifier


class Masks(NamedTuple):
    """The static part of a call's masks."""

    mask_mod: Modifier | None
    block_size: tuple[int, int] | None
    window: indices.Window


def restate(operands: Operands, masks: Masks, q_offset: int | None) -> Masks:
    """Returns what is left of the masks, and adds the new ones' arrays to `operands`."""
    sizes, (mask_mod, block_size, window) = (*operands.batch, operands.heads, operands.q_len, operands.kv_len), masks
    if mask_mod is None or q_offset is None or not all(isinstance(size, int) and size for size in sizes):
        return masks
    names, queries, keys = mask_mod.captured, range(q_offset, q_offset + operands.q_len), range(operands.kv_len)
    captured = [jnp.squeeze(operands.arrays[name], range(len(operands.batch))) for name in names]

    def tabulate(part: Modifier, *positions: range) -> jax.Array:
        return terms.tabulate(part, operands.batch, operands.heads, positions, *captured)

    if block_size is None and (blocks := blockwise.split(mask_mod, q_offset)):
        rows, columns = (size or MAX_OFFSET for size in blocks.grain)
        table = tabulate(blocks.per_block, queries[::rows], keys[::columns])
        mask_mod, block_size = blocks.rest, operands.add_block_mask(table, (rows, columns))
    if mask_mod and "q_segments" not in operands.arrays and (ids := idioms.segments(mask_mod)):
        q_ids, kv_ids = tabulate(ids.q_ids, queries, range(1)), tabulate(ids.kv_ids, range(1), keys)
        operands.add_segments((q_ids.squeeze((-3, -1)), kv_ids.squeeze((-3, -2))))
        mask_mod = ids.rest
    may_add_window = "window_sides" not in operands.arrays and max(queries.stop, keys.stop) <= MAX_OFFSET
    if mask_mod and may_add_window and (found := idioms.window(mask_mod)):
        window = _tighter(window[0], found.left), _tighter(window[1], found.right)
        # NaN may cross a window by itself, but neither a mask_mod nor a window beside one of these.
        if found.rest or block_size or "q_segments" in operands.arrays:
            mask_mod = found.rest
    if mask_mod is None:
        operands.arrays = {name: x for name, x in operands.arrays.items() if name not in names}
    return Masks(mask_mod, block_size, window)


def _tighter(*sides: int | None) -> int | None:
    return min((side for side in sides if side is not None), default=None)
