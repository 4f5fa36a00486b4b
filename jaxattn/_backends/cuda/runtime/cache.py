"""The disk cache of compiled kernels. A failure to read or write it costs only a recompilation.

An entry is the SHA-256 of its key and cubin, then the cubin.
"""

import contextlib
import hashlib
import os
import pathlib
import uuid

from absl import logging

_DIGEST_BYTES = 32


def directory() -> pathlib.Path:
    if chosen := os.environ.get("JAXATTN_CACHE_DIR"):
        return pathlib.Path(os.path.expanduser(chosen))
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxattn"


def read(key: str) -> bytes | None:
    """The cubin stored under `key`, or None if there is none or it is damaged."""
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    cubin = entry[_DIGEST_BYTES:]
    return cubin if entry[:_DIGEST_BYTES] == _digest(key, cubin) else None


def write(key: str, cubin: bytes) -> None:
    """Stores a cubin. The rename is atomic, so processes may race for a key."""
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(key, cubin) + cubin)
        draft.replace(path)
    except OSError as error:
        logging.info("jaxattn cannot cache a kernel in %s: %s", path.parent, error)
        with contextlib.suppress(OSError):
            draft.unlink()


def _path(key: str) -> pathlib.Path:
    return directory() / f"{key}.kernel"


def _digest(key: str, cubin: bytes) -> bytes:
    return hashlib.sha256(key.encode() + cubin).digest()
