"""`load` and `metadata`: read a GGUF file's tensors and its key-value pairs."""

import os
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._quants.formats import FORMATS
from jaxattn.gguf._matrix import QuantizedMatrix

if TYPE_CHECKING:
    from jaxattn.gguf._header import Header, Tensor

Path = str | os.PathLike[str]

_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
}
_NAMES_SHOWN = 3


def load(path: Path, *, skip_unsupported: bool = False) -> dict[str, QuantizedMatrix | jax.Array]:
    """Loads the tensors of a GGUF (llama.cpp) model file onto the default device, keeping quantised weights quantised.

    It needs the `gguf` package. Shapes are in NumPy's order, the reverse of GGML's, so a linear layer is
    `[out_features, in_features]`.

    Args:
      path: The path of one file. For a model in several files, load each and join the dicts.
      skip_unsupported: Whether to leave out tensors of unsupported types, such as IQ4_XS, instead of raising.

    Returns:
      The tensors by name. One of type Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K or Q6_K is a
        `QuantizedMatrix`. A float or integer tensor is an array, of at most 32 bits unless x64 is on.

    Raises:
      ValueError: If the file is not GGUF of version 2 or 3, is big-endian, truncated or damaged, or has a tensor of an
        unsupported type. Without x64, also if a 64-bit value is out of the range of 32 bits.
      OSError: If the file cannot be opened.
      ImportError: If the `gguf` package is not installed.

    Examples:
      >>> from jaxattn import gguf
      >>> tensors = gguf.load("model-Q4_K_M.gguf")  # doctest: +SKIP
      >>> y = gguf.matmul(x, tensors["blk.0.ffn_up.weight"])  # doctest: +SKIP
    """
    where = f"gguf.load: {os.fsdecode(path)}"
    header, data = _read("gguf.load", path)
    if header.is_big_endian:
        raise ValueError(f"{where} is big-endian. The gguf package's gguf-convert-endian converts it.")
    unsupported = [f"{x.name} ({x.kind})" for x in header.tensors if not _is_supported(x.kind)]
    if unsupported and not skip_unsupported:
        more = f" and {len(unsupported) - _NAMES_SHOWN} more" * (len(unsupported) > _NAMES_SHOWN)
        raise ValueError(
            f"{where} has tensors of unsupported types: {', '.join(unsupported[:_NAMES_SHOWN])}{more}. "
            f"The quantised types supported are {', '.join(FORMATS)}. Pass skip_unsupported=True to load the rest."
        )
    return {
        x.name: _to_device(where, x, data[header.data_start + x.offset :][: x.nbytes])
        for x in header.tensors
        if _is_supported(x.kind)
    }


def metadata(path: Path) -> dict[str, Any]:
    """Reads the metadata of a GGUF file, such as its hyperparameters and tokenizer, without loading any tensor.

    It needs the `gguf` package, and reads either byte order.

    Args:
      path: The path of one file.

    Returns:
      The file's keys and values, as Python numbers, strings and lists, nested as they are stored.

    Raises:
      ValueError: If the file is not GGUF of version 2 or 3, or is truncated or damaged.
      OSError: If the file cannot be opened.
      ImportError: If the `gguf` package is not installed.

    Examples:
      >>> from jaxattn import gguf
      >>> gguf.metadata("model-Q4_K_M.gguf")["general.architecture"]  # doctest: +SKIP
      'llama'
    """
    header, _ = _read("gguf.metadata", path)
    return {key: _with_lists(value) for key, value in header.metadata.items()}


def _with_lists(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_lists(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _to_device(where: str, tensor: "Tensor", data: np.ndarray) -> QuantizedMatrix | jax.Array:
    if format := FORMATS.get(tensor.kind):
        rows = data.reshape(*(tensor.shape[:-1] or (1,)), tensor.shape[-1] // format.block * format.block_bytes)
        # Waiting keeps one tensor's bytes on the device at a time, beside the results.
        return jax.block_until_ready(QuantizedMatrix.from_bytes(rows, tensor.kind))
    stored = data.view(_DTYPES[tensor.kind]).reshape(tensor.shape)
    # This always copies, because on the CPU an array could otherwise share the file's pages.
    with np.errstate(over="ignore"):
        values = stored.astype(jax.dtypes.canonicalize_dtype(stored.dtype))
    if values.dtype != stored.dtype:
        is_lost = values != stored if tensor.kind == "I64" else np.isinf(values) != np.isinf(stored)
        if is_lost.any():
            raise ValueError(
                f"{where} has {stored[is_lost][0]} in its {tensor.kind} tensor {tensor.name}, which {values.dtype} "
                "cannot hold. Load it under jax.enable_x64()."
            )
    return jax.device_put(values)


def _is_supported(kind: str) -> bool:
    return kind in FORMATS or kind in _DTYPES


def _read(op: str, path: Path) -> tuple["Header", np.ndarray]:
    """Returns the header, and all of the file's bytes, mapped into memory."""
    try:
        from jaxattn.gguf import _header
    except ImportError as error:
        raise ImportError(f"{op} needs the gguf package ({error}); install it with: pip install gguf") from error
    where = f"{op}: {os.fsdecode(path)}"
    with open(os.fspath(path), "rb") as file:
        if not (start := file.read(len(_LFS_POINTER))).startswith(_MAGIC):
            known = {b"": "is empty", _LFS_POINTER: "is a Git LFS pointer, which git lfs pull replaces by the file"}
            raise ValueError(f"{where} is not a GGUF file: it {known.get(start, f'starts with {start!r}')}.")
        data = np.asarray(np.memmap(file, mode="r"))
    try:
        return _header.read(data), data
    except _header.Truncated as error:
        raise ValueError(f"{where} is truncated or damaged: {error}") from None
    except ValueError as error:
        raise ValueError(f"{where} is not a valid GGUF file: {error}") from None
