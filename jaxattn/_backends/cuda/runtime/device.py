"""Finds out which GPU to lower for, and whether kernels can be built and launched."""

import ctypes
import functools
import os
import re
import warnings

import jax

from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.runtime import handler, nvrtc

_ARCH_VARIABLE = "JAXATTN_CUDA_ARCH"
# The SM counts of an A100, an H100 SXM and a B200. They are used only when lowering for a GPU that is not present.
_TYPICAL_SM_COUNTS = {80: 108, 90: 132, 100: 148}


def named_gpu(name: str) -> Gpu | None:
    """The GPU that a name like "sm_90" stands for, or None for any other kind of name."""
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", name)
    if match is None:
        return None
    arch = int(match[1])
    return Gpu(arch, _TYPICAL_SM_COUNTS.get(arch, 80))


def local_gpus() -> list[Gpu]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
    return [Gpu(int(device.compute_capability.replace(".", "")), device.core_count) for device in devices]


def present_gpu() -> Gpu | None:
    """A GPU whose plans run on every local one, or None. JAX lowers a function once for all of them."""
    if not (gpus := local_gpus()):
        return None
    archs, sm_count = sorted({gpu.arch for gpu in gpus}, reverse=True), min(gpu.sm_count for gpu in gpus)
    if len(archs) == 1 or archs[-1] < 80:
        return Gpu(archs[-1], sm_count)
    # Every later GPU has all that sm_80 and sm_86 have, except that some have only the shared memory of sm_86.
    has_room = min(gpu.shared_bytes for gpu in gpus) >= Gpu(80, sm_count).shared_bytes
    return Gpu(80 if has_room else 86, sm_count, stands_for=tuple(archs))


def current_target() -> Target:
    """The target of the "cuda" platform: the GPU that JAXATTN_CUDA_ARCH names, or else the local ones."""
    local = local_gpus()
    if name := os.environ.get(_ARCH_VARIABLE):
        if (named := named_gpu(name)) is None:
            raise ValueError(f"{_ARCH_VARIABLE} must name a GPU architecture such as sm_90, but is {name!r}.")
        local = [each for each in local if each.arch == named.arch]
        gpu = local[0] if local else named
    elif present := present_gpu():
        gpu = present
        _warn_of_unlike_gpus(frozenset(each.arch for each in local))
    else:
        return Target("cuda", fault=f"no NVIDIA GPU is present; to lower for one, set {_ARCH_VARIABLE}, e.g. to sm_90")
    faults = (nvrtc.fault_for(arch, _driver_major() if local else None) for arch in gpu.compiled_archs)
    return Target(f"sm_{gpu.arch}", gpu, fault=handler.fault() or next(filter(None, faults), None))


@functools.cache
def _warn_of_unlike_gpus(archs: frozenset[int]) -> None:
    """Warns once if one GPU costs another its kernels. Smaller tiles alone are not worth a warning."""
    if min(archs) < 80 <= max(archs):
        slower = "jax.numpy"
    elif len(archs) > 1 and 90 in archs:
        slower = "the portable kernels"
    else:
        return
    warnings.warn(
        f"jaxattn is using {slower} on all of this process's GPUs, because they are unlike "
        f"({', '.join(f'sm_{arch}' for arch in sorted(archs))}). To run on one kind at full speed, hide the others "
        f"with CUDA_VISIBLE_DEVICES, or set {_ARCH_VARIABLE}, e.g. to sm_{90 if 90 in archs else max(archs)}.",
        RuntimeWarning,
        stacklevel=1,
    )


@functools.cache
def _driver_major() -> int:
    """The major version of the newest CUDA that the local driver runs. JAX has loaded that driver already."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000
