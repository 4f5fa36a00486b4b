"""The runtime library, and a way to hand plans to the product's launcher without XLA."""

import ctypes
import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence

import numpy as np

from jaxattn._backends.common.target import Gpu
from tests.simulator import build


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(build.runtime_library()), ctypes.RTLD_GLOBAL)  # Kernels find their instructions in it.
    loaded.SimulatorNewLauncher.restype = ctypes.c_void_p
    return loaded


def image(kernel_library: os.PathLike, gpu: Gpu, seed: int = 0) -> bytes:
    """What the fake driver takes for a cubin. See `Image` in cuda/driver.h."""
    return f"{gpu.arch} {gpu.sm_count} {gpu.shared_bytes} {seed} {kernel_library}".encode()


class Context(ctypes.Structure):
    """A context of the fake driver, on a device of its own."""

    _fields_ = (("id", ctypes.c_uint64), *((name, ctypes.c_int) for name in ("arch", "sm_count", "shared_bytes")))
    _ids = itertools.count()

    def __init__(self, gpu: Gpu):
        super().__init__(next(self._ids), gpu.arch, gpu.sm_count, gpu.shared_bytes)


class _Buffer(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("bytes", ctypes.c_uint64))


class _Request(ctypes.Structure):
    _fields_ = (
        ("launcher", ctypes.c_void_p),
        ("context", ctypes.POINTER(Context)),
        ("current", ctypes.POINTER(Context)),
        ("plan", ctypes.c_char_p),
        ("plan_bytes", ctypes.c_size_t),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("whole", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_size_t),
        ("inputs", ctypes.c_size_t),
        ("seed", ctypes.c_uint32),
        ("load_only", ctypes.c_bool),
        ("failing_call", ctypes.c_char_p),
        ("error", ctypes.c_char_p),
        ("calls", ctypes.c_char_p),
        ("context_restored", ctypes.c_bool),
    )


@dataclasses.dataclass(frozen=True)
class Outcome:
    error: str
    """The launcher's error, or "" if all went well."""
    calls: list[str]
    """Each call to the driver: its name, then its most telling arguments."""
    context_restored: bool
    """Whether the thread's stack of contexts ended as it began."""


class Launcher:
    """A new instance of the product's launcher, on the fake driver."""

    def __init__(self) -> None:
        self._handle = library().SimulatorNewLauncher()

    def run(
        self,
        plan: bytes,
        context: Context,
        inputs: Sequence[np.ndarray] = (),
        outputs: Sequence[np.ndarray] = (),
        *,
        whole: np.ndarray | None = None,
        current: Context | None = None,
        seed: int = 0,
        load_only: bool = False,
        failing_call: str = "",
    ) -> Outcome:
        """Runs `plan` on a stream of `context`, from a thread whose context is `current`, and fills in `outputs`.

        If the buffers are views of one `whole`, they keep their offsets on the device.
        """
        buffers = [_Buffer(x.ctypes.data, x.nbytes) for x in (*inputs, *outputs)]
        request = _Request(
            launcher=self._handle,
            context=ctypes.pointer(context),
            current=None if current is None else ctypes.pointer(current),
            plan=plan,
            plan_bytes=len(plan),
            buffers=(_Buffer * len(buffers))(*buffers),
            whole=None if whole is None else ctypes.pointer(_Buffer(whole.ctypes.data, whole.nbytes)),
            buffer_count=len(buffers),
            inputs=len(inputs),
            seed=seed,
            load_only=load_only,
            failing_call=failing_call.encode(),
        )
        library().SimulatorRun(ctypes.byref(request))
        calls = request.calls.decode(errors="replace").splitlines()
        return Outcome(request.error.decode(errors="replace"), calls, request.context_restored)
