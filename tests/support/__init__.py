"""Where the tests run, and `dot_product_attention` on one implementation."""

import contextlib
import functools
import pathlib

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn._backends.metal.runtime import handler
from tests import simulator
from tests.simulator import metal

ROOT = pathlib.Path(__file__).parents[2]
_HAS_MAC = handler.is_apple_silicon()  # Before any simulator is installed.


@functools.cache
def has_gpu():
    return jax.default_backend() == "gpu" and "cuda" in jax.devices()[0].client.platform_version.lower()


def has_mac():
    return _HAS_MAC


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def large(test):
    """Marks a test that needs many gigabytes. A process keeps the GPU memory that it has used, so all share one."""
    is_small = has_gpu() and jax.devices()[0].memory_stats()["bytes_limit"] < 55 * 2**30
    return pytest.mark.skipif(is_small, reason="needs a GPU with 80 GB")(pytest.mark.xdist_group("large")(test))


def is_simulated(implementation):
    return not has_mac() if implementation.startswith("metal") else implementation != "xla" and not has_gpu()


def runs_in(implementation, dtype):
    """Whether the `dtype` fixture runs. A simulated kernel takes seconds to build, so test_dense.py has its others."""
    return dtype == "bfloat16" or not is_simulated(implementation)


def running(implementation):
    """A context in which calls can name the implementation: on its hardware, or else simulated."""
    if implementation.startswith("metal"):
        return on_metal()
    if is_simulated(implementation) and not simulator.available():
        pytest.skip("needs a CUDA device or the simulator")
    return simulator.installed() if is_simulated(implementation) else contextlib.nullcontext()


def on_metal():
    """A context in which calls can name "metal": on a Mac's GPU, or else simulated."""
    if has_mac():
        return contextlib.nullcontext()
    if reason := "the Metal simulator is for machines with no GPU" if has_gpu() else metal.obstacle():
        pytest.skip(reason)
    return metal.installed()


def finest_dtype(implementation):
    """The most precise dtype that reaches an implementation's own kernels. Hopper's do not take float32."""
    return "float16" if implementation == "cuda" else "float32"


def bind(implementation):
    """`dot_product_attention` on one implementation. On a kernel, a float64 call checks the refusal and skips."""

    def attend(query, key, value, bias=None, mask=None, **options):
        call = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask, **options}
        run = functools.partial(jaxattn.dot_product_attention, **call, implementation=implementation)
        if implementation == "xla" or jnp.result_type(query) != "float64":
            return run()
        with pytest.raises(ValueError, match=f"implementation='{implementation}' cannot run this call"):
            jaxattn.explain(run, target=None if has_gpu() else "sm_90")
        pytest.skip("no kernel takes float64")

    return attend
