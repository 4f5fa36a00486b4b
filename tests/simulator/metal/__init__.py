"""Makes this machine pass for a Mac: the real handler runs the real kernels over a fake Metal.

See docs/internals/simulator.md.
"""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import jax

from jaxattn._backends.metal.runtime import handler
from tests.simulator.metal import runtime
from tests.simulator.metal.build import obstacle

__all__ = ["installed", "obstacle"]

# This is part of JAX's cache keys, so that nothing lowered for a plain CPU is reused here, nor the reverse.
_variant = jax.make_user_context(None)
# The handler keeps these objects for the life of the process, so they are not leaks.
_LASTING = {"live class", "live device", "live queue", "live pipeline"}


@contextlib.contextmanager
def installed(*, variant: object = None, **settings) -> Iterator[runtime.Mac]:
    """Makes the CPU platform a Mac's, in all threads. Leaving it checks that Metal was not misused and nothing leaked.

    Args:
      variant: Any hashable value. JAX reuses nothing that it compiled under another.
      **settings: Fields of `runtime.Settings`.
    """
    mac = _registered()
    outer, outer_settings = _variant.get_global(), mac.settings
    _variant.set_global(("metal", variant))
    mac.configure(runtime.Settings(**settings))
    try:
        with mock.patch.object(handler, "_ffi", mac), mock.patch.object(handler, "is_apple_silicon", lambda: True):
            yield mac
    finally:
        for array in jax.live_arrays("cpu"):  # A call that is still running holds objects.
            with contextlib.suppress(RuntimeError):
                array.block_until_ready()
        _variant.set_global(outer)
        mac.configure(outer_settings)
    leaks = {name: count for name, count in mac.counts().items() if name.startswith("live") and count}
    misuses, mac.misuses = mac.misuses, []
    assert not misuses, misuses
    assert _LASTING.issuperset(leaks), leaks


@functools.cache
def _registered() -> runtime.Mac:
    for name in handler.TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(runtime.mac().metal_handler()), platform="cpu")
    return runtime.mac()
