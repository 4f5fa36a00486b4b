"""Registers the C++ handler on the CPU platform, and emits the custom call that runs a plan."""

import importlib
import platform
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.target import Unusable
from jaxattn._backends.metal.runtime import sources
from jaxattn._plan import Plan
from jaxattn._problems import Arrays

# One handler serves all these custom calls; the names are for profiles. Exported programs refer to them, so all stay.
TARGETS = ("jaxattn_metal_forward", "jaxattn_metal_backward", "jaxattn_metal_vector")

_OLDEST_MACOS = 14  # This is the first macOS with version 3.1 of the shading language.

try:
    _ffi: Any = importlib.import_module("jaxattn._ffi")
except ImportError as error:
    _ffi, _import_error = None, str(error)
if hasattr(_ffi, "metal_handler"):
    for _target in TARGETS:
        jax.ffi.register_ffi_target(_target, _ffi.metal_handler(), platform="cpu")


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def fault() -> str | None:
    """Why nothing can be launched on this Mac, or None."""
    if _ffi is None:
        return f"jaxattn's compiled handler cannot be imported ({_import_error}); install the package with pip"
    if not hasattr(_ffi, "metal_handler"):
        return f"jaxattn was built without Metal: {getattr(_ffi, 'metal_left_out', 'reinstall it')}"
    if (version := platform.mac_ver()[0]) and int(version.partition(".")[0]) < _OLDEST_MACOS:
        return f"the Metal kernels need macOS {_OLDEST_MACOS} or later, and this is {version}"
    try:
        _ffi.metal_device()
    except RuntimeError as error:
        return str(error)
    return None


def device_name() -> str:
    return _ffi.metal_device()


def totals() -> tuple[int, int]:
    """The number of calls run so far, and the nanoseconds that they took by the GPU's own clock."""
    return _ffi.metal_totals()


def encode(plan: Plan) -> bytes:
    """Serialises a plan and compiles its kernels, so that a failure shows while `jax.numpy` can still be chosen."""
    encoded = plan.encode({kernel: sources.program(kernel).encode() for kernel in plan.kernels})
    try:
        _ffi.metal_load(encoded)
    except RuntimeError as error:
        raise Unusable(str(error)) from None
    return encoded


def run(plan: Plan, arrays: Arrays) -> Arrays:
    """Calls the plan on those of `arrays` that it names. Returns all its outputs."""
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in plan.outputs.values()]
    call = jax.ffi.ffi_call(f"jaxattn_{plan.name}", results)
    return dict(zip(plan.outputs, call(*(arrays[name] for name in plan.inputs), plan=encode(plan)), strict=True))


def run_now(plan: Plan, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Like `run`, but without JAX, so that it works during a lowering. Floats that no kernel writes are NaN."""
    outputs = {
        name: np.full(x.shape, 255 if x.dtype == np.uint8 else np.nan, x.dtype) for name, x in plan.outputs.items()
    }
    buffers = [*(np.ascontiguousarray(arrays[name]) for name in plan.inputs), *outputs.values()]
    try:
        _ffi.metal_run(encode(plan), [(x.ctypes.data, x.nbytes) for x in buffers], len(plan.inputs))
    except RuntimeError as error:
        raise Unusable(str(error)) from None
    return outputs
