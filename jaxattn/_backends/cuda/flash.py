"""What the flash-attention planners of both families share: the options they take, and the shapes they see."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends import xla
from jaxattn._backends.cuda import handler
from jaxattn._backends.cuda.entry_point import Constants
from jaxattn._backends.target import Gpu
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import MAX_OFFSET, Arrays, Attention, Call, Mode, Shapes, primal

MAX_WIDTH = 256
ROW_ALIGNMENT_BYTES = 16
"""TMA and cp.async both move rows that start at multiples of this. Other widths are padded in a copy."""

# The kernels fold the scale into exponents and divide by it.
_SCALES = (1e-12, 1e12)
_OPERANDS_WITHOUT_KERNEL = {
    "bias": "a bias",
    "mask": "a mask",
    "scale": "a traced scale",
    "q_lengths": "query_seq_lengths",
    "kv_lengths": "key_value_seq_lengths",
    "q_segments": "segment_ids",
    "sinks": "sinks",
    "dropout_seed": "dropout",
}


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A call as the kernels see it: one batch axis, and aligned widths.

    The buffers are `query`, `out` and their cotangents [batch, q_len, heads, width]; `key`, `value` and theirs
    [batch, kv_len, kv_heads, width]; `lse` and `d_lse` [batch, heads, q_len]; and `q_offset` [batch].
    """

    problem: Attention
    inputs: Shapes
    dtype: np.dtype
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int

    @classmethod
    def of(cls, problem: Attention, inputs: Shapes) -> "Geometry":
        batch, q_len, heads, head_dim = inputs["query"].shape
        _, kv_len, kv_heads, value_dim = inputs["value"].shape
        dtype = np.dtype(inputs["query"].dtype)
        return cls(problem, inputs, dtype, batch, q_len, kv_len, heads, kv_heads, head_dim, value_dim)

    @property
    def heads_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def scale(self) -> float:
        assert self.problem.scale is not None
        return self.problem.scale

    @property
    def scale_log2(self) -> float:
        return self.scale * math.log2(math.e)

    @property
    def has_edges(self) -> bool:
        """Whether rows differ in the keys that they see, and so tiles in their work."""
        return self.problem.window != (None, None)

    def constants(self) -> Constants:
        """Those that every flash kernel takes."""
        left, right = self.problem.window
        edges = {"HAS_LEFT_EDGE": left is not None, "HAS_RIGHT_EDGE": right is not None}
        return {"Element": self.dtype, "HEAD_DIM": self.head_dim, "VALUE_DIM": self.value_dim, **edges}

    def mask_params(self) -> dict[str, Any]:
        """`MaskParams` of common/mask.cuh."""
        left, right = self.problem.window
        return {
            "q_offsets": self.optional("q_offset"),
            "q_offset": self.problem.q_offset or 0,
            "q_len": self.q_len,
            "kv_len": self.kv_len,
            "left": left or 0,
            "right": right or 0,
        }

    def optional(self, name: str) -> Pointer | None:
        return Pointer(name) if name in self.inputs else None

    def results(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            "out": jax.ShapeDtypeStruct((self.batch, self.q_len, self.heads, self.value_dim), self.dtype),
            "lse": jax.ShapeDtypeStruct((self.batch, self.heads, self.q_len), np.float32),
        }

    def gradients(self) -> dict[str, jax.ShapeDtypeStruct]:
        operands = ("query", "key", "value")
        return {f"d_{name}": jax.ShapeDtypeStruct(self.inputs[name].shape, self.dtype) for name in operands}


def decline(call: Call, shapes: Shapes, dtypes: tuple[str, ...]) -> str | None:
    """Why a family that has kernels for `dtypes` cannot run the call, or None."""
    problem = call.problem
    assert isinstance(problem, Attention)
    if (dtype := np.dtype(shapes["query"].dtype).name) not in dtypes:
        return f"the kernels take {', '.join(dtypes[:-1])} and {dtypes[-1]}, not {dtype}"
    if not all(isinstance(size, int) for x in shapes.values() for size in x.shape):
        return "the kernels need concrete shapes, not symbolic ones"
    if (width := max(shapes["query"].shape[-1], shapes["value"].shape[-1])) > MAX_WIDTH:
        return f"the kernels take head widths up to {MAX_WIDTH}, not {width}"
    if (length := max(shapes["query"].shape[-3], shapes["key"].shape[-3])) > MAX_OFFSET:
        return f"the kernels take sequences of up to {MAX_OFFSET} tokens, not {length}"
    options = [text for name, text in _OPERANDS_WITHOUT_KERNEL.items() if name in shapes]
    options += [name for name in ("soft_cap", "score_mod", "mask_mod") if getattr(problem, name) is not None]
    if options:
        return f"the kernels do not take {' or '.join(options)}"
    if problem.scale is not None and not _SCALES[0] <= problem.scale <= _SCALES[1]:
        return f"the kernels take a scale from {_SCALES[0]:g} to {_SCALES[1]:g}, not {problem.scale:g}"
    return None


def run(call: Call, arrays: Arrays, gpu: Gpu, planner: Callable[[Geometry, Gpu], Plan]) -> Arrays:
    """Folds the batch axes into one and aligns the widths, runs the plan, and undoes both."""
    assert isinstance(call.problem, Attention)
    batch = call.batch_shape(arrays)
    if 0 in (*batch, *arrays["query"].shape[-3:-1], arrays["key"].shape[-3]):
        return xla.run(call, arrays)  # There is no score to compute, so the results are constants.

    def fold(name: str) -> jax.Array:
        x = arrays[name]
        core = x.shape[len(batch) :]
        x = jnp.broadcast_to(x, batch + core).reshape(math.prod(batch), *core)
        if len(core) < 3:
            return x
        multiple = ROW_ALIGNMENT_BYTES // x.dtype.itemsize
        padding = -core[-1] % multiple if core[-1] else multiple
        return jnp.pad(x, [(0, 0)] * 3 + [(0, padding)]) if padding else x

    def unfold(name: str, x: jax.Array) -> jax.Array:
        x = x.reshape(batch + x.shape[1:])
        if call.mode is Mode.FORWARD:
            return x[..., : arrays["value"].shape[-1]] if name == "out" else x
        shape = arrays[primal(name)].shape
        shared = [axis for axis, size in enumerate(batch) if size != shape[axis]]
        return x[..., : shape[-1]].sum(shared, keepdims=True) if shared else x[..., : shape[-1]]

    inputs = {name: fold(name) for name in call.inputs}
    outputs = handler.run(planner(Geometry.of(call.problem, inputs), gpu), inputs, gpu)
    return {name: unfold(name, outputs[name]) for name in call.outputs}
