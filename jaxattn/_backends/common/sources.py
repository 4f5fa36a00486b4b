"""Finds the kernel sources that ship with the package."""

import functools
import hashlib
import pathlib

_PACKAGE = pathlib.Path(__file__).resolve().parents[2]


@functools.cache
def directory(name: str) -> pathlib.Path:
    """`kernels_cuda` or `kernels_metal`, which lie inside the package in a wheel, and beside it in a checkout."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


@functools.cache
def digest() -> str:
    """A digest of all the source that decides what a call compiles to: the Python, and every back end's kernels."""
    paths = sorted(_PACKAGE.rglob("*.py"))
    for name in ("kernels_cuda", "kernels_metal"):
        paths += sorted(path for path in directory(name).rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
