"""The hardware that programs are lowered for, and the families of kernels that each kind can run."""

from collections.abc import Callable

import jax

from jaxattn._backends.common.support import Family
from jaxattn._backends.common.target import Target
from jaxattn._backends.cuda.runtime import device
from jaxattn._backends.cuda.runtime import handler as cuda
from jaxattn._backends.metal.runtime import handler as metal

CUSTOM_CALLS = (*cuda.TARGETS, *metal.TARGETS)
"""The name of every custom call that a program may hold."""

_OTHER_TARGETS = ("cpu", "tpu", "rocm", "metal")


def _needs_gpu(archs: range, needs: str) -> Callable[[Target], str | None]:
    def obstacle(target: Target) -> str | None:
        if target.gpu is None:
            return target.fault or f"it needs an NVIDIA GPU, and the target is {target.name}"
        return None if target.gpu.arch in archs else f"{needs}, and the target is {target.name}"

    return obstacle


def _needs_mac(target: Target) -> str | None:
    if target.name == "metal":
        return None
    return f"it needs the CPU platform of a Mac with Apple silicon, and the target is {target.name}"


HOPPER = Family("cuda", "Hopper", _needs_gpu(range(90, 91), "the Hopper kernels need sm_90"))
PORTABLE = Family("cuda_sm80", "portable", _needs_gpu(range(80, 1000), "the portable kernels need sm_80 or later"))
METAL = Family("metal", "Metal", _needs_mac)
METAL_SCALAR = Family("metal_scalar", "Metal", _needs_mac)
XLA = Family("xla", "jax.numpy", lambda target: None)

METAL_VARIANTS: dict[str, str] = {METAL.name: "matrix", METAL_SCALAR.name: "scalar"}
"""How each Metal family multiplies: with `simdgroup_matrix`, or with scalar instructions."""


def target_for(platform: str) -> Target:
    """What lowering for one of JAX's platforms means in this process."""
    if platform == "cpu" and metal.is_apple_silicon():
        return Target("metal", fault=metal.fault())
    return device.current_target() if platform == "cuda" else Target(platform)


def default_target() -> Target:
    """What calls on JAX's default device are lowered for."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    platform = getattr(chosen, "platform", chosen) or jax.default_backend()
    if platform == "gpu":
        platform = "cuda" if device.present_gpu() else "rocm"
    return target_for(platform)


def named_target(name: str) -> Target:
    """The target that a name such as "sm_90" or "cpu" stands for. No such device need be present."""
    if name == "cuda":
        return device.current_target()
    gpu = device.named_gpu(name) if isinstance(name, str) else None
    if gpu is None and name not in _OTHER_TARGETS:
        others = ", ".join(map(repr, ("cuda", *_OTHER_TARGETS)))
        raise ValueError(f"explain: target must be a GPU architecture such as 'sm_90', or {others}, but is {name!r}.")
    return Target(name, gpu)
