"""Measures, in fresh processes, the time of a kernel's first call and the handler's host overhead for each launch."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from jaxattn._backends.cuda.runtime import handler
from jaxattn._cli.bench.workload import FORWARD, TRAIN, Contender

_LAUNCHES = 1000


def reader(cache: str, figure: str) -> Callable[[], float]:
    """Returns a gauge's function. `cache` is "cold" or "warm", and `figure` is a key of what `measure` returns."""
    return lambda: _figures()[cache][figure]


def measure(implementation: str, length: int) -> dict[str, float]:
    """Returns the seconds of a first forward and then a first training call, and the handler's µs per launch."""
    x = jax.device_put(np.random.default_rng(0).standard_normal((1, length, 2, 128)).astype(jnp.bfloat16))
    jax.block_until_ready(jax.jit(jnp.tanh)(x))  # Starting JAX and the device is not our cost.
    ours = Contender("", jaxattn.dot_product_attention).where(is_causal=True, implementation=implementation)
    forward = functools.partial(jax.jit(ours.forward), {}, [x] * 3)
    figures = {}
    for mode, call in {FORWARD: forward, TRAIN: functools.partial(jax.jit(ours.train), {}, [x] * 3, [x])}.items():
        start = time.perf_counter()
        jax.block_until_ready(call())
        figures[mode] = time.perf_counter() - start
    before = handler.totals()
    jax.block_until_ready([forward() for _ in range(_LAUNCHES)])
    launches, nanoseconds = np.subtract(handler.totals(), before)
    if launches:
        figures["handler"] = float(nanoseconds / launches / 1e3)
    return figures


@functools.cache
def _figures() -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory(prefix="jaxattn-") as cache:
        return {state: in_fresh_process(cache) for state in ("cold", "warm")}


def in_fresh_process(cache: str, implementation: str = "cuda", length: int = 1024) -> dict[str, float]:
    """Runs `measure` with `cache` as the folder of compiled kernels."""
    settings = {
        "JAXATTN_CACHE_DIR": cache,
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # This process holds most of the GPU's memory.
    }
    command = [sys.executable, "-m", __name__, implementation, str(length)]
    child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    if child.returncode:
        raise RuntimeError(f"the process exited with {child.returncode}: {child.stderr[-500:]}")
    return json.loads(child.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
