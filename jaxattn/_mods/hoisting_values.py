"""The values of `hoisting`'s partial evaluation, the two halves that it produces, and helpers for lists of values.

A value is one of three kinds:

- a `Constant`, if it follows from Python numbers alone;
- an array, if it does not depend on the modifier's arguments. These two kinds are *known*;
- None, if it does depend on them. Such a value is *late*: it is computed for each score.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from jax import lax
from jax.extend import core

from jaxattn._mods import folding, jaxprs
from jaxattn._mods.jaxprs import Program

REARRANGING = ("broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "stop_gradient")
"""The primitives that turn an array of equal elements into another, so that a `Constant` passes through them."""
LIGHT = frozenset({*folding.PRIMITIVES, *REARRANGING, "dynamic_slice", "slice"})
"""The primitives that cost a kernel little when they are applied to scalars."""
_MOST_LIGHT_STEPS = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A number, or an array that holds that number in every element."""

    value: Any


Finish = Callable[[list[Any]], list[Any]]
"""Computes the late results from all the operands. Its other results mean nothing."""
Started = tuple[list[Any], Finish]
"""The results, with None for the late ones, and the function that computes those."""


@dataclasses.dataclass(frozen=True)
class Parts:
    """A program in two halves. The residuals are the arrays that pass from the first to the second."""

    consts: list[Any]
    once: core.Jaxpr
    """The first half. It takes `consts` and the array operands, and returns the known results, then the residuals."""
    rest: core.Jaxpr
    """The second half. It takes the residuals and the late operands, and returns the other results."""
    per_score: list[bool]
    """For each result, whether it comes from `rest`."""

    def inputs(self, operands: Iterable[Any]) -> list[Any]:
        return [*self.consts, *filter(is_array, operands)]

    def run_once(self, operands: Iterable[Any]) -> tuple[list[Any], list[Any]]:
        """Runs the first half, and returns the known results and the residuals."""
        outputs, known = jaxprs.evaluate(self.once, self.inputs(operands)), self.per_score.count(False)
        return outputs[:known], outputs[known:]

    @property
    def sources(self) -> list[int | None]:
        """For each residual, its index among the `inputs`, or None if it is computed."""
        numbers = {x: i for i, x in enumerate(self.once.invars)}
        residuals = self.once.outvars[self.per_score.count(False) :]
        return [numbers.get(x) if isinstance(x, core.Var) else None for x in residuals]

    def is_light(self, repeats: Any = 1) -> bool:
        """Whether the first half is only a few steps on scalars, which are not worth a kernel's slots for arrays."""
        steps = self.once.eqns
        results = jaxprs.avals(x for step in steps for x in step.outvars)
        return (
            not self.consts
            and isinstance(repeats, int)
            and len(steps) * repeats <= _MOST_LIGHT_STEPS
            and all(step.primitive.name in LIGHT for step in steps)
            and all(math.prod(x.shape) == 1 and folding.takes(x.dtype) for x in results)
        )


class Evaluator(Protocol):
    """The partial evaluator, as a primitive's rule sees it. A rule calls back into it for the jaxprs that it holds."""

    in_rule: bool
    """Whether this is inside a custom derivative's rule.

    Rules call their own functions, so nested ones are not split.
    """

    def start(self, program: Program, operands: Sequence[Any]) -> Started:
        """Inlines the program, and computes its known results in the current trace."""

    def split(
        self, program: Program, operands: Sequence[Any], forced: Sequence[bool] | None = None, *, is_rule: bool = False
    ) -> Parts:
        """Traces the program into two halves. The `forced` results, by default all, come from the second."""


def unsplit(equation: core.JaxprEqn) -> Finish:
    """Returns the function that computes an equation as it stands."""
    return lambda operands: jaxprs.bind(equation, as_arrays(operands, equation.invars))


def is_array(x: Any) -> bool:
    return x is not None and not isinstance(x, Constant)


def as_arrays(values: Iterable[Any], atoms: Iterable[Any]) -> list[Any]:
    """Returns the values, with each `Constant` made into an array of its atom's type."""

    def array(x: Constant, aval: Any) -> Any:
        return jaxprs.vary(lax.broadcast(x.value, aval.shape) if aval.shape else x.value, aval.manual_axis_type.varying)

    return [array(x, atom.aval) if isinstance(x, Constant) else x for x, atom in zip(values, atoms, strict=True)]


def chosen(items: Iterable[Any], flags: Iterable[bool], wanted: bool = True) -> list[Any]:
    """Returns the items whose flag equals `wanted`."""
    return [x for x, flag in zip(items, flags, strict=True) if flag == wanted]


def only_late(items: Iterable[Any], values: Iterable[Any]) -> list[Any]:
    """Returns the items whose values are late."""
    return chosen(items, (x is None for x in values))


def merged(flags: Iterable[bool], where_true: Iterable[Any], where_false: Iterable[Any]) -> list[Any]:
    """Interleaves two lists, taking the next item from the one that each flag names."""
    sources = iter(where_false), iter(where_true)
    return [next(sources[flag]) for flag in flags]


def with_gaps(flags: Sequence[bool], items: Iterable[Any]) -> list[Any]:
    """Returns the items, with None wherever a flag is set."""
    return merged(flags, [None] * len(flags), items)


def in_gaps(flags: Sequence[bool], items: Iterable[Any]) -> list[Any]:
    """Returns the items wherever a flag is set, and None elsewhere."""
    return merged(flags, items, [None] * len(flags))
