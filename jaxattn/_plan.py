"""A plan: everything that the C++ handler needs to run one call, as plain data.

`ffi/plan.h` describes the encoding. Exported programs contain encoded plans, so a change to it needs a new
`VERSION`, and the handler must go on reading the old ones.
"""

import dataclasses
import hashlib
import math
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from jaxattn._problems import Shapes

VERSION = 1

_MAGIC, _BUNDLE_MAGIC = b"JXAP", b"JXAB"
_ZERO, _LAUNCH = range(2)
_MAX_RANK = 5


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One variant of a kernel: all that decides its machine code, apart from the target and the compiler."""

    source: str
    """The source file's path within the kernel directory."""
    name: str
    """The entry point's name."""
    prelude: str
    """Definitions of the compile-time constants; the source includes them as "constants.cuh"."""
    epilogue: str
    """Source that follows the kernel's, and asserts that the compiler lays out the parameters as the host did."""


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A placeholder for the address of the named buffer, which the handler fills in."""

    buffer: str


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A placeholder for a TMA descriptor over the named buffer. Axes are listed innermost first."""

    buffer: str
    element_bytes: int
    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    """The strides of all axes but the innermost."""
    box: tuple[int, ...]
    """The shape of the tile that one TMA instruction copies."""
    swizzle_bytes: int = 128
    origin_bytes: int = 0
    """How far before the buffer the coordinates count from: 0, or a multiple of 2^34 for a `RaggedMap`."""


@dataclasses.dataclass(frozen=True)
class Params:
    """A kernel's parameter struct: its bytes, and the offsets where the handler fills in pointers and tensor maps."""

    data: bytes
    pointers: Mapping[int, Pointer]
    tensor_maps: Mapping[int, TensorMap]


@dataclasses.dataclass(frozen=True)
class Zero:
    """A step that clears the named buffer."""

    buffer: str


@dataclasses.dataclass(frozen=True)
class Launch:
    """A step that launches a kernel."""

    kernel: Kernel
    params: Params
    blocks: int
    """The CTAs in the grid."""
    threads: int
    shared_bytes: int = 0
    blocks_per_sm: int = 0
    """If this is not 0, the kernel is persistent: the handler starts at most this many CTAs for each SM."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The steps of one call, which run in order on one stream. A scratch buffer is an output that nobody reads."""

    name: str
    """The custom call is `jaxattn_<name>`."""
    inputs: Shapes
    outputs: Shapes
    steps: Sequence[Zero | Launch]

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(step.kernel for step in self.steps if isinstance(step, Launch)))

    def encode(self, images: Mapping[Kernel, bytes]) -> bytes:
        """Returns the bytes for the handler, given each kernel's compiled image."""
        buffers = {**self.inputs, **self.outputs}
        numbers = {name: number for number, name in enumerate(buffers)}
        sizes = [math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in buffers.values()]
        sent: set[bytes] = set()
        steps = [
            _words(_ZERO, numbers[step.buffer])
            if isinstance(step, Zero)
            else _encode_launch(step, images[step.kernel], numbers, sent)
            for step in self.steps
        ]
        return _MAGIC + _words(VERSION) + _list([_words(size) for size in sizes]) + _list(steps)


def bundle(cubins: Sequence[bytes]) -> bytes:
    """Makes one image of a kernel's cubins for several architectures. A GPU gets the first that it can load."""
    return cubins[0] if len(cubins) == 1 else _BUNDLE_MAGIC + _list([_bytes(cubin) for cubin in cubins])


def _encode_launch(launch: Launch, image: bytes, numbers: Mapping[str, int], sent: set[bytes]) -> bytes:
    name, params = launch.kernel.name.encode(), launch.params
    digest = hashlib.sha256(_bytes(name) + _words(launch.shared_bytes) + image).digest()
    pointers = [_words(offset, numbers[pointer.buffer]) for offset, pointer in params.pointers.items()]
    maps = [_words(offset, numbers[m.buffer]) + _encode_map(m) for offset, m in params.tensor_maps.items()]
    grid = _words(launch.blocks, launch.blocks_per_sm, launch.threads, launch.shared_bytes)
    blobs = b"".join(map(_bytes, (digest, name, b"" if digest in sent else image, params.data)))
    sent.add(digest)
    return _words(_LAUNCH) + blobs + grid + _list(pointers) + _list(maps)


def _encode_map(m: TensorMap) -> bytes:
    def padded(values: tuple[int, ...], length: int) -> bytes:
        return _words(*values, *[0] * (length - len(values)))

    axes = padded(m.sizes, _MAX_RANK) + padded(m.strides_bytes, _MAX_RANK - 1) + padded(m.box, _MAX_RANK)
    return _words(m.element_bytes, m.swizzle_bytes, m.origin_bytes, len(m.sizes)) + axes


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


def _bytes(data: bytes) -> bytes:
    return _words(len(data)) + data


def _list(items: Sequence[bytes]) -> bytes:
    return _words(len(items)) + b"".join(items)
