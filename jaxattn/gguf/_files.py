"""`load` and `metadata`: read a GGUF model's tensors and its key-value pairs."""

import difflib
import os
import pathlib
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxattn._ops import arguments
from jaxattn._ops.arguments import BadType, BadValue, describe
from jaxattn.gguf._matrix import QuantizedMatrix

if TYPE_CHECKING:
    from jaxattn.gguf._header import Tensor
    from jaxattn.gguf._parts import Part

Path = str | os.PathLike[str]
Place: TypeAlias = Sharding | PartitionSpec | jax.Device | None  # type: ignore[valid-type]

_NAMES_SHOWN = 3
_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3}


def load(
    path: Path | Sequence[Path],
    *,
    names: str | Iterable[str] | Callable[[str], bool] | None = None,
    sharding: Place | Mapping[str, Place] | Callable[[str, tuple[int, ...]], Place] = None,
    skip_unsupported: bool = False,
) -> dict[str, QuantizedMatrix | jax.Array]:
    """Loads the tensors of a GGUF (llama.cpp) model, keeping quantised weights quantised.

    It needs the `gguf` package. Shapes are in NumPy's order, the reverse of GGML's, so a linear layer is
    `[out_features, in_features]`.

    Args:
      path: The model's file. For a split model, any one part, such as `model-00001-of-00003.gguf`; the others are found
        beside it. Parts that have other names or folders are given as a list.
      names: The tensors to load: a name, several names, or a function that says of a name whether it is wanted. Other
        tensors are not read. By default, all.
      sharding: Where tensors go: a `jax.sharding.Sharding`, a device, or a `PartitionSpec` of the current mesh. A dict
        by name, or a function of a tensor's name and shape, gives each its own. None, or a name that the dict lacks,
        means the default device. Each device gets only its shard, so the model may be larger than one device. The last
        axis of a quantised matrix cannot be sharded.
      skip_unsupported: Whether to leave out the tensors whose types `QuantizedMatrix` does not hold, such as IQ2_XS,
        instead of expanding them.

    Returns:
      The tensors by name. One of type Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS or
        MXFP4 is a `QuantizedMatrix`. A float or integer tensor is an array, of at most 32 bits unless x64 is on. Any
        other type is expanded to a bfloat16 array, with one warning that gives the types and the extra memory.

    Raises:
      ValueError: If a file is not GGUF of version 2 or 3, or is big-endian, truncated or damaged; if a part is missing
        or of another model; if a name is not in the model, or a sharding does not fit its tensor; or if the `gguf`
        package cannot decode a type. Without x64, also if a 64-bit value is out of the range of 32 bits.
      TypeError: If an argument has the wrong type.
      OSError: If the file cannot be opened.
      ImportError: If the `gguf` package is not installed.

    Examples:
      >>> from jaxattn import gguf
      >>> tensors = gguf.load("model-Q4_K_M.gguf")  # doctest: +SKIP
      >>> y = gguf.matmul(x, tensors["blk.0.ffn_up.weight"])  # doctest: +SKIP
      >>> layer = gguf.load("model-Q4_K_M.gguf", names=lambda name: name.startswith("blk.7."))  # doctest: +SKIP
    """
    with arguments.errors_from("gguf.load"):
        given = _open("gguf.load", path)
        from jaxattn.gguf import _parts, _tensors  # They import the gguf package, which `_open` has found.

        parts, model = _parts.complete(given), given[0].path
        if foreign := next((part for part in parts if part.header.is_big_endian), None):
            raise BadValue(f"{foreign.path} is big-endian. The gguf package's gguf-convert-endian converts it.")
        stored = {tensor.name: (part, tensor) for part in parts for tensor in part.header.tensors}
        is_wanted, place_of = _selection(model, names, stored), _placement(model, sharding, stored)
        tensors = [tensor for _, tensor in stored.values() if is_wanted(tensor.name)]
        if skip_unsupported:
            tensors = [tensor for tensor in tensors if _tensors.is_supported(tensor.kind)]
        others = [tensor for tensor in tensors if not _tensors.is_supported(tensor.kind)]
        if unknown := [f"{x.name} ({x.kind})" for x in others if not _tensors.can_expand(x.kind)]:
            raise BadValue(
                f"{model} has tensors of types that the installed gguf package cannot decode: {_some(unknown)}. "
                "Upgrade that package, or pass skip_unsupported=True to load the rest."
            )
        # Every sharding is checked first, so that a mistake shows before gigabytes are read.
        shardings = {x.name: _as_sharding(x.name, place_of(x.name, _tensors.shape_of(x))) for x in tensors}
        for tensor in tensors:
            if (own := shardings[tensor.name]) is not None:
                _tensors.check_sharding(tensor, own)
        if others:
            _warn_of_expansion(model, others, sum(map(_tensors.expanded_bytes, others)))
        return {name: _tensors.to_device(*stored[name], own) for name, own in shardings.items()}


def metadata(path: Path | Sequence[Path]) -> dict[str, Any]:
    """Reads the metadata of a GGUF model, such as its hyperparameters and tokenizer, without loading any tensor.

    It needs the `gguf` package, and reads either byte order.

    Args:
      path: The model's file, as in `load`. A split model's metadata is that of its first part, whichever is named. If
        the first is named, the others need not be there.

    Returns:
      The file's keys and values, as Python numbers, strings and lists, nested as they are stored.

    Raises:
      ValueError: If a file is not GGUF of version 2 or 3, is truncated or damaged, or a part is missing.
      TypeError: If `path` is neither a path nor a list of paths.
      OSError: If the file cannot be opened.
      ImportError: If the `gguf` package is not installed.

    Examples:
      >>> from jaxattn import gguf
      >>> gguf.metadata("model-Q4_K_M.gguf")["general.architecture"]  # doctest: +SKIP
      'llama'
    """
    with arguments.errors_from("gguf.metadata"):
        given = _open("gguf.metadata", path)
        from jaxattn.gguf import _parts

        first, *_ = given if len(given) == 1 and given[0].index == 0 else _parts.complete(given)
    return {key: _with_lists(value) for key, value in first.header.metadata.items()}


def _with_lists(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_lists(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _open(op: str, path: Any) -> list["Part"]:
    try:
        from jaxattn.gguf import _parts
    except ImportError as error:
        raise ImportError(f"{op} needs the gguf package ({error}); install it with: pip install gguf") from error
    paths = path if isinstance(path, list | tuple) else [path]
    if not paths or not all(isinstance(x, str | bytes | os.PathLike) for x in paths):
        raise BadType(f"path must be a path, or a list of the paths of a model's parts, but is {describe(path)}.")
    return [_parts.open_one(pathlib.Path(os.fsdecode(x))) for x in paths]


def _selection(model: pathlib.Path, names: Any, stored: Collection[str]) -> Callable[[str], bool]:
    if names is None or callable(names):
        return names or (lambda name: True)
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    _check_names(model, "names", listed, stored)
    return set(listed).__contains__


def _placement(model: pathlib.Path, sharding: Any, stored: Collection[str]) -> Callable[[str, tuple[int, ...]], Any]:
    if isinstance(sharding, Mapping):
        _check_names(model, "sharding", sharding, stored)
        return lambda name, shape: sharding.get(name)
    is_function = callable(sharding) and not isinstance(sharding, jax.sharding.Mesh)
    return sharding if is_function else lambda name, shape: sharding


def _check_names(model: pathlib.Path, argument: str, names: Collection[Any], stored: Collection[str]) -> None:
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise BadType(f"{argument} must give tensors by their names, but has {describe(wrong[0])}.")
    if absent := [name for name in names if name not in stored]:
        hint = "".join(f" The nearest name is {x!r}." for x in difflib.get_close_matches(absent[0], stored, 1))
        raise BadValue(f"{argument} asks for {_some([repr(x) for x in absent])}, which {model} lacks.{hint}")


def _as_sharding(name: str, place: Any) -> Sharding | None:
    if isinstance(place, PartitionSpec):
        if (mesh := jax.sharding.get_mesh()).empty:
            raise BadValue(f"the sharding of {name} is a PartitionSpec, which needs a mesh from jax.set_mesh.")
        return NamedSharding(mesh, place)
    if isinstance(place, jax.Device):
        return jax.sharding.make_single_device_sharding(place)
    if place is not None and not isinstance(place, Sharding):
        kinds = "a Sharding, a PartitionSpec, a device or None"
        raise BadType(f"the sharding of {name} must be {kinds}, but is {describe(place)}.")
    return place


def _warn_of_expansion(model: pathlib.Path, tensors: list["Tensor"], size: int) -> None:
    kinds, extra = ", ".join(sorted({x.kind for x in tensors})), size - sum(x.nbytes for x in tensors)
    amount = next((f"{extra / unit:,.1f} {name}" for name, unit in _UNITS.items() if extra >= unit), f"{extra} bytes")
    warnings.warn(
        f"gguf.load: {model} has tensors of types that no kernel reads ({kinds}). They are expanded to bfloat16, which "
        f"takes {amount} more memory. skip_unsupported=True leaves them out.",
        stacklevel=3,
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
