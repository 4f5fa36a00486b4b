"""Reads a CUDA kernel's source, and all that it includes."""

import functools
import pathlib
import re

from jaxattn._backends.common import sources
from jaxattn._plan import Kernel

CONSTANTS_HEADER = "constants.cuh"


def directory() -> pathlib.Path:
    return sources.directory("kernels_cuda")


@functools.cache
def with_includes(path: str) -> dict[str, str]:
    """The text of a source and of all that it includes, by path."""
    text = (directory() / path).read_text(encoding="utf-8")
    return {path: text, **_included_by(text)}


def translation_unit(kernel: Kernel) -> tuple[str, dict[str, str]]:
    """The main file that compiles a kernel, and every file that it needs."""
    main = f'#include "{kernel.source}"\n{kernel.epilogue}'
    return main, {CONSTANTS_HEADER: kernel.prelude, **_included_by(kernel.prelude), **with_includes(kernel.source)}


def _included_by(text: str) -> dict[str, str]:
    files: dict[str, str] = {}
    for included in re.findall(r'^#include "(.+?)"', text, re.MULTILINE):
        if included != CONSTANTS_HEADER:
            files |= with_includes(included)
    return files
