"""The parts of tests/transforms/test_processes.py that run in processes of their own.

python -m tests.support.fresh NAME ARGUMENT...
"""

import contextlib
import functools
import json
import pathlib
import pickle
import sys
from unittest import mock

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import jaxattn
from jaxattn._backends.cuda.runtime import handler
from tests import simulator, support
from tests.support import meshes
from tests.support.plain import assert_same, inputs, jit, ours, plain, with_gradient

SPECS = [P("x", None, "y")] * 3


def _programs():
    """A training step on the kernels and its arguments, by name: on one device, and on an Explicit mesh."""
    args, step = inputs("cuda"), jax.jit(with_gradient(ours("cuda")))
    return {"single": (step, args), "mesh": (step, meshes.place(meshes.mesh_of(meshes.EXPLICIT), args, SPECS))}


def _with_cache(folder, scale):
    """Runs attention on an Auto mesh and checks it. Returns whether the persistent cache had the executable."""
    settings = {
        "jax_compilation_cache_dir": str(folder / "cache"),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
        "jax_remove_custom_partitioning_ptr_from_cache_key": True,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
    q, k, v = inputs("cuda")
    args = meshes.place(meshes.mesh_of(meshes.AUTO), (q, k, v), SPECS)
    lowered, events = jax.jit(lambda *xs: ours("cuda")(*xs, scale=scale / 8)).lower(*args), []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    compiled = lowered.compile()
    was_cached = "/jax/compilation_cache/cache_hits" in events
    assert_same(compiled(*args), jit(plain)(scale * q, k, v))
    return was_cached


def save(folder):
    for name, (step, args) in _programs().items():
        exported = jax.export.export(step, disabled_checks=jaxattn.export_checks())(*args)
        assert "jaxattn_flash_backward" in exported.mlir_module()
        (folder / f"{name}.exported").write_bytes(exported.serialize())
        (folder / f"{name}.compiled").write_bytes(
            pickle.dumps(serialize_executable.serialize(step.lower(*args).compile()))
        )
    return {"cached": _with_cache(folder, scale=1)}


def load(folder):
    ran = []
    with mock.patch.object(handler, "run", side_effect=AssertionError("a kernel was planned again")):
        for name, (_, args) in _programs().items():
            expected = jit(with_gradient(plain))(*map(np.asarray, args))
            exported = jax.export.deserialize(bytearray((folder / f"{name}.exported").read_bytes()))
            assert_same(jax.jit(exported.call)(*args), expected)
            devices = jax.devices()[: exported.nr_devices]
            saved = pickle.loads((folder / f"{name}.compiled").read_bytes())
            assert_same(serialize_executable.deserialize_and_load(*saved, execution_devices=devices)(*args), expected)
            ran.append(name)
    return {"ran": ran, "cached": [_with_cache(folder, scale) for scale in (1, 2)]}


def ring(port, process):
    """Runs one of two processes, with two devices each. Returns how many shards it checked."""
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    # Gloo would listen on whatever address the host's name has, and JAX has no setting for it.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh, args = meshes.mesh_of(meshes.AUTO, (4, 1)), inputs("xla", q_len=16, kv_len=16)
    sharding = NamedSharding(mesh, P(None, "x"))
    options = {"axis_name": "x", "layout": "zigzag", "is_causal": True, "return_residual": True}
    attend = jax.shard_map(
        functools.partial(jaxattn.ring_attention, **options), mesh=mesh, in_specs=sharding.spec, out_specs=sharding.spec
    )
    parts = [jax.make_array_from_callback(x.shape, sharding, jaxattn.zigzag(x, 4, 1).__getitem__) for x in args]
    found, expected = jit(with_gradient(attend))(*parts), jit(with_gradient(plain))(*args)
    checked = 0
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        for shard in x.addressable_shards:
            assert_same(shard.data, jaxattn.zigzag(np.asarray(y), 4, 1)[shard.index])
            checked += 1
    jax.distributed.shutdown()
    return {"devices": mesh.size, "checked": checked}


def main(name, *arguments):
    if name == "ring":
        return ring(*arguments)
    jax.config.update("jax_num_cpu_devices", 4)
    with simulator.installed() if support.is_simulated("cuda") else contextlib.nullcontext():
        return {"save": save, "load": load}[name](pathlib.Path(*arguments))


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
