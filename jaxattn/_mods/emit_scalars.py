"""Scalar expressions, and the C statements that compute them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

BOOL, INT32, INT64, FLOAT32 = map(np.dtype, (np.bool_, np.int32, np.int64, np.float32))

_STORAGE_TYPES = {
    "bool": "u8",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "float",
    "float64": "double",
}
_INTEGER_SUFFIXES = {"int32": "", "int64": "ll", "uint32": "u", "uint64": "ull"}
# A kernel holds dozens of copies of the code, so a longer one takes minutes to compile.
_MAX_STATEMENTS = 1024


Meaning = tuple[str | int, ...]


class Unsupported(Exception):
    """A modifier cannot become C. The message names what stands in the way."""


@dataclasses.dataclass(frozen=True, eq=False)
class Scalar:
    """A parameter, a constant, or an operation on other scalars."""

    dtype: np.dtype
    template: str
    """C, with `{0}`, `{1}`, ... for the operands."""
    operands: tuple["Scalar", ...] = ()
    value: Any = None
    """Of a constant."""
    meaning: Meaning = ()
    """An operation's name and any numbers that go with it, for emit_bounds.py."""


def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_half(dtype: np.dtype) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def storage_type(dtype: np.dtype) -> str:
    """The C type of an array's elements."""
    if dtype.name not in _STORAGE_TYPES:
        raise Unsupported(f"the dtype {dtype.name}")
    return _STORAGE_TYPES[dtype.name]


def c_type(dtype: np.dtype) -> str:
    """The C type that is computed with."""
    return "bool" if dtype == BOOL else "float" if is_half(dtype) else storage_type(dtype)


def constant(value: Any, dtype: np.dtype) -> Scalar:
    name = c_type(dtype)
    with np.errstate(over="ignore"):
        value = np.asarray(value).astype(dtype).item()
    if dtype == BOOL:
        text = str(value).lower()
    elif not is_float(dtype):
        if value == np.iinfo(dtype).min < 0:
            text = f"scalar::lowest<{name}>"  # C has no literal for it.
        elif dtype.name in _INTEGER_SUFFIXES:
            text = f"{value}{_INTEGER_SUFFIXES[dtype.name]}"
        else:
            text = f"static_cast<{name}>({value})"
    elif np.isfinite(value):
        text = repr(value) if name == "double" else str(np.float32(value)) + "f"
    else:
        text = f"{name}(scalar::nan())" if np.isnan(value) else f"{'-' * (value < 0)}{name}(scalar::infinity())"
    return Scalar(dtype, f"({text})" if text.startswith("-") else text, value=value)


# Sharing nodes keeps the work linear where several paths lead to one element. The text does not depend on it.
@functools.lru_cache(maxsize=4096)
def operation(dtype: np.dtype, template: str, *operands: Scalar, meaning: Meaning = ()) -> Scalar:
    storage_type(dtype)
    return Scalar(dtype, template, operands, meaning=meaning)


def rounded(dtype: np.dtype, template: str, *operands: Scalar) -> Scalar:
    """An operation whose result may have more bits than a 16-bit float holds."""
    return operation(
        dtype, f"scalar::round_to<{storage_type(dtype)}>({template})" if is_half(dtype) else template, *operands
    )


def in_order(results: Sequence[Scalar], follows: Callable[[Scalar], bool] = lambda _: True) -> Iterator[Scalar]:
    """The results and all that they depend on through the steps that it `follows`, each after its operands."""
    seen: set[Scalar] = set()
    stack = [(x, False) for x in reversed(results)]
    while stack:
        x, ready = stack.pop()
        if ready:
            yield x
        elif x not in seen:
            seen.add(x)
            stack += [(x, True), *((operand, False) for operand in reversed(x.operands) if follows(x))]


def statements(results: Sequence[Scalar]) -> tuple[list[str], list[str]]:
    """Declarations that compute the results, each distinct step once, and the results' names."""
    names: dict[Scalar, str] = {}
    steps: dict[tuple[str, str], str] = {}
    for x in in_order(results):
        text = x.template.format(*(names[operand] for operand in x.operands))
        names[x] = steps.setdefault((c_type(x.dtype), text), f"t{len(steps)}") if x.operands else text
    if len(steps) > _MAX_STATEMENTS:
        raise Unsupported(f"{len(steps)} steps for each score, of which a kernel takes {_MAX_STATEMENTS}")
    return [f"const {kind} {name} = {text};" for (kind, text), name in steps.items()], [names[x] for x in results]
