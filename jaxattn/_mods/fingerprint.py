"""Computes a digest of what a jaxpr computes. Its printed form will not do: that omits arrays and derivative rules.

The digest goes into lowered programs, so it must be the same in every process. Nothing in it is an address, or comes in
the order of a set.
"""

import dataclasses
import enum
import functools
import hashlib
import re
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxattn._mods import jaxprs

_ORDERS_COMPARED = 3
_LEVELS_DESCRIBED = 6
_FULLY_PRINTED = (str, bytes, int, float, complex, type(None), enum.Enum, np.dtype, jax.sharding.Sharding)


def fingerprint(jaxpr: core.Jaxpr) -> tuple[str, tuple[Hashable, ...]]:
    """Returns the digest, and the objects that it cannot identify, such as callbacks. Those must be equal as well."""
    reader = _Reader()
    return hashlib.sha256(repr(list(reader.jaxpr_words(jaxpr))).encode()).hexdigest(), tuple(reader.objects)


@dataclasses.dataclass(frozen=True, eq=False)
class _Identity:
    """Wraps an object that has no hash, and compares it by identity."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Turns a jaxpr into the strings to hash, and collects the objects that strings cannot identify."""

    objects: list[Hashable] = dataclasses.field(default_factory=list)
    orders: int = _ORDERS_COMPARED
    """How many more derivatives of a custom derivative to read."""
    levels: int = _LEVELS_DESCRIBED
    """How much deeper to look into objects, which may hold themselves."""

    def jaxpr_words(self, jaxpr: core.Jaxpr) -> Iterator[str]:
        numbers: dict[core.Var, int] = {}

        def atoms(*xs: Any) -> Iterator[str]:
            yield f"{len(xs)} atoms"
            for x in xs:
                yield repr(x.aval)
                is_literal = isinstance(x, core.Literal)
                yield from self.words(x.val) if is_literal else [f"%{numbers.setdefault(x, len(numbers))}"]

        yield from atoms(*jaxpr.constvars, *jaxpr.invars)
        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            yield name
            yield from atoms(*equation.invars)
            if name in jaxprs.CUSTOM_DERIVATIVES:
                yield from self.words(params["call_jaxpr"])
                yield from self._rule_words(equation)
            elif name != "pvary":  # Its axes are in the order of a set, and the result's type has them too.
                yield from self.words(params)
            yield from atoms(*equation.outvars)
        yield from atoms(*jaxpr.outvars)

    def words(self, value: Any) -> Iterator[str]:
        yield type(value).__name__
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            jaxpr, consts = jaxprs.opened(value)
            yield from self.jaxpr_words(jaxpr)
            yield from self.words(consts)
        elif isinstance(value, tuple | list):
            yield str(len(value))
            for item in value:
                yield from self.words(item)
        elif isinstance(value, Mapping | set | frozenset):
            items = value.items() if isinstance(value, Mapping) else value
            yield repr(sorted(list(self.words(item)) for item in items))
        elif isinstance(value, _FULLY_PRINTED):
            yield repr(value)
        elif isinstance(value, jax.core.Tracer):
            self.objects.append(_Identity(value))
            yield repr(jax.typeof(value))
        elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            yield from self.words((str(value.dtype), jax.random.key_data(value)))
        elif hasattr(value, "__array__") and not isinstance(value, type):
            host = np.asarray(jax.device_get(value))
            yield f"{host.dtype}{host.shape}{hashlib.sha256(host.tobytes()).hexdigest()}"
        else:
            self.objects.append(value if _has_hash(value) else _Identity(value))
            if self.levels:
                # The object's own equality answers for its parts.
                yield from _Reader([], self.orders, self.levels - 1).words(_description(value))

    def _rule_words(self, equation: core.JaxprEqn) -> Iterator[str]:
        """Describes a custom rule by the derivative that it gives, because its function is made anew in each trace."""
        if not (self.orders and jaxprs.differentiable_operands(equation)):
            return
        try:
            program = (jaxprs.jvp_program if equation.primitive.name == "custom_jvp_call" else _vjp_program)(equation)
        except Exception:  # A rule may raise anything, and must do so only when a derivative is asked for.
            yield "no derivative"
        else:
            yield from dataclasses.replace(self, orders=self.orders - 1).words(program)


def _vjp_program(equation: core.JaxprEqn) -> core.ClosedJaxpr:
    def floats(values: Sequence[Any]) -> list[Any]:
        return [x for x, atom in zip(values, equation.outvars, strict=True) if jaxprs.is_float(atom)]

    def rule(operands: list[Any], cotangents: list[Any]) -> Any:
        function, moved = jaxprs.of_differentiable(equation, operands)
        results, pullback = jax.vjp(lambda *xs: floats(function(*xs)), *moved)
        return results, pullback(cotangents)

    return jax.make_jaxpr(rule)(jaxprs.avals(equation.invars), floats(jaxprs.avals(equation.outvars)))


def _has_hash(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _description(value: Any) -> Any:
    """Returns plainer values that tell an object from others of its type."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return value.__module__, value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, cells
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(getattr(value, "params", None), Mapping):  # A primitive that JAX defines in Python.
        return value.params
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if type(value).__repr__ is object.__repr__:
        return getattr(value, "__dict__", None)
    return re.sub(r"0x[0-9a-fA-F]+", "", repr(value))
