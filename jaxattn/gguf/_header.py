"""Reads a GGUF file's header, and checks that it agrees with itself and with the file's size.

The `gguf` package supplies the tables of types. Its own reader trusts counts and offsets, and flattens nested arrays.
"""

import dataclasses
import itertools
import math
import struct
from typing import Any

import gguf
import numpy as np

_VERSIONS = (2, 3)
_MAX_ARRAY_DEPTH = 64
_MAX_RANK = 32
_INT64_MAX = 2**63 - 1

_Type = gguf.GGUFValueType
# The `struct` code of each type of fixed size.
_CODES = {
    _Type.UINT8: "B",
    _Type.INT8: "b",
    _Type.UINT16: "H",
    _Type.INT16: "h",
    _Type.UINT32: "I",
    _Type.INT32: "i",
    _Type.UINT64: "Q",
    _Type.INT64: "q",
    _Type.FLOAT32: "f",
    _Type.FLOAT64: "d",
    _Type.BOOL: "?",
}
# The fewest bytes that an empty string or array, a key with its value, and a tensor's entry can take.
_LEAST_BYTES = {_Type.STRING: 8, _Type.ARRAY: 12}
_LEAST_KEY_BYTES, _LEAST_TENSOR_BYTES = 13, 24


class Truncated(ValueError):
    """The file ends before its header says that it does."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    kind: str
    """The type's name, such as "Q4_K", or "type 200" for one that the package does not know."""
    shape: tuple[int, ...]
    """The shape in NumPy's order, the reverse of GGML's."""
    offset: int
    """Where its bytes start, counted from `Header.data_start`."""
    nbytes: int
    """The size in the file. For an unknown type, it is the least that the size can be."""


@dataclasses.dataclass(frozen=True)
class Header:
    is_big_endian: bool
    metadata: dict[str, Any]
    """The keys and values.

    An array of numbers is a NumPy view of the file, so that a damaged count costs neither time nor memory.
    """
    tensors: list[Tensor]
    data_start: int


def read(data: np.ndarray) -> Header:
    """Parses a whole file that starts with GGUF's magic number. Raises `ValueError` for a damaged one."""
    cursor = _Cursor(data)
    if (version := cursor.number("I")) not in _VERSIONS:
        raise ValueError(f"it has version {version}, and only versions 2 and 3 can be read.")
    tensor_count, key_count = cursor.count("tensors", _LEAST_TENSOR_BYTES), cursor.count("keys", _LEAST_KEY_BYTES)
    metadata: dict[str, Any] = {}
    alignment = gguf.GGUF_DEFAULT_ALIGNMENT
    for _ in range(key_count):
        key, kind = cursor.name(), cursor.value_type()
        if key in metadata:
            raise ValueError(f"it has the key {key!r} twice.")
        metadata[key] = cursor.value(key, kind)
        if key == gguf.Keys.General.ALIGNMENT:
            alignment = metadata[key]
            if kind != _Type.UINT32 or alignment.bit_count() != 1:
                raise ValueError(f"{key} must be a power of two of type UINT32, but is the {kind.name} {alignment}.")
    tensors: dict[str, Tensor] = {}
    for _ in range(tensor_count):
        if (tensor := _tensor(cursor)).name in tensors:
            raise ValueError(f"it has two tensors named {tensor.name!r}.")
        tensors[tensor.name] = tensor
    header = Header(cursor.order == ">", metadata, list(tensors.values()), _padded(cursor.position, alignment))
    _check_offsets(header, alignment, data.size)
    return header


class _Cursor:
    """Reads the header's fields in order, and never past the end of the file."""

    def __init__(self, data: np.ndarray) -> None:
        self._data = data.data
        self.position = len(b"GGUF")
        # The version is a small number, so its first two bytes are zero only in a big-endian file.
        self.order = ">" if self._data[4:6] == b"\0\0" else "<"

    def number(self, code: str) -> Any:
        return struct.unpack(self.order + code, self._take(struct.calcsize(self.order + code)))[0]

    def numbers(self, code: str, count: int) -> np.ndarray:
        dtype = np.dtype(self.order + code)
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def count(self, things: str, least_bytes: int) -> int:
        """Reads the number of things that follow, and checks that the rest of the file has room for so many."""
        count = self.number("Q")
        if count * least_bytes > len(self._data) - self.position:
            raise Truncated(f"it has {len(self._data):,} bytes, too few for the {count:,} {things} that it announces.")
        return count

    def name(self) -> str:
        """Reads the name of a key or a tensor."""
        return str(self._take(self.number("Q")), "utf-8")

    def value_type(self) -> gguf.GGUFValueType:
        return _Type(self.number("I"))

    def value(self, key: str, kind: gguf.GGUFValueType, depth: int = 0) -> Any:
        if kind in _CODES:
            return self.number(_CODES[kind])
        if kind == _Type.STRING:
            # Some vocabularies have tokens that are not whole UTF-8 characters.
            return str(self._take(self.number("Q")), "utf-8", "surrogateescape")
        if depth == _MAX_ARRAY_DEPTH:
            raise ValueError(f"the arrays of {key} are nested more than {_MAX_ARRAY_DEPTH} deep.")
        kind = self.value_type()
        count = self.count(f"items of {key}", _LEAST_BYTES.get(kind) or np.dtype(_CODES[kind]).itemsize)
        if kind in _CODES:
            return self.numbers(_CODES[kind], count)
        return [self.value(key, kind, depth + 1) for _ in range(count)]

    def _take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise Truncated(f"it has {len(self._data):,} bytes, and its header alone needs at least {self.position:,}.")
        return self._data[start : self.position]


def _tensor(cursor: _Cursor) -> Tensor:
    name, rank = cursor.name(), cursor.number("I")
    if rank > _MAX_RANK:
        raise ValueError(f"the tensor {name} has {rank:,} axes.")
    shape = tuple(cursor.numbers("Q", rank)[::-1].tolist())
    code, offset = cursor.number("I"), cursor.number("Q")
    # An empty tensor takes no bytes, so the file's size sets no bound on its other axes.
    if math.prod(max(size, 1) for size in shape) > _INT64_MAX // 8:
        raise ValueError(f"the tensor {name} has the impossible shape {shape}.")
    if code not in gguf.GGML_QUANT_SIZES:
        return Tensor(name, f"type {code}", shape, offset, min(math.prod(shape), 1))
    kind = gguf.GGMLQuantizationType(code)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if (row := math.prod(shape[-1:])) % block:
        raise ValueError(f"the rows of {name} have {row} weights, which is not whole {kind.name} blocks of {block}.")
    return Tensor(name, kind.name, shape, offset, math.prod(shape) // block * block_bytes)


def _check_offsets(header: Header, alignment: int, file_size: int) -> None:
    """Checks that tensors are aligned, disjoint and inside the file. The format allows any order, and gaps."""
    for tensor in header.tensors:
        if tensor.offset > _INT64_MAX:
            raise ValueError(
                f"the offset of {tensor.name}, {tensor.offset:,}, wraps around to before the start of the tensors."
            )
        if tensor.offset % alignment:
            raise ValueError(f"the offset of {tensor.name}, {tensor.offset:,}, is not a multiple of {alignment}.")
    stored = sorted((tensor for tensor in header.tensors if tensor.nbytes), key=lambda tensor: tensor.offset)
    for first, second in itertools.pairwise(stored):
        if first.offset + first.nbytes > second.offset:
            raise ValueError(f"the tensors {first.name} and {second.name} overlap, so an offset or a shape is wrong.")
    if stored and (end := header.data_start + stored[-1].offset + stored[-1].nbytes) > file_size:
        raise Truncated(
            f"it has {file_size:,} bytes, and its header describes a file of {_padded(end, alignment):,}, "
            f"which ends with the tensor {stored[-1].name}."
        )


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment
