"""Runs a forward pass with few queries and many keys on the split-KV decoding kernel.

That kernel reads the keys once for a GQA group and splits them over the GPU, where a flash kernel would have a few
tiles that are mostly empty.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.target import Target
from jaxattn._backends.cuda.decode.sm80 import split_kv
from jaxattn._problems import Arrays, Attention, Call, Mode, Shapes
from jaxattn._problems.decode import Decode

# Rows are the queries times the heads of a GQA group. With `_MAX_ROWS`, the decoding kernel reads at only 70% of an
# H100's bandwidth, so it takes more than `_FEW_ROWS` only where a flash kernel would be wasteful.
_FEW_ROWS, _MAX_ROWS = 16, 64
_MIN_KEYS = 1024


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    assert isinstance(call.problem, Attention)
    (q_len, heads), (kv_len, kv_heads) = shapes["query"].shape[-3:-1], shapes["key"].shape[-3:-1]
    flash_tiles = math.prod(call.batch_shape(shapes)) * heads
    flash_is_wasteful = heads > 2 * kv_heads or 3 * flash_tiles <= target.cuda_gpu.sm_count
    if q_len * heads > (_MAX_ROWS if flash_is_wasteful else _FEW_ROWS) * kv_heads or kv_len < _MIN_KEYS:
        return "a flash kernel is faster with so many queries or so few keys"
    if call.problem.window[1] != 0 and call.problem.window != (None, None):
        return "the decoding kernel takes a sliding window only if it is causal"
    return None


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    problem, query = call.problem, arrays["query"]
    assert isinstance(problem, Attention)
    operands = {
        "lengths" if name == "kv_lengths" else name: arrays[name] for name in call.inputs if name != "q_lengths"
    }
    if problem.q_offset is not None and problem.window[1] == 0:
        operands["q_offset"] = jnp.asarray(np.full((1,) * (query.ndim - 3), problem.q_offset, np.int32))
    decode = dataclasses.replace(Decode(**vars(problem), is_paged=False), q_offset=None, is_merged=False)
    results = split_kv.run(Call(decode, Mode.FORWARD, tuple(operands), ("out", "lse")), operands, target)
    out, lse = results["out"], results["lse"]
    if "q_lengths" in arrays:
        exists = jnp.arange(query.shape[-3])[:, None] < arrays["q_lengths"][..., None, None]
        out = jnp.where(exists[..., None], out, 0)
        lse = jnp.where(exists, lse, arrays["sinks"][..., None, :] if "sinks" in arrays else -jnp.inf)
    lse = lse.swapaxes(-1, -2)
    return {"out": out, "lse": lse, "lse_lo": jnp.zeros_like(lse)}
