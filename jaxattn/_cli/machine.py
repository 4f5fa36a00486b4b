"""What this machine offers: its device, its software, and the implementations that can run."""

import importlib.metadata
import platform
import re
from typing import Any

import jax

import jaxattn
from jaxattn._backends import platforms
from jaxattn._backends.common.target import Target
from jaxattn._backends.cuda.runtime import nvrtc
from jaxattn._backends.metal import self_test
from jaxattn._backends.metal.runtime import handler

# Compiler options for programs that are not timed. Autotuning GEMMs on the GPU takes longer than all the rest of a
# compilation.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}

_OTHER_PACKAGES = r"jax-cuda\d+-plugin|cuda-bindings|nvidia-cudnn-cu\d+"


def target() -> Target:
    """Returns the target that calls on JAX's default device are lowered for."""
    return platforms.default_target()


def should_have_kernels(target: Target) -> bool:
    """Whether the hardware suits the CUDA kernels, whatever the state of the installation."""
    return platforms.PORTABLE.obstacle(target) is None


def obstacles(target: Target) -> dict[str, str | None]:
    """Returns, for each implementation, why it cannot run here, or None if it can."""
    if target.gpu is None:
        cuda: str | None = f"it needs an NVIDIA GPU, and JAX's default device is a {jax.default_backend().upper()}"
    else:
        cuda = platforms.PORTABLE.obstacle(target) or target.fault
    on_metal = {name: _metal_obstacle(variant, target) for name, variant in platforms.METAL_VARIANTS.items()}
    return {"cuda": cuda, "cuda_sm80": cuda, **on_metal, "xla": None}


def _metal_obstacle(variant: str, target: Target) -> str | None:
    if target.name != "metal":
        return "it needs the CPU platform of a Mac with Apple silicon"
    return target.fault or self_test.fault(variant)


def has_hopper_kernels(target: Target) -> bool:
    return platforms.HOPPER.obstacle(target) is None


def device_name() -> str:
    if target() == Target("metal"):
        return f"{handler.device_name()} and its CPU"
    return jax.local_devices()[0].device_kind


def versions() -> dict[str, str]:
    found = {"jaxattn": jaxattn.__version__, "python": platform.python_version()}
    found |= {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy")}
    for package in importlib.metadata.distributions():
        name = (package.metadata["Name"] or "").replace("_", "-")
        if re.fullmatch(_OTHER_PACKAGES, name):
            found[name] = package.version
    if nvrtc.fault() is None:
        found["NVRTC"] = ".".join(map(str, nvrtc.version()))
    return found
