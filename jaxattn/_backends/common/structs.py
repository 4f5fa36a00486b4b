"""Fills in a kernel's parameter struct by parsing its declaration in the kernel's source, which Python never repeats.

Such a struct holds plain fields: the scalars below, pointers, `TensorMap`s, other such structs, and arrays of those.
"""

import dataclasses
import functools
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from jaxattn._plan import Params, Pointer, TensorMap

_SCALARS = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
_POINTER, _TENSOR_MAP = "pointer", "TensorMap"
_MAPS = ("RaggedMap", "LoadMap")  # The other types that hold a tensor map.
_SIZES_AND_ALIGNMENTS = {
    _POINTER: (8, 8),
    _TENSOR_MAP: (128, 64),
    **{name: (struct.calcsize(code),) * 2 for name, code in _SCALARS.items()},
}


@dataclasses.dataclass(frozen=True)
class _Field:
    path: str
    """The field's name, dotted through nested structs."""
    kind: str
    """A scalar type's name, `_POINTER` or `_TENSOR_MAP`."""
    offset: int
    declared: str
    """The type as it is written or, for a pointer, the type that it points to."""


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str
    fields: tuple[_Field, ...]
    size: int
    alignment: int

    def assertions(self) -> str:
        """C++ that compiles only if the compiler lays the struct out in the same way."""
        facts = [f"sizeof({self.name}) == {self.size}"]
        facts += [f"offsetof({self.name}, {field.path}) == {field.offset}" for field in self.fields]
        return "".join(f'static_assert({fact}, "the host lays out {self.name} differently");\n' for fact in facts)

    def pack(self, values: Mapping[str, Any]) -> Params:
        """Takes a value for each field: a mapping for a struct, a list for an array, None for an unused address."""
        flat = dict(_flatten(values))
        if mismatched := flat.keys() ^ {field.path for field in self.fields}:
            raise KeyError(f"the values for {self.name} and its fields differ in {sorted(mismatched)}")
        data = bytearray(self.size)
        pointers: dict[int, Pointer] = {}
        tensor_maps: dict[int, TensorMap] = {}
        for field in self.fields:
            value = flat[field.path]
            if field.kind in _SCALARS:
                struct.pack_into("<" + _SCALARS[field.kind], data, field.offset, value)
            elif field.kind == _POINTER and isinstance(value, Pointer):
                pointers[field.offset] = value
            elif field.kind == _TENSOR_MAP and isinstance(value, TensorMap):
                tensor_maps[field.offset] = value
            elif value is not None:
                raise TypeError(f"{self.name}.{field.path} is a {field.kind}, but its value is {value!r}")
        return Params(bytes(data), pointers, tensor_maps)


@functools.cache
def layout(text: str, name: str) -> Layout:
    """Computes the layout of the struct `name`. `text` must declare it and any structs within it."""
    fields: list[_Field] = []
    offset, alignment = 0, 1
    for field_name, kind, declared in _declarations(text, name):
        nested = None if kind in _SIZES_AND_ALIGNMENTS else layout(text, kind)
        size, needed = (nested.size, nested.alignment) if nested else _SIZES_AND_ALIGNMENTS[kind]
        offset += -offset % needed
        if nested:
            fields += [_Field(f"{field_name}.{f.path}", f.kind, offset + f.offset, f.declared) for f in nested.fields]
        else:
            fields.append(_Field(field_name, kind, offset, declared))
        offset, alignment = offset + size, max(alignment, needed)
    return Layout(name, tuple(fields), offset + -offset % alignment, alignment)


def _declarations(text: str, name: str) -> Iterator[tuple[str, str, str]]:
    text = re.sub(r"//.*", "", text)
    found = re.search(rf"\bstruct {name} \{{([^{{}}]*)\}};", text)
    if found is None:
        raise LookupError(f"the kernel declares no plain struct {name}")
    for statement in found[1].split(";")[:-1]:
        _, declared, kind, declarators = re.split(r"((?:const )?(?:device )?(\w+))", statement, maxsplit=1)
        for declarator in declarators.split(","):
            field, _, count = declarator.strip("* \n]").partition("[")
            for element in [f"{field}[{i}]" for i in range(int(count))] if count else [field]:
                yield element, _POINTER if "*" in declarator else _TENSOR_MAP if kind in _MAPS else kind, declared


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield from _flatten({f"{name}[{i}]": item for i, item in enumerate(value)}, prefix)
        else:
            yield prefix + name, value
