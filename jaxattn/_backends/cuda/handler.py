"""Registers the C++ handler with XLA, and emits the custom call that runs a plan."""

import importlib

import jax

from jaxattn._backends.cuda import compiler
from jaxattn._backends.target import Gpu
from jaxattn._plan import Plan
from jaxattn._problems import Arrays

# One handler serves them all; the names are for profiles. Exported programs refer to them, so none may go.
TARGETS = (
    "jaxattn_flash_forward",
    "jaxattn_flash_backward",
    "jaxattn_weights_forward",
    "jaxattn_weights_backward",
    "jaxattn_quantized_matvec",
    "jaxattn_sparse_forward",
    "jaxattn_sparse_backward",
    "jaxattn_decode",
)

try:
    _ffi = importlib.import_module("jaxattn._ffi")
except ImportError as error:
    _fault: str | None = f"jaxattn's compiled handler cannot be imported ({error}); install the package with pip"
else:
    _fault = None
    for _target in TARGETS:
        jax.ffi.register_ffi_target(_target, _ffi.cuda_handler(), platform="CUDA")


def fault() -> str | None:
    """Why nothing can be launched, or None."""
    return _fault


def totals() -> tuple[int, int]:
    """Kernels enqueued so far, and the nanoseconds of host time that the handler took over them."""
    return _ffi.cuda_totals()


def run(plan: Plan, arrays: Arrays, gpu: Gpu) -> Arrays:
    """Builds the plan's kernels and calls it on those of `arrays` that it names. Returns all its outputs."""
    encoded = plan.encode(compiler.images(plan.kernels, gpu.arch))
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in plan.outputs.values()]
    call = jax.ffi.ffi_call(f"jaxattn_{plan.name}", results)
    return dict(zip(plan.outputs, call(*(arrays[name] for name in plan.inputs), plan=encoded), strict=True))
