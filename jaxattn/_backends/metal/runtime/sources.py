"""Joins a kernel and its headers into one source text, because Metal's runtime compiler has no include path."""

import functools
import pathlib
import re

from jaxattn._backends.common import sources
from jaxattn._plan import Kernel

_SHARED_WITH_CUDA = ("modifiers/scalar.cuh", "modifiers/strict.cuh", "attention/dropout.cuh")
# Where a shared header includes one of these CUDA headers, it gets Metal's intrinsics instead.
_IN_PLACE_OF = dict.fromkeys(("common/math.cuh", "ptx/base.cuh", "ptx/math.cuh"), "common/intrinsics.h")

# Metal has no `long long`, and wants an address space on every reference and on every constant outside a function.
_DIALECT = (
    (r"(?<=\d)(u?)ll\b", r"\1l"),
    (r"\bsigned char\b", "int8_t"),
    (r"\b(Captured|float)& ", r"thread \1& "),
    (r"(?m)^(| *static )(constexpr \w+ \w+ =)", r"\1constant \2"),
)


def directory() -> pathlib.Path:
    return sources.directory("kernels_metal")


def from_cuda(text: str) -> str:
    """Translates a shared header, or a modifier's generated code, into Metal's dialect."""
    for pattern, replacement in _DIALECT:
        text = re.sub(pattern, replacement, text)
    return text


@functools.cache
def read(path: str) -> str:
    if path in _SHARED_WITH_CUDA:
        return from_cuda((sources.directory("kernels_cuda") / path).read_text(encoding="utf-8"))
    return (directory() / path).read_text(encoding="utf-8")


def flattened(text: str) -> str:
    """Expands each header at its first `#include`. It drops comments, because every custom call carries a copy."""
    seen: set[str] = set()

    def expand(name: str, text: str) -> str:
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate(text.splitlines(), 1):
            included = re.fullmatch(r'#include "(.+)"', line)
            path = included and _IN_PLACE_OF.get(included[1], included[1])
            if path and path not in seen:
                seen.add(path)
                lines += [expand(path, read(path)), f'#line {number + 1} "{name}"']
            else:
                lines.append("" if path or line == "#pragma once" else line.partition("//")[0].strip())
        return "\n".join(lines)

    return expand("generated", text) + "\n"


def program(kernel: Kernel) -> str:
    """The complete source that Metal compiles for a kernel."""
    return flattened(f'{kernel.prelude}#include "{kernel.source}"\n{kernel.epilogue}')
