"""`load` and `metadata`, on the `gguf` package's reader."""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._quants.formats import FORMATS
from jaxattn.gguf._matrix import QuantizedMatrix

Path = str | os.PathLike[str]

_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"
_ARRAY_TYPES = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")
_NAMES_SHOWN = 3


def load(path: Path, *, skip_unsupported: bool = False) -> dict[str, QuantizedMatrix | jax.Array]:
    """Puts a GGUF file's tensors on the default device, by name. Needs the `gguf` package.

    Shapes are NumPy's, the reverse of GGML's: a linear layer is `[N, K]`. A quantised tensor is a `QuantizedMatrix`.
    Float and integer tensors are arrays.

    Args:
      path: One file. For a model in several files, load each and join the dicts.
      skip_unsupported: Leave out tensors of other types, such as IQ4_XS, instead of raising.

    Raises:
      ValueError: If the file is not GGUF, is cut short or damaged, or has a tensor of an unsupported type.
      OSError: If it cannot be opened.
    """
    reader = _read("gguf.load", path)
    where = f"gguf.load: {os.fsdecode(path)}"
    if reader.endianess.name != "LITTLE":
        raise ValueError(f"{where} is big-endian. The gguf package's gguf-convert-endian converts it.")
    types = {field.name: _type_name(field) for field in reader.tensor_fields}
    unsupported = [f"{name} ({kind})" for name, kind in types.items() if not _is_supported(kind)]
    if unsupported and not skip_unsupported:
        more = f" and {len(unsupported) - _NAMES_SHOWN} more" * (len(unsupported) > _NAMES_SHOWN)
        raise ValueError(
            f"{where} has tensors of unsupported types: {', '.join(unsupported[:_NAMES_SHOWN])}{more}. "
            f"The quantised types supported are {', '.join(FORMATS)}. Pass skip_unsupported=True to load the rest."
        )
    return {tensor.name: _to_device(tensor.data, types[tensor.name]) for tensor in reader.tensors}


def metadata(path: Path) -> dict[str, Any]:
    """A GGUF file's keys and values, as Python numbers, strings and lists. Needs the `gguf` package.

    Raises:
      ValueError, OSError: As `load` does, except for the tensors' types.
    """
    fields = _read("gguf.metadata", path).fields
    # The reader adds the header's counts as keys of its own.
    return {name: _value(field) for name, field in fields.items() if not name.startswith("GGUF.")}


def _value(field: Any) -> Any:
    if field.types[-1].name != "STRING":
        return field.contents()
    # Some vocabularies have tokens that are not whole UTF-8 characters.
    texts = [field.parts[i].tobytes().decode(errors="surrogateescape") for i in field.data]
    return texts if field.types[0].name == "ARRAY" else texts[0]


def _to_device(data: np.ndarray, kind: str) -> QuantizedMatrix | jax.Array:
    if kind not in FORMATS:
        # A copy, because on the CPU an array could otherwise share the file's pages.
        return jnp.array(data.view(jnp.bfloat16) if kind == "BF16" else data, copy=True)
    # Waiting keeps one tensor's bytes on the device at a time, beside the results.
    return jax.block_until_ready(QuantizedMatrix.from_bytes(np.atleast_2d(data), kind))


def _is_supported(kind: str) -> bool:
    return kind in FORMATS or kind in _ARRAY_TYPES


def _type_name(tensor_field: Any) -> str:
    import gguf

    *_, (code,), _ = tensor_field.parts
    return {kind.value: kind.name for kind in gguf.GGMLQuantizationType}.get(int(code), f"type {code}")


def _read(op: str, path: Path) -> Any:
    try:
        reader_class = _reader_class()
    except ImportError as error:
        raise ImportError(f"{op} needs the gguf package ({error}); install it with: pip install gguf") from error
    with open(os.fspath(path), "rb") as file:
        start = file.read(len(_LFS_POINTER))
    where = f"{op}: {os.fsdecode(path)}"
    if not start.startswith(_MAGIC):
        known = {b"": "is empty", _LFS_POINTER: "is a Git LFS pointer, which git lfs pull replaces by the file"}
        raise ValueError(f"{where} is not a GGUF file: it {known.get(start, f'starts with {start!r}')}.")
    try:
        return reader_class(os.fsdecode(path))
    except EOFError as error:
        raise ValueError(f"{where} is truncated or damaged: {error}.") from None
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise ValueError(f"{where} is not a valid GGUF file: {error}") from error


@functools.cache
def _reader_class() -> type:
    import gguf

    class Reader(gguf.GGUFReader):
        """The package's reader takes what is left of a file for all of it, and stops at a type that it doesn't know."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            # A vocabulary takes several slices for each token, and a memmap's are slow.
            self.data = np.asarray(self.data)  # type: ignore[assignment, has-type]
            if count and (end := int(offset) + np.dtype(dtype).itemsize * int(count)) > self.data.size:
                raise EOFError(f"it has {self.data.size:,} bytes, and needs at least {end:,}")
            return super()._get(offset, dtype, count, override_order)

        def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
            self.tensor_fields = fields
            for field in fields:
                format, sizes = FORMATS.get(_type_name(field)), field.parts[3]
                if format and (not sizes.size or sizes[0] % format.block):
                    raise ValueError(
                        f"the rows of {field.name} have {sizes[:1].prod()} weights, "
                        f"which is not whole {format.name} blocks of {format.block}."
                    )
            super()._build_tensors(int(start_offs), [x for x in fields if _is_supported(_type_name(x))])

    return Reader
