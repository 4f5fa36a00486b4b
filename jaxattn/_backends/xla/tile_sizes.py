"""How large the tiles are on each kind of device."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

from jaxattn._backends.common.target import ANY_DEVICE, Target

Sides = tuple[int | None, int | None]
"""The most queries and keys in a tile. None takes the whole axis."""

_CPUS = ("cpu", "metal")
# Up to this many keys, and this many scores for each head, a CPU takes one tile, so that XLA may keep P for the
# backward pass. From there on, recomputing P in tiles beats jax.nn on an AMD EPYC and on a Xeon.
_CPU_KEYS, _CPU_SCORES = 1024, 768 * 768
# The scores in a tile on a plugin's device, over all sequences and heads. The backward pass holds about five float32
# arrays of this size, which a Mac with 8 GB can spare.
_PLUGIN_SCORES = 2**26

_target: contextvars.ContextVar[Target] = contextvars.ContextVar("target", default=ANY_DEVICE)


@contextlib.contextmanager
def chosen_for(target: Target) -> Iterator[None]:
    """Within this context, tiles suit `target`."""
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def for_attention(q_len: Any, kv_len: Any, has_window: bool, is_dense_forward: bool) -> Sides:
    """Small tiles follow a mask more closely; large ones cost fewer steps, and give a CPU's threads more to share."""
    if not isinstance(q_len, int):
        return None, 256
    is_cpu = _target.get().name in _CPUS
    if is_cpu and isinstance(kv_len, int) and kv_len <= _CPU_KEYS:
        if q_len * kv_len <= _CPU_SCORES:
            return None, None
        if is_dense_forward and kv_len > 512:  # No tile could be skipped, and whole rows get the fused softmax.
            return 256, None
    side = 512 if q_len > 2048 or (is_cpu and not has_window) else 256
    return side, side * max(side // max(q_len, 16), 1)


def enlarged(sides: Sides, heads: Any, q_len: Any, kv_len: Any, head_dim: Any) -> Sides:
    """On a plugin's device, makes an op's tiles as large as memory allows, because the host drives each step of a loop.

    `heads` counts those of all sequences.
    """
    if not _target.get().is_plugin or not all(isinstance(size, int) for size in (heads, q_len, kv_len, head_dim)):
        return sides
    scores, (block_q, block_kv) = _PLUGIN_SCORES // max(heads, 1), sides
    # A tile's keys take the room of `head_dim` rows of scores, and likewise its queries.
    rows = q_len if block_q is None else min(q_len, math.isqrt(scores))
    columns = kv_len if block_kv is None else min(kv_len, max(scores // max(rows, head_dim, 1), block_kv))
    return block_q and max(scores // max(columns, head_dim, 1), block_q), block_kv and max(columns, block_kv)
