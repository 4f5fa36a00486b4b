"""Every kernel gives the same bits `--repeats` times. The simulator runs the warps in another order each time."""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn._backends.cuda.runtime import compiler, handler, sources
from tests import simulator, support
from tests.stress.workloads import WORKLOADS, Workload
from tests.support import compare

pytestmark = pytest.mark.sampled

_NEIGHBOUR = """
import jax, jax.numpy as jnp

x, square = jnp.ones((8192, 8192), "bfloat16"), jax.jit(lambda x: x @ x)
square(x).block_until_ready()
print("busy", flush=True)
while True:
    jax.block_until_ready([square(x) for _ in range(4)])
"""


@pytest.fixture(autouse=True)
def _kernels():
    if not (support.has_gpu() or simulator.available()):
        pytest.skip("needs a CUDA device or the simulator")
    with contextlib.nullcontext() if support.has_gpu() else simulator.installed(sm_count=2):
        yield


def build(name):
    return WORKLOADS[name](80 if support.has_gpu() else 1)


def assert_repeats(workload, repeats):
    def differs(name, x, first):
        if name in workload.unordered:
            return ~(abs(x - first).max() <= jnp.finfo(x.dtype).eps * abs(first).max())
        bits = [jax.lax.bitcast_convert_type(y, f"uint{8 * x.dtype.itemsize}") for y in (x, first)]
        return jnp.any(bits[0] != bits[1])

    @jax.jit
    def count(misses, results, first):
        return {name: misses[name] + differs(name, results[name], first[name]) for name in first}

    run, arrays = jax.jit(workload.function), jax.device_put(workload.arrays)
    first = run(arrays)
    assert all(np.isfinite(x).all() and np.any(x) for x in jax.device_get(first).values())
    misses = dict.fromkeys(first, np.int32(0))
    for repeat in range(1, repeats + 1):
        with contextlib.nullcontext() if support.has_gpu() else simulator.reordered(repeat):
            misses = count(misses, run(arrays), first)
            if not support.has_gpu() or repeat % 100 == 0:
                jax.block_until_ready(misses)
    assert not any(misses.values()), f"of {repeats} repeats, this many differ: {jax.tree.map(int, misses)}"


@pytest.mark.parametrize("name", WORKLOADS)
def test_results_repeat(name, request):
    assert_repeats(build(name), request.config.getoption("repeats"))


@pytest.mark.gpu
def test_results_repeat_beside_a_busy_process():
    """The two processes take turns on the GPU, so kernels are stopped and resumed while they wait at their barriers."""
    workloads = [build(name) for name in ("cuda-d128", "cuda-d512", "cuda-masked", "cuda-latent-decode")]
    runs = [(jax.jit(workload.function), jax.device_put(workload.arrays)) for workload in workloads]
    alone = jax.device_get([run(arrays) for run, arrays in runs])
    with subprocess.Popen([sys.executable, "-c", _NEIGHBOUR], stdout=subprocess.PIPE, text=True) as neighbour:
        try:
            assert neighbour.stdout.readline() == "busy\n"
            for workload, (run, arrays), expected in zip(workloads, runs, alone, strict=True):
                compare.assert_same_bits(run(arrays), expected)
                assert_repeats(workload, 200)
            assert neighbour.poll() is None
        finally:
            neighbour.kill()


def test_the_workloads_launch_every_kernel(monkeypatch):
    launched, run = set(), handler.run
    monkeypatch.setattr(handler, "run", lambda plan, *rest: launched.update(plan.kernels) or run(plan, *rest))
    monkeypatch.setattr(compiler, "images", lambda kernels, arch: dict.fromkeys(kernels, b"image"))
    jax.clear_caches()
    try:
        for workload in map(build, WORKLOADS):
            jax.jit(workload.function).lower(workload.arrays)
    finally:
        jax.clear_caches()
    root = sources.directory()
    assert {kernel.source for kernel in launched} == {path.relative_to(root).as_posix() for path in root.rglob("*.cu")}


@pytest.mark.slow
@pytest.mark.skipif(support.has_gpu(), reason="needs the simulator")
def test_an_unordered_sum_is_caught():
    """Atomic sums in float32 show that the order changes, and that one bit's difference is seen."""
    workload = WORKLOADS["cuda_sm80-sparse"](8)
    arrays = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x, workload.arrays)
    with pytest.raises(AssertionError, match=r"'gradient of key': [12], .*'gradient of query': 0"):
        assert_repeats(Workload(workload.function, arrays), 2)
