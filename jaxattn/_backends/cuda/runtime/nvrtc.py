"""Compiles CUDA C++ to a cubin. Needs no GPU and no driver."""

import ctypes
import dataclasses
import functools
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxattn._backends.common.target import Unusable


class CompileError(Unusable):
    """NVRTC could not build a kernel."""


@dataclasses.dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: bytes
    log: str


@functools.cache
def _bindings() -> Any:
    from cuda import pathfinder
    from cuda.bindings import nvrtc

    # NVRTC opens its builtins by bare name, which fails in a wheel's folder unless they are loaded already.
    if library := pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path:
        major, minor = _checked(nvrtc.nvrtcVersion())
        for builtins in pathlib.Path(library).parent.glob(f"libnvrtc-builtins.so.{major}.{minor}"):
            ctypes.CDLL(str(builtins))
    return nvrtc


@functools.cache
def fault() -> str | None:
    """The reason why no kernel can be compiled, or None if they can."""
    try:
        _bindings()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        return f"NVRTC is not available ({cause}); install jaxattn with its cuda13 or cuda12 extra"
    return None


def fault_for(arch: int, driver_major: int | None) -> str | None:
    """Why NVRTC cannot make a cubin that this GPU will load, or None.

    `driver_major` is the newest CUDA that the GPU's driver runs, or None if the GPU is not in this machine.
    """
    if missing := fault():
        return missing
    major, minor = version()
    if driver_major is not None and driver_major < major:
        return (
            f"NVRTC {major}.{minor} makes code that this CUDA {driver_major} driver cannot load; update the driver, "
            "or run `pip uninstall nvidia-cuda-nvrtc && pip install 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12`"
        )
    if arch not in supported_archs():
        package = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
        return (
            f"NVRTC {major}.{minor} does not know sm_{arch}; run `pip install --upgrade {package}`"
            + ", or install jaxattn with its cuda13 extra" * (major == 12)
        )
    return None


@functools.cache
def supported_archs() -> frozenset[int]:
    return frozenset(*_checked(_bindings().nvrtcGetSupportedArchs()))


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _checked(_bindings().nvrtcVersion())
    return major, minor


def flags(arch: int) -> list[str]:
    # wgmma and setmaxnreg exist only in Hopper's architecture-specific target.
    options = [f"-arch=sm_{arch}{'a' if arch == 90 else ''}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    # A hit in NVRTC's own cache, which came with 12.9, skips ptxas and so hides its warnings.
    return options + ["--no-cache"] * (version() >= (12, 9))


def compile_program(main: str, files: Mapping[str, str], options: Sequence[str]) -> Compiled:
    """Compiles `main`, which may include any of `files` by name."""
    nvrtc = _bindings()
    names, texts = [name.encode() for name in files], [text.encode() for text in files.values()]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(main.encode(), b"main.cu", len(files), texts, names))

    def fetch(size_of: Any, copy: Any) -> bytes:
        data = bytearray(*_checked(size_of(program)))
        _checked(copy(program, data))
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC failed with {status.name}:\n{log}")
        cubin = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(cubin, fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log)
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
