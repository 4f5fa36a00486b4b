"""What both families' sparse planners share: the host side of sparse_mla/lists.cuh and sparse_mla/gradients.cuh."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common import batch
from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import Geometry
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Arrays, Call, Mode, Shapes, derivative
from jaxattn._problems.mla import SparseMla

SLICE_BYTES = 128

_PACK = EntryPoint("sparse_mla/pack_lists.cu")
_PACK_WARPS = 4
_LIST_MULTIPLE = 128  # Every kernel's block of keys divides this.
_MAX_ROWS = 2**31 - 2 * _LIST_MULTIPLE
_KEYS = ("key", "key_pe", "value")
_PADDED = ("query", "query_pe", "out", "d_out", *_KEYS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseGeometry(Geometry):
    """A call as the kernels see it: one batch axis, aligned head dims, and a rotary key for each KV head."""

    problem: SparseMla
    mode: Mode
    gpu: Gpu

    @property
    def lists(self) -> int:
        """The number of index lists: one for each query and KV head in the batch."""
        return math.prod(self.inputs["indices"].shape[:-1])

    @property
    def sum_widths(self) -> dict[str, int]:
        """The columns of each gradient in the atomic sums, where they lie side by side, padded to whole slices."""
        names = [name for name in _KEYS if name in self.inputs]
        return {name: _round_up(self.inputs[name].shape[-1], SLICE_BYTES // self.dtype.itemsize) for name in names}

    @property
    def atomic_floats(self) -> int:
        """The number of floats in one atomic add."""
        return 4 if self.gpu.arch >= 90 else 1

    def tiles(self, block_heads: int) -> int:
        return self.lists * math.ceil(self.heads_per_kv / block_heads)

    def constants(self, block_heads: int) -> Constants:
        head_dims = {"HEAD_DIM": self.head_dim, "ROTARY_DIM": self.rotary_dim, "VALUE_DIM": self.value_dim}
        constants: Constants = {"Element": self.dtype, "BLOCK_HEADS": block_heads, **head_dims}
        if self.mode is Mode.FORWARD:
            return constants
        sums = {"SUM_WIDTH": sum(self.sum_widths.values()), "ATOMIC_FLOATS": self.atomic_floats}
        return {**constants, **sums, "KEY_IS_VALUE": self.problem.key_is_value}

    def params(self, block_heads: int) -> dict[str, Any]:
        """Returns the kernel parameters `operands` and `lists`, with either `out` and `lse` or `gradients`."""
        operands = _pointers("query", "query_pe", "key", "key_pe")
        lists = {
            **_pointers("rows", "counts"),
            "length": self._list_length,
            "heads_per_kv": self.heads_per_kv,
            "tiles_per_list": math.ceil(self.heads_per_kv / block_heads),
        }
        params = {"operands": operands | {"value": self.optional("value") or Pointer("key")}, "lists": lists}
        if self.mode is Mode.FORWARD:
            return params | _pointers("out", "lse")
        gradients = _pointers("out", "d_out", "lse", "d_query", "d_query_pe", "sums")
        return params | {"gradients": {**gradients, "d_lse": self.optional("d_lse")}}

    def plan(self, launch: Launch) -> Plan:
        """Returns the plan of the whole pass, given the launch of its main kernel."""
        heads = self.inputs["query"].shape[:-1]
        steps: list[Zero | Launch] = [self._pack_lists(), launch]
        outputs = {
            "rows": jax.ShapeDtypeStruct((self.lists, self._list_length), np.int32),
            "counts": jax.ShapeDtypeStruct((self.lists,), np.int32),
        }
        if self.mode is Mode.FORWARD:
            outputs["out"] = jax.ShapeDtypeStruct((*heads, self.value_dim), self.dtype)
            outputs["lse"] = jax.ShapeDtypeStruct(heads, np.float32)
        else:
            for name in ("query", "query_pe"):
                outputs[derivative(name)] = jax.ShapeDtypeStruct(self.inputs[name].shape, self.dtype)
            sums = (*self.inputs["key"].shape[:-1], sum(self.sum_widths.values()))
            outputs["sums"] = jax.ShapeDtypeStruct(sums, np.float32)
            steps.insert(0, Zero("sums"))
        return Plan(f"sparse_{self.mode.value}", self.inputs, outputs, steps)

    @property
    def _list_length(self) -> int:
        return _round_up(self.inputs["indices"].shape[-1], _LIST_MULTIPLE)

    def _pack_lists(self) -> Launch:
        _, q_len, kv_heads, topk = self.inputs["indices"].shape
        params = {
            **_pointers("indices", "rows", "counts"),
            "q_offsets": self.optional("q_offset"),
            "lists": self.lists,
            "topk": topk,
            "length": self._list_length,
            "q_len": q_len,
            "kv_len": self.inputs["key"].shape[1],
            "kv_heads": kv_heads,
            "is_causal": self.problem.is_causal,
            "q_offset": self.problem.q_offset or 0,
        }
        return _PACK.launch({}, params, blocks=math.ceil(self.lists / _PACK_WARPS), threads=32 * _PACK_WARPS)


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    batch_size = math.prod(call.batch_shape(shapes))
    rows = max(batch_size * math.prod(shapes[name].shape[-3:-1]) for name in ("query", "key"))
    if (most := max(rows, shapes["indices"].shape[-1])) > _MAX_ROWS:
        return f"the kernels take up to {_MAX_ROWS} rows of queries or keys, and indices in a list, not {most}"
    return None


def run(call: Call, arrays: Arrays, gpu: Gpu, planner: Callable[[SparseGeometry], Plan]) -> Arrays:
    """Brings the arrays into the form that `SparseGeometry` describes, runs the plan, and undoes that."""
    assert isinstance(call.problem, SparseMla)
    key_pe, kv_heads = arrays["key_pe"], arrays["key"].shape[-2]
    per_head = jnp.broadcast_to(key_pe, (*key_pe.shape[:-2], kv_heads, key_pe.shape[-1]))
    inputs = batch.fold(call, arrays | {"key_pe": per_head}, padded=_PADDED)
    g = SparseGeometry.of(call.problem, inputs, mode=call.mode, gpu=gpu)
    outputs = handler.run(planner(g), inputs, gpu)
    if call.mode is Mode.BACKWARD:
        outputs |= _key_gradients(g, outputs["sums"])
        outputs |= _with_traced_scale(inputs, outputs) if "scale" in inputs else {}
    return batch.unfold(call, arrays, outputs)


def _key_gradients(g: SparseGeometry, sums: jax.Array) -> Arrays:
    """Splits the sums into gradients, undoing the column order of `DkvSums`. A lane holds pairs, 8 columns apart."""
    split = (2, 4, 1) if g.atomic_floats == 1 else (4, 2, 2)
    ordered = sums.reshape(*sums.shape[:-1], -1, *split).swapaxes(-2, -3).reshape(sums.shape)
    parts = jnp.split(ordered, np.cumsum(list(g.sum_widths.values()))[:-1], axis=-1)
    return {derivative(name): x for name, x in zip(g.sum_widths, parts, strict=True)}


def _with_traced_scale(inputs: Arrays, outputs: Arrays) -> Arrays:
    """Applies a traced scale to dQ, which the kernel has left unscaled, and computes the scale's gradient."""
    scale, sees_keys = inputs["scale"], ~jnp.isneginf(inputs["lse"])[..., None]
    gradients = {"d_scale": jnp.zeros_like(scale)}
    for name in ("query", "query_pe"):
        unscaled = outputs[derivative(name)].astype(np.float32)
        gradients["d_scale"] += (unscaled * jnp.where(sees_keys, inputs[name], 0).astype(np.float32)).sum((1, 2, 3))
        gradients[derivative(name)] = unscaled * scale[:, None, None, None]
    return gradients


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _pointers(*names: str) -> dict[str, Any]:
    return {name: Pointer(name) for name in names}
