"""Compiles the simulator's runtime, and kernels for it, with the host's C++ compiler. Builds are cached on disk."""

import concurrent.futures
import fcntl
import functools
import hashlib
import json
import os
import pathlib
import platform
import shlex
import shutil
import subprocess
import tempfile

import jax

from jaxattn._backends.cuda.runtime import sources

HERE = pathlib.Path(__file__).resolve().parent
FFI = HERE.parents[1] / "ffi"

_COMMON_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-omit-frame-pointer"]
# The runtime leaves a failed kernel by a longjmp from one stack to another, which these defences would stop.
_RUNTIME_FLAGS = ["-U_FORTIFY_SOURCE", "-Wall", "-Wno-psabi"]
_KERNEL_FLAGS = ["-Og", "-g1", "-w", "-fno-exceptions", "-fsanitize=alignment", "-fno-stack-protector"]

Toolchain = tuple[list[str], str]
"""A compiler with the flags that every build has, and its version."""


class BuildError(Exception):
    """The host's compiler refused a source."""


def compiler() -> list[str] | None:
    """The command that compiles C++, or None if there is none."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    return command if shutil.which(command[0]) else None


def stand_ins() -> dict[str, str]:
    """The text that replaces each of the product's PTX headers, by path."""
    return read(HERE, "ptx/*.cuh")


def kernel_library(main: str, files: dict[str, str]) -> pathlib.Path:
    """Builds what `sources.translation_unit` gives, with the stand-ins in place of the PTX headers."""
    replacements = stand_ins()
    if missing := [name for name in files if name.startswith("ptx/") and name not in replacements]:
        raise BuildError(f"{', '.join(missing)} of {sources.directory()} has no stand-in in {HERE}")
    files = {"main.cc": main, **files, **replacements, **read(HERE, "cuda/instructions.h")}
    # Calls into the runtime stay unresolved until loading, so a change to the runtime rebuilds no kernel.
    return build("kernel.so", files, [*_KERNEL_FLAGS, "-c", "main.cc"], ["-shared", "main.o"])


@functools.cache
def runtime_library(*flags: str) -> pathlib.Path:
    """Builds the scheduler, the model of the GPU, the fake driver, and the product's plan decoder and launcher."""
    files = read(HERE, "core/*") | read(HERE, "cuda/*") | read(FFI, "plan.*") | read(FFI, "cuda_launcher.*")
    files |= read(FFI, "cuda_driver.h")
    cold = ["cuda/handler.cc", "plan.cc", "cuda_launcher.cc"]
    hot = [name for name in files if name.endswith(".cc") and name not in cold]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        parts = [
            pool.submit(unit, files, hot, "-O3", *flags),
            pool.submit(unit, files, cold, "-isystem", jax.ffi.include_dir()),
        ]
    return build("runtime.so", {}, ["-shared", *(str(part.result()) for part in parts), "-ldl", "-pthread"])


def unit(files: dict[str, str], names: list[str], *options: str, toolchain: Toolchain | None = None) -> pathlib.Path:
    """Compiles sources as one translation unit, so that the standard headers are parsed once and calls are inlined."""
    used = {name: text for name, text in files.items() if name in names or name.endswith(".h")}
    main = f"// jaxlib {jax.lib.__version__}\n" + "".join(f'#include "{name}"\n' for name in names)
    return build("main.o", {"main.cc": main, **used}, [*_RUNTIME_FLAGS, *options, "-c", "main.cc"], toolchain=toolchain)


def read(root: pathlib.Path, pattern: str) -> dict[str, str]:
    return {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in sorted(root.glob(pattern))}


@functools.cache
def _toolchain() -> Toolchain:
    command = compiler()
    if command is None:
        raise BuildError("the simulator needs a C++ compiler: install c++ or set CXX")
    version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    return [*command, *common_flags()], version


def common_flags() -> list[str]:
    features = pathlib.Path("/proc/cpuinfo").read_text().split()
    vector = ["-mavx2", "-mfma"] if platform.machine() == "x86_64" and {"avx2", "fma"} <= set(features) else []
    return [*_COMMON_FLAGS, *vector, "-I."]


@functools.cache
def cache() -> pathlib.Path:
    """The folder of cached builds. It is apart from the product's own cache, which tests move and clear."""
    home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    try:
        (home / "jaxattn-simulator").mkdir(parents=True, exist_ok=True)
        if os.access(home / "jaxattn-simulator", os.W_OK):
            return home / "jaxattn-simulator"
    except OSError:
        pass
    return pathlib.Path(tempfile.mkdtemp(prefix="jaxattn-simulator-"))


def build(product: str, files: dict[str, str], *steps: list[str], toolchain: Toolchain | None = None) -> pathlib.Path:
    """Runs the compiler on `files` once for each step, of which the last makes `product`."""
    command, version = toolchain or _toolchain()
    key = hashlib.sha256(json.dumps([command, version, files, steps]).encode()).hexdigest()[:32]
    path = cache() / f"{key}-{product}"
    if path.exists():
        return path
    lock_path = path.with_suffix(".lock")
    with lock_path.open("w") as lock, tempfile.TemporaryDirectory(dir=cache()) as name:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The lock only spares others the work; the rename makes a race safe.
        if path.exists():
            return path
        folder = pathlib.Path(name)
        for relative, text in files.items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_text(text, encoding="utf-8")
        try:
            for step in (*steps[:-1], [*steps[-1], "-o", product]):
                done = subprocess.run([*command, *step], cwd=folder, capture_output=True, text=True)
                if done.returncode:
                    raise BuildError(f"the simulator's compiler failed:\n{done.stderr}")
            (folder / product).replace(path)
        finally:
            lock_path.unlink(missing_ok=True)
    return path
