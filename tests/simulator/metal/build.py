"""Compiles the simulated Mac, and kernels for it. Address spaces and metal-cpp's blocks both need clang."""

import concurrent.futures
import functools
import importlib.util
import pathlib
import platform
import runpy
import shutil
import subprocess

import jax

from tests import simulator
from tests.simulator import build
from tests.simulator.metal import language

HERE = pathlib.Path(__file__).resolve().parent

# These are all the headers that metal-cpp includes from Apple's SDK.
_SDK_HEADERS = (
    *("CoreFoundation/CoreFoundation.h", "IOSurface/IOSurfaceRef.h", "TargetConditionals.h", "dispatch/dispatch.h"),
    *("mach/mach.h", "objc/message.h", "objc/runtime.h"),
)
_KERNEL_FLAGS = [
    *("-std=c++14", "-nostdinc", "-Iinclude", "-fno-exceptions", "-flax-vector-conversions=none", "-ffp-contract=off"),
    *("-Werror", "-Wall", "-Wold-style-cast", "-Wimplicit-float-conversion", "-Wdouble-promotion", "-Wno-unused"),
    # Apple's compiler takes `if constexpr` and hexadecimal floats, with a warning.
    *("-Wno-c++17-extensions", "-Wno-bitwise-instead-of-logical", "-Wno-shift-op-parentheses"),
    *("-fsanitize=signed-integer-overflow,integer-divide-by-zero,array-bounds", "-fsanitize-trap=all"),
    # Unrolling and forced inlining would only slow the build.
    *("-O1", "-Wno-builtin-macro-redefined", "-D_Pragma(x)=", "-Dalways_inline="),
]


@functools.cache
def obstacle() -> str | None:
    """Why this machine cannot run the simulator, or None. The first call may download metal-cpp."""
    if not simulator.available() or platform.machine() != "x86_64":
        return "the Metal simulator needs Linux on x86-64 and a C++ compiler"
    if _clang() is None:
        return "the Metal simulator needs clang++, or the ziglang package"
    try:
        metal_cpp()
    except OSError as error:
        return f"the Metal simulator needs metal-cpp: {error}"
    return None


@functools.cache
def metal_cpp() -> pathlib.Path:
    return runpy.run_path(str(build.FFI / "metal_cpp.py"))["headers"](build.cache())


@functools.cache
def _clang() -> build.Toolchain | None:
    """Finds clang: the one inside zig, which knows the system's headers once it has a target, or else the system's."""
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        root = pathlib.Path(package.origin).parent
        command = [str(root / "zig"), "clang", "--target=x86_64-linux-gnu", "-resource-dir", str(root / "lib")]
    elif found := shutil.which("clang++"):
        command = [found]
    else:
        return None
    version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    return [*command, *build.common_flags()], version


def kernel_library(source: str) -> pathlib.Path:
    """Builds a host library from the source that the handler gives to Metal's compiler."""
    if complaints := language.complaints(source):
        raise build.BuildError("\n".join(complaints))
    files = {"main.cc": language.as_cpp(source), **build.read(HERE, "include/*")}
    step = [*_KERNEL_FLAGS, "-shared", "-nostartfiles", "main.cc", "-lm"]
    return build.build("kernel.so", files, step, toolchain=_clang())


@functools.cache
def runtime_library() -> pathlib.Path:
    """Builds jaxattn's own handler and launcher, unchanged, over a fake Metal."""
    own = build.read(HERE, "*.h") | build.read(HERE, "*.cc") | build.read(HERE, "*/*.h")
    files = own | build.read(build.HERE, "core/*") | build.read(build.FFI, "plan.*") | build.read(build.FFI, "*.h")
    files |= build.read(build.FFI, "metal_*.cc") | dict.fromkeys(_SDK_HEADERS, '#include "sdk/apple_sdk.h"\n')
    hot = [name for name in files if name.startswith("core/") and name.endswith(".cc")] + ["gpu.cc"]
    cold = ["objc.cc", "framework.cc", "entry.cc", "plan.cc", "metal_handler.cc"]
    launcher = ["-fblocks", "-O1", "-Wall", "-Wextra", "-Werror", "-isystem", str(metal_cpp())]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        units = [
            pool.submit(build.unit, files, hot, "-O3"),
            pool.submit(build.unit, files, cold, "-isystem", jax.ffi.include_dir()),
            pool.submit(build.unit, files, ["metal_launcher.cc"], *launcher, toolchain=_clang()),
        ]
    objects = [str(unit.result()) for unit in units]
    return build.build("runtime.so", {}, ["-shared", "-Wl,-z,defs", *objects, "-ldl", "-pthread"])
