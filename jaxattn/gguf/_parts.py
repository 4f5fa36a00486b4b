"""Opens a model's files: one, or all parts of a split model. An error names the file, and what happened to it."""

import dataclasses
import glob
import os
import pathlib
import re
from collections.abc import Sequence

import gguf
import numpy as np

from jaxattn._ops.arguments import BadValue
from jaxattn.gguf import _header

_START_BYTES, _BYTES_SHOWN = 256, 40
# What a file is, if its start matches one of these in place of GGUF's magic number.
_OTHER_FILES = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer, which git lfs pull replaces by the file",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "is a web page, which a server sent in place of the file",
    rb"\0{16}": "starts with zeros, as a download does whose first bytes have not arrived",
    rb"\x1f\x8b|PK\x03\x04": "is a gzip or zip archive",
    rb'(?s).{4}\0{4}\{"': "is a safetensors file",
    rb"lmgg|fmgg|tjgg": "has one of the GGML formats that came before GGUF",
}
_PART_NAME = re.compile(r"(?P<before>.*?)(?P<number>\d+)(?P<after>-of-(?P<count>\d+)(?!.*-of-\d).*)")
_PIECE_NAME = re.compile(r"(?i)\.gguf[.-](part\d+of\d+|split-[a-z]+|\d+)$")
_SPLIT = gguf.Keys.Split


@dataclasses.dataclass(frozen=True)
class Part:
    """One GGUF file."""

    path: pathlib.Path
    header: _header.Header
    data: np.ndarray
    """All of its bytes, mapped into memory."""
    index: int
    """Its place among the model's parts, from 0."""
    count: int
    """How many parts the model has."""
    tensor_count: int
    """How many tensors they hold together, or 0 if the file does not say."""

    def bytes_of(self, tensor: _header.Tensor) -> np.ndarray:
        return self.data[self.header.data_start + tensor.offset :][: tensor.nbytes]

    def __str__(self) -> str:
        return f"{self.path} is part {self.index + 1} of {self.count}"


def open_one(path: pathlib.Path) -> Part:
    # aria2 gives a file its full size at once, so only its control file shows that the tensors are not all there.
    if os.path.exists(f"{path}.aria2"):
        raise BadValue(f"{path} is an unfinished download, as {path.name}.aria2 beside it shows.")
    hint = " Its name suggests one piece of a file that was cut up; join the pieces with cat."
    hint *= bool(_PIECE_NAME.search(path.name))
    with path.open("rb") as file:
        if not (start := file.read(_START_BYTES)).startswith(b"GGUF"):
            known = (cause for pattern, cause in _OTHER_FILES.items() if re.match(pattern, start))
            cause = next(known, f"starts with {start[:_BYTES_SHOWN]!r}")
            raise BadValue(f"{path} is not a GGUF file: it {cause}.{hint}")
        data = np.asarray(np.memmap(file, mode="r"))
    try:
        header = _header.read(data)
        return Part(path, header, data, *_place(header))
    except _header.Truncated as error:
        raise BadValue(f"{path} is truncated or damaged: {error}{hint}") from None
    except ValueError as error:
        raise BadValue(f"{path} is not a valid GGUF file: {error}") from None


def _place(header: _header.Header) -> tuple[int, int, int]:
    """Returns the file's index among the parts, and the counts of parts and tensors. A merged file counts 0 parts."""
    keys = _SPLIT.LLM_KV_SPLIT_NO, _SPLIT.LLM_KV_SPLIT_COUNT, _SPLIT.LLM_KV_SPLIT_TENSORS_COUNT
    index, count, tensor_count = numbers = [header.metadata.get(key, 0) for key in keys]
    if not all(isinstance(number, int) for number in numbers):
        raise ValueError(f"its {', '.join(keys)} are not all integers.")
    if not 0 <= index < max(count, 1):
        raise ValueError(f"its split.no, {index}, does not fit its split.count, {count}.")
    return index, max(count, 1), tensor_count


def complete(given: Sequence[Part]) -> list[Part]:
    """Returns all parts of a model in order, given either one or all of them."""
    parts = sorted(_siblings(given[0]) if len(given) == 1 else given, key=lambda part: part.index)
    first, total = parts[0], parts[0].tensor_count
    by_index: dict[int, Part] = {}
    for part in parts:
        if part.count != first.count:
            raise BadValue(f"{part}, but {first}, so they belong to different models.")
        if part.tensor_count != total:
            raise BadValue(
                f"{part.path} belongs to a model of {part.tensor_count} tensors, but {first.path} to one of {total}."
            )
        if part.index in by_index:
            raise BadValue(f"{part}, and so is {by_index[part.index].path}.")
        by_index[part.index] = part
    if len(parts) != first.count:
        missing = next(index for index in range(first.count) if index not in by_index)
        raise BadValue(f"{first}, and part {missing + 1} is not among the paths given.")
    owners: dict[str, Part] = {}
    for part in parts:
        for tensor in part.header.tensors:
            if (owner := owners.setdefault(tensor.name, part)) is not part:
                raise BadValue(
                    f"{owner.path} and {part.path} both hold {tensor.name}, so they are of different splits."
                )
    if first.count > 1 and total not in (0, len(owners)):
        raise BadValue(f"{first}, which should hold {total} tensors but hold {len(owners)}, so splits are mixed up.")
    return parts


def _siblings(given: Part) -> list[Part]:
    """Opens the files that are named like `given` but for their number."""
    if given.count == 1:
        return [given]
    # A link's own name comes first: the files in a snapshot of the Hugging Face cache point to blobs named by hash.
    path = given.path
    while not ((name := _PART_NAME.fullmatch(path.name)) and int(name["count"]) == given.count):
        if not path.is_symlink():
            raise BadValue(
                f"{given}, but its name lacks -{given.index + 1:05}-of-{given.count:05}, by which the others are "
                "found. Give the parts their names back, or pass a list of their paths. In the Hugging Face cache, "
                "pass the link under snapshots, not the blob."
            )
        path = path.parent / path.readlink()
    numbers = (str(index + 1).zfill(len(name["number"])) for index in range(given.count))
    paths = (path.with_name(name["before"] + number + name["after"]) for number in numbers)
    return [given if other == path else _open_sibling(other, given) for other in paths]


def _open_sibling(path: pathlib.Path, given: Part) -> Part:
    try:
        return open_one(path)
    except FileNotFoundError:
        alike = sorted(other.name for other in path.parent.glob(f"{glob.escape(path.stem)}*") if other != path)
        hint = f" {alike[0]} may be an unfinished or renamed copy of it." if alike else ""
        cause = f"is a link to {path.readlink()}, which is missing" if path.is_symlink() else "is missing"
        raise BadValue(f"{given}, and {path} {cause}.{hint}") from None
