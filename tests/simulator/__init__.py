"""Runs the CUDA kernels, unchanged, on the CPU. docs/internals/simulator.md says how to use it and what is modelled."""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import sys
from collections.abc import Iterator
from unittest import mock

import jax

from jaxattn._backends import registry
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.runtime import compiler, handler, sources
from tests.simulator import build, runtime

__all__ = ["available", "installed", "reordered"]

_SIMULATED = ("cuda", "cuda_sm80")


@dataclasses.dataclass(frozen=True)
class _Machine:
    gpu: Gpu
    seed: int
    variant: object

    @property
    def target(self) -> Target:
        return Target(f"sm_{self.gpu.arch}", self.gpu)


# The machine is part of the key of JAX's caches, so a function compiled for one is compiled again for another.
_machine = jax.make_user_context(None)
_lowering_for: contextvars.ContextVar[_Machine | None] = contextvars.ContextVar("lowering_for", default=None)
_real_choose, _real_images = registry.choose, compiler.images


def available() -> bool:
    """Whether this machine can build and run the simulator."""
    return sys.platform == "linux" and build.compiler() is not None


@contextlib.contextmanager
def installed(arch: int = 90, sm_count: int = 3, *, seed: int = 0, variant: object = None) -> Iterator[None]:
    """Makes calls that name "cuda" or "cuda_sm80" run simulated when they are lowered for the CPU, in all threads.

    A fault in a kernel is raised as a `jax.errors.JaxRuntimeError` when the result is used. The contexts nest.

    Args:
      arch: The compute capability to plan for, without its dot.
      sm_count: The number of SMs. It is small by default, so that persistent CTAs take several tiles each.
      seed: The seed of the order in which warps run.
      variant: Any hashable value. JAX reuses nothing that it compiled under another, which a test needs if it patches
        a kernel's text or a planner.
    """
    _register()
    outer = _machine.get_global()
    _machine.set_global(_Machine(Gpu(arch, sm_count), seed, variant))
    try:
        with mock.patch.object(registry, "choose", _choose), mock.patch.object(compiler, "images", _images):
            yield
    finally:
        _machine.set_global(outer)


@contextlib.contextmanager
def reordered(shift: int) -> Iterator[None]:
    """Adds `shift` to the seed of every program, compiled already or not. Wait for results inside the context."""
    runtime.library().SimulatorShiftSeeds(shift)
    try:
        yield
    finally:
        runtime.library().SimulatorShiftSeeds(0)


@functools.cache
def _register() -> None:
    for name in handler.TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(runtime.library().SimulatorExecute), platform="cpu")


def _choose(call, shapes, target):
    if target.name != "cpu" or call.problem.implementation not in _SIMULATED:
        return _real_choose(call, shapes, target)
    machine = _machine.get_global()
    decision = _real_choose(call, shapes, machine.target)

    def run(call, arrays, target):
        token = _lowering_for.set(machine)
        try:
            return decision.entry.run(call, arrays, machine.target)
        finally:
            _lowering_for.reset(token)

    return dataclasses.replace(decision, entry=dataclasses.replace(decision.entry, run=run))


def _images(kernels, arch):
    if (machine := _lowering_for.get()) is None:
        return _real_images(kernels, arch)

    def image(kernel):
        return runtime.image(build.kernel_library(*sources.translation_unit(kernel)), machine.gpu, machine.seed)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return dict(zip(kernels, pool.map(image, kernels), strict=True))
