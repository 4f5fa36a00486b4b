"""The limits that all Metal kernels share, beyond those that the registry lists."""

import math

from jaxattn._backends.common.score_options import broadcast_operands
from jaxattn._backends.common.target import LeftToXla, Target
from jaxattn._backends.metal import score_options
from jaxattn._backends.metal.runtime import entry_point
from jaxattn._problems import MAX_OFFSET, Attention, Call, Mode, Shapes
from jaxattn._problems.decode import CACHES, Decode

# A grid has fewer than 2^32 threads, and a row takes up to 32 of them.
_MAX_ROWS = 2**26
# Each call waits for the GPU, so small ones are better left on the CPU. This is a guess: no Mac has timed it.
_MIN_MULTIPLICATIONS = 2**28


def decline(call: Call, shapes: Shapes, target: Target) -> str | None:
    problem = call.problem
    assert isinstance(problem, Attention)
    batch, (q_len, heads, head_dim) = call.batch_shape(shapes), shapes["query"].shape[-3:]
    rotary_dim = shapes["query_pe"].shape[-1] if "query_pe" in shapes else 0
    value_dim = shapes.get("value", shapes["key"]).shape[-1]
    if isinstance(problem, Decode) and 0 in (head_dim, value_dim):
        return LeftToXla("a head dim is 0")

    kv_len = problem.capacity(shapes) if isinstance(problem, Decode) else shapes["key"].shape[-3]
    if (slots := math.prod(shapes["key"].shape[len(batch) : -2])) > MAX_OFFSET:
        return f"the kernels take sequences and pools of up to {MAX_OFFSET} tokens, not {slots}"
    length = max(q_len, kv_len) if call.mode is Mode.BACKWARD else q_len
    rows = math.prod(batch) * heads * (length + score_options.KIND_BLOCK)
    if rows > _MAX_ROWS:
        return f"one Metal grid covers up to {_MAX_ROWS} rows over all sequences and heads, and this call has {rows}"

    # An operand that only some sequences share comes with an index array. A plan has up to five buffers of its own.
    shared = [shapes[name].shape[: len(batch)] for name in (*CACHES, *broadcast_operands(problem)) if name in shapes]
    buffers = len(shapes) + sum(math.prod(own) not in (1, math.prod(batch)) for own in shared) + 5
    if buffers > entry_point.MAX_BUFFERS:
        return f"a Metal kernel takes {entry_point.MAX_BUFFERS} arrays, and this call needs up to {buffers}"

    multiplications = math.prod(batch) * heads * q_len * kv_len * (head_dim + rotary_dim + value_dim)
    if problem.implementation is None and multiplications < _MIN_MULTIPLICATIONS:
        return "the call is too small to be worth waiting for the GPU; implementation='metal' runs it there anyway"
    return "a modifier computes in float64, which Metal lacks" if score_options.needs_float64(problem) else None
