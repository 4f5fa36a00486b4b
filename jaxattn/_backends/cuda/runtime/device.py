"""Finds out which GPU to lower for, and whether kernels can be built and launched."""

import ctypes
import functools
import os
import re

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


def present_gpu() -> Gpu | None:
    """The first local GPU, or None. Like XLA, jaxattn compiles for one kind of GPU in a process."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    return Gpu(int(device.compute_capability.replace(".", "")), device.core_count)


def current_target() -> Target:
    """The target of the "cuda" platform: the GPU that JAXATTN_CUDA_ARCH names, or else the local one."""
    gpu = present = present_gpu()
    if name := os.environ.get(_ARCH_VARIABLE):
        if (named := named_gpu(name)) is None:
            raise ValueError(f"{_ARCH_VARIABLE} must name a GPU architecture such as sm_90, but is {name!r}.")
        gpu = present if present and present.arch == named.arch else named
    if gpu is None:
        return Target("cuda", fault=f"no NVIDIA GPU is present; to lower for one, set {_ARCH_VARIABLE}, e.g. to sm_90")
    driver_major = _driver_major() if gpu is present else None
    return Target(f"sm_{gpu.arch}", gpu, fault=handler.fault() or nvrtc.fault_for(gpu.arch, driver_major))


@functools.cache
def _driver_major() -> int:
    """The major version of the newest CUDA that the local driver runs. JAX has loaded that driver already."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000
