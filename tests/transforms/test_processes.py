"""Programs that outlive their process or span two: export, compiling ahead of time, the persistent cache, a ring."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn
from tests import simulator, support
from tests.support import ROOT
from tests.support.meshes import AUTO, mesh_of, place
from tests.support.plain import assert_same, inputs, jit, on_kernels, ours, plain, with_gradient


def run_fresh(*commands, **variables):
    """Runs commands of tests/support/fresh.py side by side, and returns what each reported."""
    # gRPC would send even loopback traffic to a proxy.
    environment = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")} | variables
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        children = []
        for command in commands:
            arguments = [sys.executable, "-m", "tests.support.fresh", *map(str, command)]
            children.append(stack.enter_context(subprocess.Popen(arguments, **options)))
            stack.callback(children[-1].kill)
        outputs = [child.communicate(timeout=400)[0] for child in children]
    assert [child.returncode for child in children] == [0] * len(children)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.slow
@pytest.mark.skipif(not support.has_gpu() and not simulator.available(), reason="needs a CUDA device or the simulator")
def test_saved_programs_run_in_a_fresh_process(tmp_path):
    """The cache must give back the program with the same scale, and must not take it for the one with another."""
    assert run_fresh(("save", tmp_path)) == [{"cached": False}]
    assert run_fresh(("load", tmp_path)) == [{"ran": ["single", "mesh"], "cached": [True, False]}]


@pytest.mark.slow
def test_ring_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    reports = run_fresh(("ring", port, 0), ("ring", port, 1), JAX_PLATFORMS="cpu")
    assert reports == [{"devices": 4, "checked": 10}] * 2


def test_export_with_symbolic_shapes():
    shapes = jax.export.symbolic_args_specs(inputs("xla"), ["b, t, _, _", "b, s, _, _", "b, s, _, _"])
    exported = jax.export.export(jax.jit(with_gradient(ours(None))), disabled_checks=jaxattn.export_checks())(*shapes)
    args = inputs("xla", batch=(3,), q_len=4, kv_len=9)
    assert_same(jit(exported.call)(*args), jit(with_gradient(plain))(*args))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@on_kernels
def test_export_on_an_auto_mesh_warns_and_is_right(implementation):
    args = inputs(implementation)
    placed = place(mesh_of(AUTO), args, [P("x", None, "y")] * 3)
    with pytest.warns(RuntimeWarning, match="gathered arrays.*Use Explicit axes or shard_map"):
        exported = jax.export.export(jax.jit(ours(implementation)), disabled_checks=jaxattn.export_checks())(*placed)
    assert_same(jit(exported.call)(*placed), jit(plain)(*args))


def test_export_for_a_mesh_of_gpus_that_is_not_here(monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm_90")
    mesh = jax.sharding.AbstractMesh((16, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)
    x = jax.ShapeDtypeStruct((16, 128, 2, 64), np.float16, sharding=NamedSharding(mesh, P("x", None, "y")))
    export = jax.export.export(jax.jit(ours("cuda")), platforms=["cuda"], disabled_checks=jaxattn.export_checks())
    (call,) = (line for line in export(x, x, x).mlir_module().splitlines() if "@jaxattn_flash_forward" in line)
    assert "tensor<1x128x1x64xf16>" in call


@pytest.mark.slow
def test_import_brings_in_no_framework():
    program = "import sys, jaxattn; assert not {'flax', 'equinox'} & set(sys.modules); jaxattn.flax.attention_fn()"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
