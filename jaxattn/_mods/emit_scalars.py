"""Scalar expressions, and the C statements that compute them."""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn._mods import strictness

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
MAX_STATEMENTS = 1024


Meaning = tuple[str | int, ...]


class Unsupported(Exception):
    """Raised for a modifier that cannot become C. The message names what stands in the way."""


@dataclasses.dataclass(frozen=True, eq=False)
class Scalar:
    """A parameter, a constant, or an operation on other scalars. Equal constants and operations are one object."""

    dtype: np.dtype
    template: str
    """The C expression, with `{0}`, `{1}`, ... for the operands."""
    operands: tuple["Scalar", ...] = ()
    value: Any = None
    """A constant's value, or None for anything else."""
    meaning: Meaning = ()
    """An operation's name and any numbers that go with it."""
    strict: str = ""
    """The template to use when the step leads to a decision, if that differs; see strictness.py."""


_existing: weakref.WeakValueDictionary[tuple[Any, ...], Scalar] = weakref.WeakValueDictionary()


def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_half(dtype: np.dtype) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def storage_type(dtype: np.dtype) -> str:
    """Returns the C type in which an array of this dtype is stored."""
    if dtype.name not in _STORAGE_TYPES:
        raise Unsupported(f"the dtype {dtype.name}")
    return _STORAGE_TYPES[dtype.name]


def c_type(dtype: np.dtype) -> str:
    """Returns the C type in which values of this dtype are computed."""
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
    text = f"({text})" if text.startswith("-") else text
    return _existing.setdefault((dtype, text), Scalar(dtype, text, value=value))


def operation(dtype: np.dtype, template: str, *operands: Scalar, meaning: Meaning = (), strict: str = "") -> Scalar:
    storage_type(dtype)
    new = Scalar(dtype, template, operands, meaning=meaning, strict=strict)
    return _existing.setdefault((dtype, template, operands, meaning, strict), new)


def rounded(dtype: np.dtype, template: str, *operands: Scalar, meaning: Meaning = (), strict: str = "") -> Scalar:
    """Returns an operation whose result is rounded to `dtype`, if that is a 16-bit float and so computed as `float`."""
    if is_half(dtype):
        template, strict = (x and f"scalar::round_to<{storage_type(dtype)}>({x})" for x in (template, strict))
    return operation(dtype, template, *operands, meaning=meaning, strict=strict)


def in_order(results: Sequence[Scalar], follows: Callable[[Scalar], bool] = lambda _: True) -> Iterator[Scalar]:
    """Yields the results and their dependencies, operands first. It enters only the steps that `follows` accepts."""
    seen: set[Scalar] = set()
    stack = [(x, False) for x in reversed(results)]
    while stack:
        x, ready = stack.pop()
        if ready:
            yield x
        elif x not in seen:
            seen.add(x)
            stack += [(x, True), *((operand, False) for operand in reversed(x.operands) if follows(x))]


def decides(x: Scalar) -> bool:
    """Whether the least error in a float operand may make the result jump."""
    jumps = not is_float(x.dtype) or any(name in strictness.JUMPS for name in x.meaning[:1])
    return jumps and any(is_float(operand.dtype) for operand in x.operands)


def statements(results: Sequence[Scalar], strict: Collection[Scalar]) -> tuple[list[str], list[str]]:
    """Returns the declarations that compute the results, with each distinct step once, and the results' names."""
    names: dict[Scalar, str] = {}
    steps: dict[tuple[str, str], str] = {}
    for x in in_order(results):
        template = x.strict if x.strict and x in strict else x.template
        text = template.format(*(names[operand] for operand in x.operands))
        names[x] = steps.setdefault((c_type(x.dtype), text), f"t{len(steps)}") if x.operands else text
    if len(steps) > MAX_STATEMENTS:
        raise Unsupported(f"{len(steps)} steps for each score, of which a kernel takes {MAX_STATEMENTS}")
    return [f"const {kind} {name} = {text};" for (kind, text), name in steps.items()], [names[x] for x in results]
