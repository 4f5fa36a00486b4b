"""Registers the C++ handler with XLA, and emits the custom call that runs a plan."""

import importlib

import jax
from jax import lax

from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.runtime import compiler
from jaxattn._plan import Plan
from jaxattn._problems import Arrays

# The custom calls' names. One handler serves them all, and they differ only for the sake of profiles. Exported
# programs refer to them, so none may be removed.
TARGETS = (
    "jaxattn_flash_forward",
    "jaxattn_flash_backward",
    "jaxattn_flash_tangent",
    "jaxattn_weights_forward",
    "jaxattn_weights_backward",
    "jaxattn_quantized_matvec",
    "jaxattn_quantized_matmul",
    "jaxattn_sparse_forward",
    "jaxattn_sparse_backward",
    "jaxattn_decode",
)

# The operands that XLA may pass as slices in place, such as one layer of a stacked KV cache. They are made of whole
# rows, so an ordinary slice of one is aligned; the handler copies any other. Masks, ids and the like are left out,
# because they are often sliced at any element.
_READ_IN_PLACE = ("query", "query_pe", "key", "key_pe", "latent_scale", "value", "out", "d_out", "weights")

try:
    _ffi = importlib.import_module("jaxattn._ffi")
except ImportError as error:
    _fault: str | None = f"jaxattn's compiled handler cannot be imported ({error}); install the package with pip"
else:
    _fault = None
    jax.ffi.register_ffi_type("jaxattn_cuda_state", _ffi.cuda_state_type(), platform="CUDA")
    for _target in TARGETS:
        jax.ffi.register_ffi_target(_target, _ffi.cuda_handler(), platform="CUDA")


def fault() -> str | None:
    """The reason why no kernel can be launched, or None if they can."""
    return _fault


def totals() -> tuple[int, int]:
    """The number of kernels enqueued so far, and the nanoseconds of host time that the handler spent on them."""
    return _ffi.cuda_totals()


def run(plan: Plan, arrays: Arrays, gpu: Gpu) -> Arrays:
    """Compiles the plan's kernels, and emits its custom call on the `arrays` that it names. Returns all outputs."""
    encoded = plan.encode(compiler.images_for(plan.kernels, gpu))
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in plan.outputs.values()]
    call = jax.ffi.ffi_call(f"jaxattn_{plan.name}", results)
    # A barrier keeps XLA from fusing a slice or a write into the call, and costs nothing where there is none. Fused, a
    # result would be written straight into a larger array, which may hold the call's own operands.
    operands = [
        arrays[name] if name in _READ_IN_PLACE else lax.optimization_barrier(arrays[name]) for name in plan.inputs
    ]
    return dict(zip(plan.outputs, map(lax.optimization_barrier, call(*operands, plan=encoded)), strict=True))
