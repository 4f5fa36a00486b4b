"""A decoding call as its kernels see it: one batch axis, along which no cache is ever copied."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn._backends import xla
from jaxattn._backends.cuda import handler, scoring
from jaxattn._backends.cuda.decode.divisor import divisor
from jaxattn._backends.target import Gpu
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Arrays, Call, Mode, Shapes
from jaxattn._problems.decode import Decode

# common/scores.cuh indexes these by batch item. Any items may share any other operand, but for the next three.
_ONE_PER_ITEM = ("scale", "batch_index", "head_index")
_ONE_OR_PER_ITEM = ("lengths", "q_offset", "first_key")
_MAX_ROWS = 2**30


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The inputs have the problem's axes after one batch axis, folded as by `scoring.fold_shared`."""

    problem: Decode
    inputs: Shapes
    batch: int
    dtype: np.dtype
    q_len: int
    capacity: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    value_dim: int

    @classmethod
    def of(cls, problem: Decode, inputs: Shapes, batch: int) -> "Geometry":
        _, q_len, heads, head_dim = inputs["query"].shape
        kv_heads, value_dim = inputs.get("value", inputs["key"]).shape[-2:]
        rotary_dim = inputs["key_pe"].shape[-1] if "key_pe" in inputs else 0
        dtype, capacity = np.dtype(inputs["query"].dtype), problem.capacity(inputs)
        return cls(problem, inputs, batch, dtype, q_len, capacity, heads, kv_heads, head_dim, rotary_dim, value_dim)

    @property
    def heads_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def rows(self) -> int:
        """Of one item's output."""
        return self.q_len * self.heads

    @property
    def rows_per_kv(self) -> int:
        return self.q_len * self.heads_per_kv

    @property
    def has_equal_lengths(self) -> bool:
        """Whether all items see the same keys."""
        return all(self.inputs[name].shape[0] == 1 for name in _ONE_OR_PER_ITEM if name in self.inputs)

    @property
    def key_is_value(self) -> bool:
        return "value" not in self.inputs

    @property
    def key_dtype(self) -> np.dtype:
        return np.dtype(self.inputs["key"].dtype)

    @property
    def value_dtype(self) -> np.dtype:
        return np.dtype(self.inputs.get("value", self.inputs["key"]).dtype)

    @property
    def token_bytes(self) -> int:
        """What the caches hold for one token."""
        value = 0 if self.key_is_value else self.value_dim * self.value_dtype.itemsize
        return self.kv_heads * ((self.head_dim + self.rotary_dim) * self.key_dtype.itemsize + value)

    @property
    def scoring(self) -> scoring.Scoring:
        return scoring.Scoring(self.problem, self.inputs, self.q_len, self.capacity, self.heads)

    def items(self, name: str) -> dict[str, Any]:
        return self.scoring.items(name)

    def per_item(self, name: str) -> dict[str, Any]:
        """`PerItem`."""
        x = self.inputs.get(name)
        return {"data": None, "stride": 0} if x is None else {"data": Pointer(name), "stride": x.shape[0] > 1}

    def caches(self) -> dict[str, Any]:
        """`Caches`."""
        pages, page_size = self.inputs["key"].shape[1:3] if self.problem.is_paged else (1, 1)
        arrays = {name: self.items(name) for name in ("key", "key_pe", "value", "page_table")}
        return {**arrays, "kv_heads": self.kv_heads, "pages": min(pages, 2**31 - 1), "page_size": divisor(page_size)}


def decline(call: Call, shapes: Shapes, dtypes: tuple[str, ...]) -> str | None:
    """Why a decoding kernel for queries of `dtypes` cannot run the call, widths aside; or None."""
    assert isinstance(call.problem, Decode)
    if call.mode is not Mode.FORWARD:
        return "the decoding kernels have no backward pass"
    if (dtype := np.dtype(shapes["query"].dtype).name) not in dtypes:
        return f"the kernels take {', '.join(dtypes[:-1])} and {dtypes[-1]}, not {dtype}"
    if not all(isinstance(size, int) for x in shapes.values() for size in x.shape):
        return "the kernels need concrete shapes, not symbolic ones"
    if (rows := math.prod(shapes["query"].shape[-3:-1])) > _MAX_ROWS:
        return f"the kernels take up to {_MAX_ROWS} queries times heads, not {rows}"
    return scoring.decline(call.problem)


def run(call: Call, arrays: Arrays, gpu: Gpu, planner: Callable[[Geometry, Gpu], Plan]) -> Arrays:
    """Folds the batch axes into one, runs the plan, and unfolds the results."""
    problem, batch = call.problem, call.batch_shape(arrays)
    assert isinstance(problem, Decode)
    if 0 in (*batch, *arrays["query"].shape[-3:-1], problem.capacity(arrays)):
        return xla.run(call, arrays)  # There is no score to compute, so the results are constants.
    inputs: Arrays = {}
    for name in call.inputs:
        x = arrays[name]
        is_expanded = name in _ONE_PER_ITEM or (name in _ONE_OR_PER_ITEM and x.size > 1)
        whole = jnp.broadcast_to(x, batch + x.shape[len(batch) :]) if is_expanded else x
        inputs |= scoring.fold_shared(name, whole, batch)
    outputs = handler.run(planner(Geometry.of(problem, inputs, math.prod(batch)), gpu), inputs, gpu)
    return {name: outputs[name].reshape(batch + outputs[name].shape[1:]) for name in call.outputs}
