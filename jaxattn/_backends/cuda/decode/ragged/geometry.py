"""A call as the ragged kernels see it: one batch axis of sequences, whose rows lie end to end in one array.

`decode_attention` with many queries takes this form too. Each of its sequences then counts as a call of its own.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common import batch
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.decode import geometry
from jaxattn._backends.cuda.runtime import handler
from jaxattn._plan import Plan
from jaxattn._problems import Arrays, Call, Shapes
from jaxattn._problems.decode import Decode, RaggedDecode

_PER_CALL = ("query", "tree_mask", "cu_q_lens")
_PER_SEQUENCE = ("lengths", "page_table")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedGeometry(geometry.DecodeGeometry):
    """`batch` counts the sequences of all `calls`, and `q_len` the rows of one. `query` is `[1, all_rows, H, D]`."""

    calls: int

    @property
    def all_rows(self) -> int:
        return self.calls * self.q_len

    @property
    def is_ragged(self) -> bool:
        """Whether the call is `ragged_paged_attention`'s."""
        return "cu_q_lens" in self.inputs

    def tree_mask(self) -> dict[str, Any]:
        """Returns the fields of `TreeMask`."""
        width = self.inputs["tree_mask"].shape[-1] if "tree_mask" in self.inputs else 0
        return {"keeps": self.optional("tree_mask"), "width": width}


def limits(most_decoded_rows: int) -> Callable[[Call, Shapes, Target], str | None]:
    """Makes a registry entry's `limits`, which decline a `decode_attention` with so few rows for a KV head."""

    def decline(call: Call, shapes: Shapes, target: Target) -> str | None:
        rows = math.prod(shapes["query"].shape[-3:-1])
        if not isinstance(call.problem, RaggedDecode) and rows <= most_decoded_rows * shapes["key"].shape[-2]:
            return "the split-KV decoding kernel is faster with so few queries"
        if (rows := rows * math.prod(call.batch_shape(shapes))) > geometry.MAX_ROWS:
            return f"the kernels take up to {geometry.MAX_ROWS} queries times heads, not {rows}"
        return None

    return decline


def run(call: Call, arrays: Arrays, gpu: Gpu, planner: Callable[[RaggedGeometry, Gpu], Plan]) -> Arrays:
    """Folds the batch axes and the sequences into one axis, runs the plan, and unfolds the results."""
    assert isinstance(call.problem, Decode)
    shape, (q_len, *row) = call.batch_shape(arrays), arrays["query"].shape[-3:]
    calls = sequences = math.prod(shape)
    if isinstance(call.problem, RaggedDecode):
        sequences *= arrays["page_table"].shape[-2]
        inputs = _by_sequence(call, arrays)
    else:
        inputs = geometry.fold(call, arrays)
    per_call = dataclasses.replace(call, inputs=tuple(name for name in _PER_CALL if name in call.inputs))
    whole = {name: jnp.broadcast_to(arrays[name], shape + arrays[name].shape[len(shape) :]) for name in per_call.inputs}
    inputs |= batch.fold(per_call, whole)
    inputs.pop("query_indices", None)
    inputs["query"] = inputs["query"].reshape(1, calls * q_len, *row)
    g = RaggedGeometry.of(call.problem, inputs, batch=sequences, q_len=q_len, calls=calls)
    outputs = handler.run(planner(g, gpu), inputs, gpu)
    return {name: outputs[name].reshape(shape) for name, shape in call.output_shapes(arrays).items()}


def _by_sequence(call: Call, arrays: Arrays) -> Arrays:
    """Folds the operands that a ragged call shares with `decode_attention`, with its sequences as a batch axis."""
    assert isinstance(call.problem, RaggedDecode)
    shape = (*call.batch_shape(arrays), arrays["page_table"].shape[-2])
    operands: dict[str, jax.Array] = {
        name: arrays[name] if name in _PER_SEQUENCE else jnp.expand_dims(arrays[name], len(shape) - 1)
        for name in call.inputs
        if name not in _PER_CALL
    }
    operands["lengths"] = jnp.broadcast_to(operands["lengths"], shape)
    if call.problem.score_mod is not None:
        operands["batch_index"] = lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
    return geometry.fold(Call(Decode(**vars(call.problem)), call.mode, tuple(operands), ()), operands)
