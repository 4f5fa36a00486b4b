"""Decides how a call is sharded over a mesh, and runs it that way on the Explicit axes in its operands' types.

Each shard runs the call on its own part of the batch axes and of `Problem.independent_axes`. Any other sharded axis is
gathered, so a shard of the queries attends to all the keys.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxattn._mods import tracing
from jaxattn._problems import Arrays, Axes, Call, Mode, Shapes, primal
from jaxattn._transforms import query_shards

MeshAxes = tuple[str, ...]
Backend = Callable[[Call, Arrays], Arrays]


def vary_together(arrays: Arrays) -> Arrays:
    """Inside `shard_map`, marks each array as varying over every axis that any of them does.

    It must be called outside the derivative rules: its transpose is the sum that a replicated operand's gradient needs.
    """
    union = tracing.varying_axes(arrays.values())
    return {name: tracing.vary(x, union) for name, x in arrays.items()}


def all_axes(call: Call, name: str, rank: int) -> Axes:
    """The names of an array's axes, batch axes included."""
    return _batch_axes(rank - len(call.axes(name))) + call.axes(name)


def _batch_axes(count: int) -> Axes:
    return tuple(f"batch_{i}" for i in range(count))


def head_counts(call: Call, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int]:
    """Returns the numbers of query heads and of KV heads. An op without heads has one of each."""
    sizes = {
        axis: size
        for name, shape in shapes.items()
        for axis, size in zip(all_axes(call, name, len(shape)), shape, strict=True)
        if size != 1
    }
    return sizes.get("heads", 1), sizes.get("kv_heads", 1)


class Split:
    """The sharding of a call: which mesh axes divide which of its axes.

    `specs` say how the inputs and outputs are sharded, with an entry for each axis. Where they disagree the first wins.
    """

    def __init__(
        self, call: Call, inputs: Shapes, specs: Mapping[str, PartitionSpec], mesh_shape: Mapping[str, int]
    ) -> None:
        self._call, self._mesh_shape = call, mesh_shape
        self._shapes = {name: inputs[name].shape for name in call.inputs} | call.output_shapes(inputs)
        self._heads, self._kv_heads = head_counts(call, self._shapes)
        self._mesh_axes: dict[str, MeshAxes] = {}
        independent = {*_batch_axes(len(call.batch_shape(inputs))), *call.problem.independent_axes}
        on_kv_heads: MeshAxes = ()
        for name, spec in specs.items():
            shape = self._shapes[name]
            for axis, size, entry in zip(all_axes(call, name, len(shape)), shape, spec, strict=True):
                wanted = _as_tuple(entry)
                if axis == "kv_heads":
                    axis, on_kv_heads = "heads", on_kv_heads or wanted
                if wanted and axis in independent and self._used().isdisjoint(wanted) and self._divides(wanted, size):
                    self._mesh_axes.setdefault(axis, wanted)
        on_heads = self._mesh_axes.get("heads", ())
        if not self._divides(on_heads, self._kv_heads):
            alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(on_heads, on_kv_heads, strict=False))
            common = tuple(axis for axis, _ in alike)
            on_heads = common if self._divides(common, self._kv_heads) else ()
        self._mesh_axes["kv_heads"] = on_heads

    def spec(self, name: str) -> PartitionSpec:
        """Returns the spec with which `on_shard` takes an input or gives an output."""
        shape = self._shapes[name]
        entries = zip(all_axes(self._call, name, len(shape)), shape, strict=True)
        return PartitionSpec(*(None if size == 1 else self._mesh_axes.get(axis) or None for axis, size in entries))

    def on_shard(self, backend: Backend, local: Arrays) -> Arrays:
        """Computes one shard's outputs. Call it where the mesh's axis names are bound, as in `shard_map`."""
        picks = self._kv_heads_in_use()
        positions = {} if picks is None else self._kv_head_positions()
        picked = {
            name: jnp.take(x, picks, positions[name], mode="clip") for name, x in local.items() if name in positions
        }
        call, arrays = self._call, local | picked
        if self._count(on_queries := self._mesh_axes.get("q_len", ())) > 1:
            first = lax.axis_index(on_queries) * arrays["query"].shape[-3]
            call, arrays = query_shards.starting_at(first, call, arrays)
        outputs = backend(call, arrays)
        for name in self._call.outputs:
            if name in positions:
                count = local[primal(name)].shape[positions[name]]
                outputs[name] = _put_back(outputs[name], picks, positions[name], count)
            # The shards that share an operand each hold a part of its gradient.
            if shared := sorted(self._used().difference(*map(_as_tuple, self.spec(name))), key=str):
                outputs[name] = lax.psum(outputs[name], tuple(shared))
        return outputs

    def _kv_heads_in_use(self) -> Any:
        """Returns the indices of the KV heads that the shard's query heads read, or None if it holds no others."""
        on_heads, on_kv_heads = self._mesh_axes.get("heads", ()), self._mesh_axes["kv_heads"]
        if on_heads == on_kv_heads or self._kv_heads == self._count(on_kv_heads):
            return None
        heads, group = self._heads // self._count(on_heads), self._heads // self._kv_heads
        first = lax.axis_index(on_heads[len(on_kv_heads) :]) * heads
        # A shard that holds GQA groups of unequal size repeats KV heads until the groups are equal.
        return (first + jnp.arange(0, heads, math.gcd(heads, group), dtype=np.int32)) // group

    def _kv_head_positions(self) -> dict[str, int]:
        return {
            name: position
            for name, shape in self._shapes.items()
            for position, axis in enumerate(all_axes(self._call, name, len(shape)))
            if axis == "kv_heads" and shape[position] != 1
        }

    def _used(self) -> set[str]:
        return set().union(*self._mesh_axes.values())

    def _count(self, axes: MeshAxes) -> int:
        return math.prod(self._mesh_shape[axis] for axis in axes)

    def _divides(self, axes: MeshAxes, size: int) -> bool:
        return size % self._count(axes) == 0


def _put_back(x: jax.Array, picks: jax.Array, position: int, count: int) -> jax.Array:
    """Computes the transpose of `take` as a masked sum, because a scatter would add in no fixed order."""
    matches = jnp.arange(count, dtype=np.int32)[:, None] == picks[None]
    matches = jnp.expand_dims(matches, (*range(position), *range(position + 2, x.ndim + 1)))
    return jnp.where(matches, jnp.expand_dims(x, position), jnp.zeros((), x.dtype)).sum(position + 1)


def mesh_of(avals: Mapping[str, Any]) -> AbstractMesh:
    meshes = [aval.sharding.mesh for aval in sorted(avals.values(), key=lambda aval: not any(aval.sharding.spec))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def output_shardings(call: Call, avals: Mapping[str, Any]) -> dict[str, NamedSharding]:
    """Returns the shardings in the outputs' types. A gradient is sharded like its operand."""
    mesh, split = mesh_of(avals), _split_by_types(call, avals)
    specs = {name: split.spec(name) for name in call.outputs}
    if call.mode is Mode.BACKWARD:
        mapped = call.mapped
        specs = {
            name: PartitionSpec(*spec[:mapped], *avals[primal(name)].sharding.spec[mapped:])
            for name, spec in specs.items()
        }
    return {name: NamedSharding(mesh, spec) for name, spec in specs.items()}


def has_explicit_axes(avals: Mapping[str, Any]) -> bool:
    return any(any(aval.sharding.spec) for aval in avals.values())


def on_explicit_axes(backend: Backend, call: Call, arrays: Arrays) -> Arrays:
    """Runs `backend` on each shard inside a `shard_map`, or on the whole arrays if no Explicit axis shards them."""
    avals = {name: jax.typeof(x) for name, x in arrays.items()}
    if not has_explicit_axes(avals):
        return backend(call, arrays)
    mesh, split = mesh_of(avals), _split_by_types(call, avals)
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = query_shards.gathering_anew(call, arrays)
        outputs = jax.shard_map(
            lambda local: split.on_shard(backend, local),
            in_specs=({name: split.spec(name) for name in call.inputs},),
            out_specs={name: split.spec(name) for name in call.outputs},
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )({name: jax.reshard(x, NamedSharding(mesh, split.spec(name))) for name, x in arrays.items()})
        return jax.reshard(outputs, output_shardings(call, avals))


def _split_by_types(call: Call, avals: Mapping[str, Any]) -> Split:
    return Split(call, avals, {name: avals[name].sharding.spec for name in call.inputs}, mesh_of(avals).shape)


def _as_tuple(entry: str | MeshAxes | None) -> MeshAxes:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)
