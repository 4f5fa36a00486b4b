"""The runtime library: its settings, its records, and a stand-in for `jaxattn._ffi`."""

import ctypes
import dataclasses
import functools
import os

from tests.simulator.metal import build

_Compile = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)


@_Compile
def _compile(source, answer, capacity):
    try:
        text = os.fsencode(build.kernel_library(source.decode()))
    except Exception as error:  # No exception can pass through the C++ caller.
        text = f"!{error}".encode()
    text = text[: capacity - 1] + b"\0"
    ctypes.memmove(answer, text, len(text))


class _Machine(ctypes.Structure):
    _fields_ = (
        ("compile", _Compile),
        ("seed", ctypes.c_uint32),
        *((name, ctypes.c_uint64) for name in ("lanes", "max_threads", "threadgroup_bytes", "max_buffer_bytes")),
        *((name, ctypes.c_bool) for name in ("guards", "other_layout", "idles")),
        ("failing", ctypes.c_char * 96),
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    """The simulated Mac's limits and injected failures. machine.h describes the fields."""

    seed: int = 0
    lanes: int = 32
    max_threads: int = 1024
    threadgroup_bytes: int = 32 << 10
    max_buffer_bytes: int = 1 << 32
    guards: bool = True
    other_layout: bool = False
    idles: bool = False
    failing: str = ""


class Mac:
    """One instance of the library. It has the Metal functions of `jaxattn._ffi`."""

    def __init__(self, path: os.PathLike, mode: int = ctypes.RTLD_LOCAL) -> None:
        self.library = ctypes.CDLL(os.fspath(path), mode)
        self.library.SimulatedMacSettings.restype = ctypes.POINTER(_Machine)
        self.misuses: list[str] = []
        self.configure(Settings())

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        values = dataclasses.asdict(settings) | {"failing": settings.failing.encode()}
        self.library.SimulatedMacSettings()[0] = _Machine(_compile, **values)

    def counts(self) -> dict[str, int]:
        """Counts the "live <kind>" objects and each selector's messages. It also brings `misuses` up to date."""
        lines = self._call("Report").splitlines()
        self.misuses += [line for line in lines if line.startswith("misuse")]
        return {name: int(n) for name, _, n in (x.rpartition(" ") for x in lines) if not name.startswith("misuse")}

    def metal_handler(self):
        return self.library.SimulatedMacExecute

    def metal_device(self) -> str:
        return self._call("Device")

    def metal_totals(self) -> tuple[int, ...]:
        return tuple(map(int, self._call("Totals").split()))

    def metal_load(self, plan: bytes) -> None:
        self._call("Load", plan, ctypes.c_size_t(len(plan)))

    def metal_run(self, plan: bytes, spans: list[tuple[int, int]], first_output: int) -> None:
        buffers = (ctypes.c_uint64 * (2 * len(spans)))(*(word for span in spans for word in span))
        self._call("Run", plan, ctypes.c_size_t(len(plan)), buffers, *map(ctypes.c_size_t, (len(spans), first_output)))

    def _call(self, name: str, *arguments) -> str:
        function = getattr(self.library, f"SimulatedMac{name}")
        function.restype = ctypes.c_char_p
        error, _, text = function(*arguments).decode(errors="replace").partition("\n")
        if error:
            raise {"ValueError": ValueError, "RuntimeError": RuntimeError}[error](text)
        return text


@functools.cache
def mac() -> Mac:
    return Mac(build.runtime_library(), ctypes.RTLD_GLOBAL)  # Kernels find their instructions in it.
