"""Shards a call over Auto mesh axes, where only the compiler knows the shardings.

Left alone, the compiler would gather a kernel's operands. So XLA's partitioner is given a rule that says which axes go
together, and calls back once it has chosen the shardings. Only then are the shards' shapes known and kernels planned.
"""

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxattn._backends.common import sources
from jaxattn._backends.common.target import Target
from jaxattn._problems import Arrays, Call
from jaxattn._transforms import query_shards, sharding

_NO_MESH = AbstractMesh((), ())

# The callback traces a shard under the caller's mesh. If that has Explicit axes, JAX adds sharding constraints, which
# XLA cannot compile once it has partitioned the program. This identity takes the mesh out of an array's type.
_drop_mesh_p = Primitive("jaxattn_drop_mesh")
_drop_mesh_p.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape, x.dtype))
mlir.register_lowering(_drop_mesh_p, lambda context, x: [x])


def has_auto_axes(context: mlir.LoweringRuleContext, avals: Mapping[str, Any]) -> bool:
    """Whether the compiler may shard these operands. Inside `shard_map`, even a partial one, it cannot call back."""
    axes, mesh = context.module_context.axis_context, sharding.mesh_of(avals)
    if not isinstance(axes, mlir.ShardingContext) or axes.num_devices == 1:
        return False
    return mesh.empty or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def can_leave_to_xla(call: Call, avals: Mapping[str, Any]) -> bool:
    """Whether XLA may partition the `jax.numpy` form itself. It would gather if shards cut GQA groups, or the queries.

    A program that needs no callback can be exported, and is found in the persistent cache. Nearly any call's queries
    might be cut, and few are, so that alone is no reason to make the cache miss.
    """
    modifiers = (getattr(call.problem, name, None) for name in ("score_mod", "mask_mod"))
    if any(modifier and modifier.objects for modifier in modifiers):
        return True  # It may hold a host callback, and one that is lowered while XLA partitions crashes the process.
    heads, kv_heads = sharding.head_counts(call, {name: x.shape for name, x in avals.items()})
    mesh = sharding.mesh_of(avals)
    sizes = [mesh.shape[axis] for axis in mesh.auto_axes if mesh.shape[axis] > 1]
    cuts_groups = kv_heads != 1 and any(heads % size == 0 and kv_heads % size for size in sizes)
    q_len = avals["query"].shape[-3] if "q_len" in call.problem.independent_axes else 1
    cuts_queries = isinstance(q_len, int) and q_len > 1 and (mesh.empty or any(q_len % size == 0 for size in sizes))
    return call.problem.xla_can_partition and not cuts_groups and (not cuts_queries or _callback_misses_cache())


def _callback_misses_cache() -> bool:
    config: Any = jax.config
    has_cache = config.jax_enable_compilation_cache and bool(config.jax_compilation_cache_dir)
    return has_cache and not config.jax_remove_custom_partitioning_ptr_from_cache_key


def warn_of_gathers(call: Call) -> None:
    warnings.warn(
        f"{call.problem.op}: on Auto mesh axes, kernels run on whole, gathered arrays if the program is exported, "
        "is lowered without its devices or does not use Shardy. Use Explicit axes or shard_map.",
        RuntimeWarning,
        stacklevel=1,
    )


def prepare(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext | None:
    """Returns a context in which to lower `on_auto_axes`, or None if the program cannot hold a callback."""
    module = context.module_context
    axes: Any = module.axis_context
    devices = module.backend.devices()[: axes.num_devices] if module.backend else []
    has_shardy = getattr(jax.config, "jax_use_shardy_partitioner", True)
    if module.lowering_parameters.for_export or len(devices) < axes.num_devices or not has_shardy:
        return None
    # custom_partitioning wants the devices, which jit gives only if it met that primitive while tracing. They serve
    # as labels for the shards, so any will do.
    axes = dataclasses.replace(axes, device_assignment=tuple(devices), abstract_mesh=None)
    return context.replace(module_context=module.replace(axis_context=axes))


def on_auto_axes(
    whole: Callable[[Call, Arrays], Arrays], target: Target, backend: sharding.Backend, call: Call, arrays: Arrays
) -> Arrays:
    """Runs `backend` on each shard, through `custom_partitioning`. `whole` is traced only for the outputs' types."""
    avals = {name: jax.typeof(x) for name, x in arrays.items()}
    has_x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64  # XLA may call back later, or on another thread.

    def by_position(fn: Callable[[Arrays], Arrays]) -> Callable[..., list[jax.Array]]:
        def positional(digest: jax.Array, *args: jax.Array) -> list[jax.Array]:
            outputs = fn(dict(zip(call.inputs, args, strict=True)))
            return [outputs[name] for name in call.outputs]

        return positional

    def partition(_: Mesh, operands: Any, results: Any) -> tuple[Any, ...]:
        mesh, specs = decode(dict(zip(call.inputs + call.outputs, (*operands[1:], *results), strict=True)))
        split = sharding.Split(call, avals, specs, mesh.shape)
        inputs, outputs = ([NamedSharding(mesh, split.spec(x)) for x in names] for names in (call.inputs, call.outputs))

        def on_shard(local: Arrays) -> Arrays:
            with jax.sharding.use_abstract_mesh(_NO_MESH), jax.enable_x64(has_x64):
                return split.on_shard(backend, {name: _drop_mesh_p.bind(x) for name, x in local.items()})

        return mesh, by_position(on_shard), outputs, (NamedSharding(mesh, PartitionSpec()), *inputs)

    partitioned = custom_partitioning(by_position(functools.partial(whole, call)))
    partitioned.def_partition(partition, decode_shardings=False, sharding_rule=_rule(call, avals))

    def run(arrays: Arrays) -> Arrays:
        arrays = query_shards.gathering_anew(call, arrays)
        outputs = partitioned(_digest(call, target), *(arrays[name] for name in call.inputs))
        return dict(zip(call.outputs, outputs, strict=True))

    mesh = sharding.mesh_of(avals)
    if not mesh.explicit_axes:
        return run(arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(run, out_sharding=sharding.output_shardings(call, avals))(arrays)


def _rule(call: Call, avals: Mapping[str, Any]) -> SdyShardingRule:
    """Returns the Shardy rule, in which axes of one name and size are one factor.

    Query heads and KV heads are one factor too, if there are as many of each. With GQA they stay apart. As a compound
    factor they would have the compiler split KV heads over a part of a mesh axis and gather their gradients, or keep
    query heads whole where the shards do not hold whole groups.
    """
    shapes = {name: x.shape for name, x in avals.items()} | call.output_shapes(avals)

    def mapping(name: str) -> ArrayMapping:
        axes = ("heads" if x == "kv_heads" else x for x in sharding.all_axes(call, name, len(shapes[name])))
        return ArrayMapping(*(f"{axis}_{size}" for axis, size in zip(axes, shapes[name], strict=True)))

    return SdyShardingRule((ArrayMapping("digest"), *map(mapping, call.inputs)), tuple(map(mapping, call.outputs)))


def decode(arrays: Mapping[str, Any]) -> tuple[Mesh, dict[str, PartitionSpec]]:
    """Recovers a mesh, with axes of prime size, and a spec for each of these arrays, whose shardings name no mesh.

    A device's place in the assignment is a number in mixed radix, each digit of which steps along one axis of an array
    or along none. The digits are found from the lowest up. Arrays that are laid out in any other way count as whole.
    """
    tiles = {}
    for name, x in arrays.items():
        count = x.sharding.num_devices
        # The array's own shape will not do here, because the number of shards need not divide it.
        slices = x.sharding.devices_indices_map((count,) * x.ndim)
        tiles[name] = np.array([[part.start or 0 for part in parts] for parts in slices.values()], int)
    devices = np.array(list(slices))
    radices: list[int] = []
    steps: list[dict[str, np.ndarray]] = []
    while count > 1:
        radix = next((p for p in range(2, count + 1) if count % p == 0 and _is_digit(tiles, p)), None)
        if radix is None:
            return Mesh(devices, ("all",)), {}
        radices.insert(0, radix)
        steps.insert(0, {name: x[1] for name, x in tiles.items()})
        tiles, count = {name: x[::radix] for name, x in tiles.items()}, count // radix
    names = tuple(f"digit_{i}" for i in range(len(radices)))

    def entry(name: str, axis: int) -> tuple[str, ...] | None:
        along = {digit: step[name][axis] for digit, step in zip(names, steps, strict=True) if step[name][axis]}
        return tuple(sorted(along, key=lambda digit: -along[digit])) or None

    specs = {name: PartitionSpec(*(entry(name, axis) for axis in range(x.ndim))) for name, x in arrays.items()}
    return Mesh(devices.reshape(radices), names), specs


def _is_digit(tiles: Mapping[str, np.ndarray], radix: int) -> bool:
    """Whether, in each run of `radix` devices, every array's tiles advance by one and the same step."""
    return all(
        np.count_nonzero(x[1]) <= 1 and all((x[i::radix] == x[::radix] + i * x[1]).all() for i in range(radix))
        for x in tiles.values()
    )


def _digest(call: Call, target: Target) -> np.ndarray:
    """Returns a digest of the call and the kernel sources, to pass as an operand that nothing reads.

    The persistent cache's key is taken before the callback runs. Without this it would hold neither the options nor
    the kernels, and one call could be given another's executable.
    """
    return np.frombuffer(hashlib.sha256(f"{call} {target} {sources.digest()}".encode()).digest(), np.uint32)
