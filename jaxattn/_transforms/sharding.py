"""Splits a call over the mesh axes that its operands' types carry.

Batch axes and heads are independent, so each shard runs the call on its own part. Any other sharded axis is gathered.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxattn._problems import Arrays, Axes, Call, Mode, primal

MeshAxes = tuple[str, ...]


def vary_together(arrays: Arrays) -> Arrays:
    """Inside `shard_map`, marks each array as varying over every axis that any of them does.

    It must be called outside the derivative rules: its transpose is the sum that a replicated operand's gradient needs.
    """
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    union = frozenset().union(*varying.values())
    return {
        name: lax.pcast(x, tuple(sorted(union - varying[name], key=str)), to="varying") if union - varying[name] else x
        for name, x in arrays.items()
    }


class Split:
    """Which mesh axes divide which axes of a call, given its inputs' abstract values."""

    def __init__(self, call: Call, avals: dict[str, Any]) -> None:
        self._call, self._avals = call, avals
        self._batch_axes = tuple(f"batch_{i}" for i in range(len(call.batch_shape(avals))))
        sharded = [aval for aval in avals.values() if any(aval.sharding.spec)]
        self.is_sharded = bool(sharded)
        self.mesh: AbstractMesh = (sharded or list(avals.values()))[0].sharding.mesh
        self._mesh_axes: dict[str, MeshAxes] = {}
        independent, kv_heads = self._batch_axes + call.problem.independent_axes, 1
        for name, aval in avals.items():
            for axis, size, entry in zip(self._axes(name), aval.shape, aval.sharding.spec, strict=True):
                kv_heads = size if axis == "kv_heads" else kv_heads
                wanted = _as_tuple(entry)
                if wanted and axis in independent and set(wanted).isdisjoint(self._used()):
                    self._mesh_axes.setdefault(axis, wanted)
        heads = self._mesh_axes.get("heads", ())
        if kv_heads % math.prod(self.mesh.shape[axis] for axis in heads) == 0:
            self._mesh_axes["kv_heads"] = heads
        elif kv_heads > 1:
            del self._mesh_axes["heads"]

    def output_spec(self, name: str, shape: tuple[int, ...]) -> PartitionSpec:
        """The sharding in an output's type. A gradient's is its operand's."""
        spec = self._local_spec(name, shape)
        if self._call.mode is not Mode.BACKWARD:
            return spec
        mapped = self._call.mapped
        return PartitionSpec(*spec[:mapped], *self._avals[primal(name)].sharding.spec[mapped:])

    def run(self, body: Callable[[Arrays], Arrays], arrays: Arrays, shapes: dict[str, tuple[int, ...]]) -> Arrays:
        """Runs `body` on each shard. `shapes` are those of the whole outputs."""
        if not self.is_sharded:
            return body(arrays)
        in_specs = {name: self._local_spec(name, x.shape) for name, x in arrays.items()}
        out_specs = {name: self._local_spec(name, shape) for name, shape in shapes.items()}

        def on_shard(local: Arrays) -> Arrays:
            outputs = body(local)
            for name, spec in out_specs.items():
                # The shards that share an operand each hold a part of its gradient.
                if shared := sorted(self._used().difference(*map(_as_tuple, spec)), key=str):
                    outputs[name] = lax.psum(outputs[name], tuple(shared))
            return outputs

        def reshard(x: jax.Array, spec: PartitionSpec) -> jax.Array:
            return jax.reshard(x, NamedSharding(self.mesh, spec))

        with jax.sharding.use_abstract_mesh(self.mesh):
            names = set(self.mesh.explicit_axes)
            split = jax.shard_map(
                on_shard, in_specs=(in_specs,), out_specs=out_specs, axis_names=names, check_vma=False
            )
            outputs = split({name: reshard(x, in_specs[name]) for name, x in arrays.items()})
            return {name: reshard(x, self.output_spec(name, x.shape)) for name, x in outputs.items()}

    def _axes(self, name: str) -> Axes:
        return self._batch_axes + self._call.axes(name)

    def _used(self) -> set[str]:
        return set().union(*self._mesh_axes.values())

    def _local_spec(self, name: str, shape: tuple[int, ...]) -> PartitionSpec:
        entries = zip(self._axes(name), shape, strict=True)
        return PartitionSpec(*(None if size == 1 else self._mesh_axes.get(axis) or None for axis, size in entries))


def _as_tuple(entry: str | MeshAxes | None) -> MeshAxes:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)
