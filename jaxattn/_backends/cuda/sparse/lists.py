"""What the sparse planners of both families share: the host's side of sparse/lists.cuh and sparse/gradients.cuh."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends import rotary, xla
from jaxattn._backends.cuda import handler
from jaxattn._backends.cuda.entry_point import Constants, EntryPoint
from jaxattn._backends.cuda.flash import ROW_ALIGNMENT_BYTES
from jaxattn._backends.target import Gpu
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Arrays, Call, Mode, Shapes, derivative, primal
from jaxattn._problems.mla import SparseMla

SLICE_BYTES = 128

_PACK = EntryPoint("sparse/pack_lists.cu", "jaxattn_sparse_pack_lists")
_PACK_WARPS = 4
_LIST_MULTIPLE = 128  # Every kernel's block of keys divides this.
_MAX_ROWS = 2**31 - 2 * _LIST_MULTIPLE
_KEYS = ("key", "key_pe", "value")
_WITH_ROWS = ("query", "query_pe", "out", "d_out", *_KEYS)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A call as the kernels see it: one batch axis, aligned widths, and a rotary key for each key head."""

    problem: SparseMla
    mode: Mode
    inputs: Shapes
    gpu: Gpu

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.inputs["query"].dtype)

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the key, its rotary part and the value."""
        key = self.inputs["key"]
        return key.shape[-1], self.inputs["key_pe"].shape[-1], self.inputs.get("value", key).shape[-1]

    @property
    def lists(self) -> int:
        return math.prod(self.inputs["indices"].shape[:-1])

    @property
    def heads_per_kv(self) -> int:
        return self.inputs["query"].shape[-2] // self.inputs["key"].shape[-2]

    @property
    def sum_widths(self) -> dict[str, int]:
        """The gradients that lie side by side in the sums, each in whole slices."""
        names = [name for name in _KEYS if name in self.inputs]
        return {name: _round_up(self.inputs[name].shape[-1], SLICE_BYTES // self.dtype.itemsize) for name in names}

    @property
    def run(self) -> int:
        """How many floats one atomic addition takes."""
        return 4 if self.gpu.arch >= 90 else 1

    def tiles(self, block_heads: int) -> int:
        return self.lists * math.ceil(self.heads_per_kv / block_heads)

    def constants(self, block_heads: int) -> Constants:
        widths = dict(zip(("HEAD_DIM", "ROTARY_DIM", "VALUE_DIM"), self.widths, strict=True))
        constants: Constants = {"Element": self.dtype, "BLOCK_HEADS": block_heads, **widths}
        if self.mode is Mode.FORWARD:
            return constants
        sums = {"SUM_WIDTH": sum(self.sum_widths.values()), "RUN": self.run}
        return {**constants, **sums, "KEY_IS_VALUE": self.problem.key_is_value}

    def params(self, block_heads: int) -> dict[str, Any]:
        """`operands` and `lists`; then `out` and `lse`, or `gradients`."""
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

    def optional(self, name: str) -> Pointer | None:
        return Pointer(name) if name in self.inputs else None

    def plan(self, launch: Launch) -> Plan:
        """The whole pass, given its main kernel."""
        heads = self.inputs["query"].shape[:-1]
        steps: list[Zero | Launch] = [self._pack_lists(), launch]
        outputs = {
            "rows": jax.ShapeDtypeStruct((self.lists, self._list_length), np.int32),
            "counts": jax.ShapeDtypeStruct((self.lists,), np.int32),
        }
        if self.mode is Mode.FORWARD:
            outputs["out"] = jax.ShapeDtypeStruct((*heads, self.widths[2]), self.dtype)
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


def decline(call: Call, shapes: Shapes, dtypes: tuple[str, ...]) -> str | None:
    """Why a family that has kernels for `dtypes` cannot run the call, widths aside; or None."""
    if (dtype := np.dtype(shapes["query"].dtype).name) not in dtypes:
        return f"the kernels take {', '.join(dtypes[:-1])} and {dtypes[-1]}, not {dtype}"
    if not all(isinstance(size, int) for x in shapes.values() for size in x.shape):
        return "the kernels need concrete shapes, not symbolic ones"
    batch = math.prod(call.batch_shape(shapes))
    rows = max(batch * math.prod(shapes[name].shape[-3:-1]) for name in ("query", "key"))
    if (most := max(rows, shapes["indices"].shape[-1])) > _MAX_ROWS:
        return f"the kernels take up to {_MAX_ROWS} rows of queries or keys, and indices in a list, not {most}"
    return None


def run(call: Call, arrays: Arrays, gpu: Gpu, planner: Callable[[Geometry], Plan]) -> Arrays:
    """Brings the arrays into the form that `Geometry` describes, runs the plan, and undoes that."""
    assert isinstance(call.problem, SparseMla)
    batch = call.batch_shape(arrays)
    if 0 in (*batch, *arrays["query"].shape[-3:-1], arrays["key"].shape[-3], arrays["indices"].shape[-1]):
        return xla.run(call, arrays)  # There is no score to compute, so the results are constants.

    cores = {name: x.shape[len(batch) :] for name, x in arrays.items()}
    cores["key_pe"] = (*cores["key"][:-1], cores["key_pe"][-1])
    inputs = {name: _fold(name, arrays[name], batch, cores[name]) for name in call.inputs}
    geometry = Geometry(call.problem, call.mode, inputs, gpu)
    outputs = handler.run(planner(geometry), inputs, gpu)
    if call.mode is Mode.FORWARD:
        outputs["out"] = outputs["out"][..., : cores.get("value", cores["key"])[-1]]
        return {name: outputs[name].reshape(batch + outputs[name].shape[1:]) for name in call.outputs}

    outputs |= _key_gradients(geometry, outputs["sums"])
    if "scale" in inputs:
        outputs |= _with_traced_scale(inputs, outputs)
    gradients = {}
    for name in call.outputs:
        core = cores[primal(name)]
        unfolded = (outputs[name][..., : core[-1]] if core else outputs[name]).reshape(batch + core)
        gradients[name] = rotary.summed_to(unfolded, arrays[primal(name)])
    return gradients


def _fold(name: str, x: jax.Array, batch: tuple[int, ...], core: tuple[int, ...]) -> jax.Array:
    x = jnp.broadcast_to(x, batch + core).reshape(math.prod(batch), *core)
    if name not in _WITH_ROWS:
        return x
    padding = _round_up(max(core[-1], 1), ROW_ALIGNMENT_BYTES // x.dtype.itemsize) - core[-1]
    return jnp.pad(x, [(0, 0)] * 3 + [(0, padding)]) if padding else x


def _key_gradients(g: Geometry, sums: jax.Array) -> Arrays:
    """Undoes the order of columns that `KeySums` keeps. A lane holds pairs, eight columns apart."""
    split = (2, 4, 1) if g.run == 1 else (4, 2, 2)
    ordered = sums.reshape(*sums.shape[:-1], -1, *split).swapaxes(-2, -3).reshape(sums.shape)
    parts = jnp.split(ordered, np.cumsum(list(g.sum_widths.values()))[:-1], axis=-1)
    return {derivative(name): x for name, x in zip(g.sum_widths, parts, strict=True)}


def _with_traced_scale(inputs: Arrays, outputs: Arrays) -> Arrays:
    """The kernel has left the queries' gradients unscaled."""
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
